"""The schedules for few rows and few queries, and the projections that are computed in pairs."""

import re
from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from ov_mlir_ext.compiler.targets import offline_target
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.samples import llama
from support.models import attention, integers, model_of, normal, sdpa
from support.programs import program_of, weight_bytes
from support.routes import EVALUATE, RESIDENT, Route, mlir_ops, slow

SLOW_GPU = [pytest.mark.gpu, pytest.mark.slow]
every_unit = pytest.mark.parametrize(
    "route",
    [
        EVALUATE,
        pytest.param(Route("evaluate", "nvidia", "f16"), marks=pytest.mark.gpu),
        pytest.param(Route("evaluate", "portable", "f32"), marks=pytest.mark.slow),
        pytest.param(Route("plugin", None, "f32"), marks=SLOW_GPU),
        *(
            pytest.param(Route("evaluate", name, "f16"), marks=[*SLOW_GPU, pytest.mark.sub_groups])
            for name in ("xe2", "xe-hpg", "xe-lp")
        ),
    ],
    ids=str,
    indirect=True,
)


@every_unit
@pytest.mark.parametrize(
    ("kind", "group", "depth"),
    [
        ("i4", 32, 1056),
        ("u8", None, 200),
        slow("u4", 64, 576),
        slow("u4", 128, 384),
        slow("u8", None, 256),
        slow("i8", 16, 4096),
        slow("u4", 3, 21),
        slow("u4", None, 40),
    ],
)
@pytest.mark.parametrize("rows", [1, slow(7), slow(20)])
def test_compressed_weights(route, kind, group, depth, rows):
    x, weight = normal(rows, depth), normal(37, depth)
    session = route.open(model_of(lambda p: ops.matmul(p, llama.compressed(weight, kind, group), False, True), x))
    route.check(session(x)[0], x.astype(np.float64) @ llama.dequantised(weight, kind, group).T)
    assert "contraction" in session.kernels


@pytest.mark.gpu
@pytest.mark.parametrize("route", [Route("resident", "nvidia", "f16")], ids=str, indirect=True)
@pytest.mark.parametrize(
    ("kind", "group", "depth", "rows"),
    [
        ("u4", 128, 1152, 1),
        ("i8", None, 192, 5),
        slow("u4", 64, 576, 8),
        slow("i4", None, 128, 2),
        slow("u8", 32, 4128, 1),
        slow("u4", 32, 1184, 1),
        slow("f16", None, 160, 7),
    ],
)
def test_a_gated_gemv_on_tensor_cores(route, kind, group, depth, rows):
    x, weights = normal(rows, depth), [normal(37, depth, seed=n) / depth**0.5 for n in (1, 2)]
    stored = [llama.in_f16(w) if kind == "f16" else llama.compressed(w, kind, group) for w in weights]
    exact = [w.astype(np.float16) if kind == "f16" else llama.dequantised(w, kind, group) for w in weights]

    def build(p):
        normed = ops.mvn(p, integers(1), True, 1e-5, "inside_sqrt")
        return ops.tanh(ops.matmul(normed, stored[0], False, True)) * ops.matmul(normed, stored[1], False, True)

    session = route.open(model_of(build, x))
    normed = (x - x.mean(1, keepdims=True, dtype=float)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    route.check(session(x)[0], np.tanh(normed @ exact[0].T) * (normed @ exact[1].T))
    *others, last = session.request.get_compiled_model().parts[0].runners[0].launches
    assert (len(others), last.kernel.variants[0].partition(":")[0]) == (0, "tensor cores")


@every_unit
@pytest.mark.parametrize(("is_transposed", "columns"), [(False, 72), slow(False, 33), slow(True, 70)])
def test_every_number_of_rows_in_one_kernel(route, is_transposed, columns):
    weight, bias = normal(100, columns).astype(np.float16), normal(columns)

    def build(p):
        stored = ops.convert(ops.constant(weight.T.copy() if is_transposed else weight), np.float32)
        return ops.relu(ops.matmul(p, stored, False, is_transposed) + bias)

    session = route.open(model_of(build, normal(1, 100), dynamic=[0]))
    for x in (normal(rows, 100) for rows in (1, 2, 4, 5, 8, 9, 600, 0)):
        route.check(session(x)[0], np.maximum(x.astype(np.float64) @ weight + bias, 0))


@every_unit
@pytest.mark.parametrize("rows", [slow(1), 19])
def test_a_gated_projection_is_one_kernel(route, rows):
    x, gate, up = normal(rows, 48), *(normal(40, 48, seed=n) / 7 for n in range(2))
    session = route.open(
        model_of(lambda p: ops.swish(ops.matmul(p, gate, False, True)) * ops.matmul(p, up, False, True), x)
    )
    g, u = (x.astype(np.float64) @ weight.T for weight in (gate, up))
    route.check(session(x)[0], g / (1 + np.exp(-g)) * u)
    assert session.kernels.count("contraction") == 1


@every_unit
@pytest.mark.parametrize("rows", [2, slow(19)])
def test_a_projection_takes_rotary_embedding_along(route, rows):
    x, weight, cos, sin = normal(rows, 48), normal(96, 48) / 7, normal(rows, 32, seed=1), normal(rows, 32, seed=2)

    def build(p, c, s):
        y = ops.transpose(
            ops.reshape(ops.matmul(p, weight, False, True), integers(rows, 3, 32), False), integers(1, 0, 2)
        )
        low, high = ops.split(y, -1, 2).outputs()
        return y * c + ops.concat([ops.negative(high), low], -1) * s

    session, y = (
        route.open(model_of(build, x, cos, sin)),
        (x.astype(np.float64) @ weight.T).reshape(rows, 3, 32).swapaxes(0, 1),
    )
    route.check(session(x, cos, sin)[0], y * cos + np.concatenate([-y[..., 16:], y[..., :16]], -1) * sin)
    assert session.kernels[-1] == "contraction"


def grouped(query, key, value, *others):
    return sdpa(query, *(ops.unsqueeze(x, integers(2)) for x in (key, value)), *others)


@every_unit
def test_few_queries_split_the_keys(route):
    def arrays(queries, keys):
        mask = np.where(normal(2, 1, 1, queries, keys) > -1, 0, -np.inf).astype(np.float32)
        mask[0, ..., : keys // 2] = -np.inf  # whole parts see nothing
        mask[1, ..., 0, :] = -np.inf if queries == 3 else -3e38
        return normal(2, 2, 3, queries, 32), normal(2, 2, keys, 32, seed=1), normal(2, 2, keys, 32, seed=2), mask

    model = model_of(grouped, *arrays(1, 1), dynamic=[-2])
    model.reshape({3: [2, 1, 1, -1, -1]})
    session = route.open(model)
    for query, key, value, mask in (arrays(*sizes) for sizes in [(1, 700), (3, 129), (8, 1), (9, 200), (1, 0)]):
        expected = attention(query, key[:, :, None], value[:, :, None], mask)
        route.check(session(query, key, value, mask)[0], expected)
        if route.launcher == "evaluate" and key.size:
            assert session.kernels[-1] == ("rows" if query.shape[-2] <= 8 else "attention")  # that adds up the parts


@every_unit
@pytest.mark.parametrize("head", [20, slow(256)])
def test_one_static_query_with_a_sink(route, head):
    query, key, value = (normal(1, 3, length, head, seed=n) for n, length in enumerate([1, 1000, 1000]))
    sink, extras = normal(1, 3, 1, 1) + 6, [ops.constant(np.float32(x)) for x in (0, 0.25)]
    session = route.open(model_of(lambda q, k, v, s: sdpa(q, k, v, *extras, s), query, key, value, sink))
    route.check(session(query, key, value, sink)[0], attention(query, key, value, scale=0.25, sink=sink))
    assert sorted(session.kernels) == ["attention", "rows"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "route",
    [RESIDENT, pytest.param(Route("resident", "hopper", "f16"), marks=pytest.mark.slow)],
    ids=str,
    indirect=True,
)
def test_the_rows_pick_one_kernel_for_all_projections_of_an_input(route, monkeypatch):
    if route.target:  # on two compute units, one of its tilings is best for all sizes
        monkeypatch.setattr(default_device(), "info", replace(default_device().info, compute_units=32))
    weights = [normal(columns, 136, seed=columns) for columns in (200, 40)]
    x = ops.parameter([-1, 136], np.float32)
    session = route.open(ov.Model([ops.matmul(x, weight, False, True) for weight in weights], [x]))
    (runner,), ran = session.request.get_compiled_model().parts[0].runners, set()
    for given in (normal(rows, 136) for rows in (9, 130, 1001, 200 * runner.device.info.compute_units, 0)):
        for result, weight in zip(session(given), weights, strict=True):
            route.check(result, given.astype(np.float64) @ weight.T)
        assert session.kernels.count("contraction") == bool(len(given))
        ran |= {launch.kernel for launch in runner.chosen[0] if launch.kernel.kind == "contraction"}
    assert len(ran) > 1


@pytest.mark.parametrize("target", ["hopper", "xe2", "portable"])
@pytest.mark.parametrize(
    "shapes", [([-1, 768], [768, 768]), ([256, 1024], [1024, -1]), ([-1, 96, 64], [64, 512])], ids=str
)
def test_exactly_one_case_of_a_dynamic_gemm_is_launched(target, shapes):
    operands = [ops.parameter(shape, np.float16) for shape in shapes]
    (op,) = mlir_ops(ov_mlir_ext.transform(ov.Model([ops.matmul(*operands, False, False)], operands), "*", "f16"))
    program = op.function.compile_with(op.function.options(offline_target(target)))
    gemms, used = [launch for launch in program.launches if launch.kernel.kind == "contraction"], set()
    for size in [*range(1, 300), *range(300, 20_000, 37)]:
        values = program.interface.bind([[size if n < 0 else n for n in shape] for shape in shapes])
        (launch,) = (launch for launch in gemms if values(launch.groups))
        used.add(launch.kernel)
    assert len(used) == len(gemms) > 1


@pytest.mark.parametrize("depth", [14336, 32768])
def test_a_deep_gemv_fits_the_smallest_nvidia_card(depth):
    target, weights = replace(offline_target("nvidia"), local_memory=96 * 1024), normal(16, depth)
    model = model_of(lambda p: ops.matmul(p, llama.compressed(weights, "u4", 128), False, True), normal(1, depth))
    (launch,) = program_of(model, target=target).launches
    assert 16 * int(re.search(r"local_memory\[(\d+)", launch.kernel.body)[1]) <= target.local_memory
    assert ("scales in shared memory" in launch.kernel.variants[0]) == (depth == 14336)


@every_unit
@pytest.mark.parametrize("rows", [1, slow(5), slow(40)])
def test_a_rotation_of_the_start_of_each_head_is_an_epilogue(route, rows):
    """The turning part doesn't divide the head, as in Phi-2."""
    heads, head, half = 3, 40, 8
    x, weights, angles = normal(rows, 64), normal(heads * head, 64, seed=1) / 8, normal(rows, 1, 2 * half, seed=2)

    def build(p, turn):
        y = ops.reshape(ops.matmul(p, weights, False, True), integers(rows, heads, head), False)
        first, second, rest = ops.variadic_split(y, np.int64(2), integers(half, half, -1)).outputs()
        turned = ops.concat([first, second], 2) * ops.cos(turn) + ops.concat([ops.negative(second), first], 2) * turn
        return ops.concat([turned, rest], 2)

    first, second, rest = np.split((x @ weights.T.astype(float)).reshape(rows, heads, head), [half, 2 * half], 2)
    turned = np.dstack([first, second]) * np.cos(angles) + np.dstack([-second, first]) * angles
    model = model_of(build, x, angles)
    route.check(route.run(model, x, angles)[0], np.dstack([turned, rest]))
    assert program_of(model, "f32").launches[-1].kernel.kind == "contraction"


@pytest.mark.parametrize("dynamic", [(0,), slow(())])
def test_a_norm_and_a_rotation_of_the_start_of_each_head_are_one_kernel(dynamic):
    def build(p):
        normed = p / ops.sqrt(ops.reduce_mean(p * p, integers(2), True))
        first, second, rest = ops.variadic_split(normed, np.int64(2), integers(4, 4, -1)).outputs()
        return ops.concat([ops.negative(second), first, rest], 2)

    x = normal(5, 3, 32)
    first, second, rest = np.split(x / np.sqrt(np.square(x, dtype=float).mean(2, keepdims=True)), [4, 8], 2)
    session = EVALUATE.open(model_of(build, x, dynamic=dynamic))
    EVALUATE.check(session(x)[0], np.dstack([-second, first, rest]))
    assert session.kernels == ["rows"]


@every_unit
@pytest.mark.parametrize("rows", [1, slow(6)])
def test_a_norm_behind_a_projection_runs_beside_the_next_one(route, rows):
    x, weights = normal(rows, 64), [normal(64, 64, seed=n) / 8 for n in range(1, 4)]

    def layers(y, multiply, norm):
        for own in weights:
            y = y + norm(multiply(norm(y), own))
        return norm(y)

    def native_norm(y):
        return y / ops.sqrt(ops.reduce_mean(y * y, integers(1), True))

    model = model_of(lambda p: layers(p, lambda y, w: ops.matmul(y, w, False, True), native_norm), x)
    expected = layers(x.astype(float), lambda y, w: y @ w.T, lambda y: y / np.sqrt((y * y).mean(1, keepdims=True)))
    route.check(route.run(model, x)[0], expected)
    assert [launch.kernel.kind for launch in program_of(model).launches][:4] == ["contraction"] * 3 + ["rows"]


@every_unit
@pytest.mark.parametrize("dtype", [np.float16, slow(np.int8)])
def test_weights_that_lie_across_a_gemv_are_transposed_once(route, dtype):
    x, stored, scales = normal(1, 96), (normal(96, 40, seed=1) * 20).astype(dtype), normal(1, 40, seed=2)

    def build(p):
        weights = ops.convert(ops.constant(stored), np.float32)
        return ops.matmul(p, weights * scales if dtype is np.int8 else weights, False, False)

    model = model_of(build, x, dynamic=(0,))
    session = route.open(model)
    for given in (x, normal(20, 96)):
        route.check(session(given)[0], given @ (stored.astype(float) * (scales if dtype is np.int8 else 1)))
    program = program_of(model)
    assert program.weights & {launch.output for launch in program.setup}
    assert weight_bytes(program) < 2 * stored.nbytes


@every_unit
@pytest.mark.parametrize("kind", [ov.Type.u4, slow(ov.Type.i4)], ids=str)
def test_groups_of_4_bit_weights_that_lie_across_are_transposed_too(route, kind):
    codes = np.random.default_rng(0).integers(0, 16, (2, 64, 40)) - 8 * (kind == ov.Type.i4)
    x, scales = normal(1, 128), normal(2, 1, 40, seed=2).astype(np.float16)

    def build(p):
        weights = ops.convert(ov.op.Constant(kind, ov.Shape(codes.shape), codes.ravel().tolist()), np.float16) * scales
        return ops.matmul(p, ops.convert(ops.reshape(weights, integers(128, 40), False), np.float32), False, False)

    session = route.open(model := model_of(build, x, dynamic=(0,)))
    for given in (x, normal(3, 128), normal(20, 128)):
        route.check(session(given)[0], given @ (codes * scales.astype(float)).reshape(128, 40))
    program = program_of(model)
    assert any("mlir_mma" in launch.kernel.body for launch in program.launches[:2])
    assert weight_bytes(program) == codes.size // 2 + scales.nbytes
