"""Tensors that cross between our kernels and a plugin's arrive whole: in layout, range and width."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from support.models import attention, integers, model_of, normal, sdpa
from support.routes import EVALUATE, PLUGIN, Route, both_launchers, core, layers_in, needs_cpu_plugin

pytestmark = pytest.mark.plugin_route
ALL = {"GPU_ENABLE_MLIR": True, "MLIR_PATTERNS": "*"}
F32 = {"INFERENCE_PRECISION_HINT": "f32"}
SCALE = "ACTIVATIONS_SCALE_FACTOR"


@pytest.fixture(autouse=True)
def _strict(monkeypatch):
    monkeypatch.setenv("OV_MLIR_STRICT", "1")


@pytest.mark.gpu
@pytest.mark.parametrize("before", [0, 1])
@pytest.mark.parametrize("shape", [(1, 8, 8, 16), (1, 1, 1, 16)])
def test_a_padded_convolution_after_a_partition(shape, before):
    x, identity = normal(*shape), np.zeros((shape[1], shape[1], 3, 3), np.float32)
    identity[..., before, before] = np.eye(shape[1])
    model = model_of(
        lambda p: ops.convolution(sdpa(p, p, p), identity, [1, 1], [before] * 2, [2 - before] * 2, [1, 1]), x
    )
    PLUGIN.check(PLUGIN.run(model, x, patterns="sdpa=ScaledDotProductAttention")[0], attention(x, x, x))


@pytest.mark.gpu
@pytest.mark.usefixtures("few_converters")
def test_depthwise_convolutions_between_partitions():
    def build(x):
        for seed in range(2):
            x = ops.clamp(ops.convolution(x, normal(32, 32, 1, 1, seed=seed) / 6, [1, 1], [0, 0], [0, 0], [1, 1]), 0, 6)
            x = ops.group_convolution(x, normal(32, 1, 1, 3, 3, seed=seed) / 3, [1, 1], [1, 1], [1, 1], [1, 1])
            x = x * ops.sigmoid(ops.reduce_mean(x, [2, 3], True))
        return x

    expected = (x := normal(1, 32, 16, 16)).astype(np.float64)
    for seed in range(2):
        mixed = np.einsum("oc,nchw->nohw", normal(32, 32, 1, 1, seed=seed)[..., 0, 0] / 6, expected).clip(0, 6)
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(mixed, [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3))
        expected = (windows * normal(32, 1, 1, 3, 3, seed=seed) / 3).sum((4, 5))
        expected /= 1 + np.exp(-expected.mean((2, 3), keepdims=True))
    PLUGIN.check(PLUGIN.run(model_of(build, x), x)[0], expected)


@both_launchers
def test_booleans_at_later_ports(route):
    x, y = np.float32([1, 2, 3, 4]), np.float32([4, 2, 1, 5])
    model = model_of(lambda a, b: [ops.less(t := a + b, s := b * b), ops.greater(t, s), ops.equal(t, s)], x, y)
    for actual, expected in zip(route.run(model, x, y), [x + y < y * y, x + y > y * y, x + y == y * y], strict=True):
        route.check(actual, expected)


@needs_cpu_plugin
def test_a_native_convert_to_boolean_of_a_later_port():
    x = np.float32([0, 0, 3, 0])
    model = model_of(lambda a: [ops.convert(part, "boolean") for part in ops.split(a, 0, 2).outputs()], x)
    assert [list(part) for part in EVALUATE.run(model, x, patterns="s=Split")] == [[False, False], [True, False]]


@both_launchers
@pytest.mark.parametrize("no_limit", [integers(2**63 - 1), integers(2**40, 2**40)])
def test_no_limit_stays_no_limit(route, no_limit):
    def build(data, end):
        stop = ops.reduce_max(ops.select(ops.greater(end, np.int64(0)), end, no_limit), 0, True)
        return ops.slice(data, integers(1), stop, integers(1), integers(0))

    x = np.arange(6, dtype=np.float32)
    session = route.open(model_of(build, x, integers(0)))
    route.check(session(x, integers(0))[0], x[1:])
    route.check(session(x, integers(4))[0], x[1:4])


@needs_cpu_plugin
def test_arithmetic_wraps_at_an_edge_as_in_stock():
    x = integers(100_003, 7)
    model = model_of(lambda a: ov.opset15.bitwise_and(a * a, integers(255)), x)
    EVALUATE.check(EVALUATE.run(model, x, patterns="m=Multiply")[0], x * x & 255)


@needs_cpu_plugin
def test_wide_inputs_and_constants_become_the_right_floats():
    stamps = np.tile(integers(2**40, 1_700_000_000_000, 5, -(2**33)), 20)
    model = model_of(
        lambda p: ops.convert(p, np.float32) + ops.convert(ops.constant(stamps[::-1].copy()), np.float32), stamps
    )
    EVALUATE.check(EVALUATE.run(model, stamps)[0], stamps.astype(np.float64) + stamps[::-1])
    (reason,) = filter(None, (node.reason for node in ov_mlir_ext.explain(model, "*").nodes))
    assert "only 32 bits" in reason


@needs_cpu_plugin
def test_u32_inputs_constants_and_outputs():
    x = np.uint32([1, 2, 50, 1_500_000_000])
    model = model_of(lambda p: [p + p, ops.less(p, np.uint32([0, 3, 3_000_000_000, 4_000_000_000]))], x)
    for actual, expected in zip(EVALUATE.run(model, x), [x + x, [False, True, True, True]], strict=True):
        EVALUATE.check(actual, expected)


@both_launchers
def test_special_sizes_that_appear_only_at_run_time(route):
    def build(p, q):
        size = ops.subtract(ops.shape_of(q), np.int64(3))
        parts = ops.variadic_split(p, 0, ops.concat([size, integers(3)], 0)).outputs()
        return [ops.abs(ops.reshape(p, ops.concat([size, integers(4)], 0), True)), *map(ops.negative, parts)]

    x = normal(3, 4)
    session = route.open(model_of(build, x, normal(2), dynamic=[0]))
    for length in (2, 3):  # -1, and then 0
        for actual, expected in zip(session(x, normal(length)), [abs(x), x[:0], -x], strict=True):
            route.check(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [(), (0,)])
def test_a_result_that_is_always_empty(dynamic):
    x = np.ones((2, 3), np.int32)
    model = model_of(
        lambda p: ops.slice(ops.convert(p, "u32" if dynamic else "f32"), [0], [0], [1], [1]), x, dynamic=dynamic
    )
    try:
        ov.Core().compile_model(model, "GPU", F32)
    except RuntimeError:
        pytest.skip("the plugin can't hold this output on this device")
    compiled = core().compile_model(model, "GPU", ALL | F32)
    assert (compiled(x)[0].shape, bool(ov_mlir_ext.what_runs(compiled))) == ((2, 0), True)


@pytest.mark.gpu
def test_an_empty_boolean_result_beside_another():
    x = normal(8, 4)

    def build(p):
        positive = ops.greater(p, np.float32(0))
        return [positive, ops.slice(positive, [0], [0], [1], [0])]

    model = model_of(build, x)
    model.outputs[1].set_names({"nothing"})
    try:
        ov.Core().compile_model(model, "GPU", F32)
    except RuntimeError:
        pytest.skip("the plugin can't hold this output on this device")
    compiled = core().compile_model(model, "GPU", ALL | F32)
    results = compiled(x)
    assert layers_in(compiled)
    assert (results[0].tolist(), results["nothing"].shape) == ((x > 0).tolist(), (0, 4))


@pytest.mark.parametrize("dynamic", [(), (0,)])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@both_launchers
def test_8_bit_integers_from_a_native_reduction(route, dtype, dynamic):
    """The GPU plugin keeps them as f32."""
    x = (np.arange(240) * 37 % 101).reshape(5, 6, 8).astype(dtype)

    def build(p):
        largest = ops.gather(ops.reduce_max(p, integers(1)), integers(3, 0, 2), integers(1))
        return ops.negative(ops.convert(largest, np.float32))

    (actual,) = route.run(model_of(build, x, dynamic=dynamic), x, patterns="a=Convert,Negative")
    np.testing.assert_array_equal(actual, -x.max(1)[:, [3, 0, 2]].astype(np.float32))


@pytest.mark.gpu
def test_a_buffer_of_an_unexpected_type_is_never_read(monkeypatch):
    monkeypatch.setattr("ov_mlir_ext.gpu_plugin.edges.with_true_type", lambda value: value)
    x = np.ones((5, 6, 8), np.uint8)
    model = model_of(lambda p: ops.negative(ops.convert(ops.reduce_max(p, integers(1)), np.float32)), x, dynamic=(0,))
    with pytest.raises(RuntimeError, match="clBuildProgram"):
        core().compile_model(model, "GPU", ALL | F32 | {"MLIR_PATTERNS": "a=Convert,Negative"})(x)


@both_launchers
def test_a_static_boolean_output_of_a_dynamic_model(route):
    x = normal(4, 3)
    model = model_of(lambda p: ops.reduce_logical_and(ops.greater(p, np.float32(-1)), integers(0)), x, dynamic=(0,))
    session = route.open(model, patterns="a=Greater")
    for given in (x, x, x[:1]):
        np.testing.assert_array_equal(session(given)[0], (given > -1).all(0))


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def residual_stream():
    """It passes 65504, as in T5, crosses a native node's side, and then is a MatMul's operand."""
    x, a, b, c = normal(1, 32, 64) * 100, normal(64, 64) * 40, normal(64, 64, seed=1) * 100, normal(64, 64, seed=2) / 8

    def build(p):
        stream = ops.matmul(p, a, False, False)
        side = ops.elu(ops.mvn(stream, integers(2), True, 1e-5, "inside_sqrt"), 1.0)
        last = ops.matmul(stream + ops.matmul(side, b, False, False), c, False, False)
        return ops.mvn(last, integers(2), True, 1e-5, "inside_sqrt")

    stream = x.astype(np.float64) @ a
    side = np.where(normalised(stream) < 0, np.expm1(normalised(stream)), normalised(stream))
    assert abs(stream).max() > 65504
    return model_of(build, x), x, normalised((stream + side @ b) @ c)


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["key", "rt_info", "key for a saved model"])
@pytest.mark.parametrize("route", [Route("plugin", "nvidia", "f16")], ids=str, indirect=True)
@pytest.mark.usefixtures("few_converters")
def test_activations_past_the_range_of_f16(route, source):
    model, x, expected = residual_stream()
    if source == "rt_info":
        model.set_rt_info("64.0", ["runtime_options", SCALE])
    model = ov_mlir_ext.transform(model, "*", "f16") if "saved" in source else model
    compiled = core().compile_model(model, "GPU", ALL | ({} if source == "rt_info" else {SCALE: "64.0"}))
    route.check(compiled(x)[0], expected)
    assert "contraction" in layers_in(compiled)


@pytest.mark.gpu
def test_attention_alone_leaves_a_scaled_model_in_f16():
    x = normal(1, 2, 8, 16)
    model = model_of(lambda p: sdpa(p, p, p), x)
    stock, ours = (core().compile_model(model, "GPU", {"GPU_ENABLE_MLIR": on, SCALE: "8"}) for on in (False, True))
    assert ours.get_property("INFERENCE_PRECISION_HINT") == stock.get_property("INFERENCE_PRECISION_HINT")
    PLUGIN.check(ours(x)[0], attention(x, x, x), tolerance=2e-3)
    assert layers_in(ours)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("route", [Route("plugin", "nvidia", "bf16")], ids=str, indirect=True)
@pytest.mark.usefixtures("few_converters")
def test_a_bf16_hint_gets_the_matrix_unit_and_its_range(route, tmp_path, monkeypatch):
    model, x, expected = residual_stream()
    route.check(route.run(model, x)[0], expected, tolerance=1.6e-2)
    monkeypatch.setenv("OV_MLIR_DUMP_DIR", str(tmp_path))
    route.open(model)
    assert all("= mlir_mma_bf16(" in path.read_text() for path in tmp_path.glob("*/*contraction.cl"))
    assert list(tmp_path.glob("*/*contraction.cl"))


@pytest.mark.gpu
@pytest.mark.parametrize(("streams", "last"), [("2", lambda y: y), ("1", lambda y: ops.elu(y, 1.0))])
@pytest.mark.usefixtures("few_converters")
def test_requests_that_share_a_stream_keep_their_results_apart(streams, last):
    weights, rng = abs(normal(32, 24)), np.random.default_rng(7)
    model = model_of(
        lambda x: [last(y := ops.matmul(x, weights, False, False)), ops.reduce_sum(y, [0], False)],
        normal(1, 32),
        dynamic=[0],
    )
    compiled, results = core().compile_model(model, "GPU", ALL | F32 | {"NUM_STREAMS": streams}), {}
    queue = ov.AsyncInferQueue(compiled, 4)
    queue.set_callback(lambda request, n: results.update({n: [t.data.copy() for t in request.output_tensors]}))
    jobs = [abs(normal(rows, 32, seed=n)) for n, rows in enumerate(rng.choice([1, 2, 7, 33, 64, 65], 120))]
    for n, x in enumerate(jobs):
        queue.start_async([x], n)
    queue.wait_all()
    assert layers_in(compiled)
    for n, x in enumerate(jobs):
        PLUGIN.check(results[n][0], x.astype(np.float64) @ weights)
        PLUGIN.check(results[n][1], (x.astype(np.float64) @ weights).sum(0))
