"""The kernels for Intel GPUs: their results on the twins, and what Intel's compiler makes of them."""

import dataclasses
from functools import partial, reduce

import intel_assembly
import intel_driver
import numpy as np
import openvino.opset13 as ops
import pyopencl as cl
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from ov_mlir_ext.compiler.targets import choose_target
from ov_mlir_ext.compiler.targets.generic import EXACT_DIVISION
from ov_mlir_ext.engine import self_check
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.program.program import DeviceInfo
from ov_mlir_ext.samples import llama
from support.models import attention, integers, model_of, normal, sdpa
from support.programs import program_of
from support.routes import INTEL_TARGETS, Route, needs_intel_driver, needs_sub_groups, slow

ON_TWINS = [pytest.mark.gpu, needs_sub_groups]
XE2 = pytest.param(Route("evaluate", "xe2", "f16"), marks=ON_TWINS)
SLOWER = [
    pytest.param(Route(*way, "f16"), marks=[*ON_TWINS, pytest.mark.slow])
    for way in (("resident", "xe2"), ("plugin", "xe2"))
]
on_xe2 = pytest.mark.parametrize("route", [XE2, *SLOWER], indirect=True, ids=str)
halves = partial(normal, dtype=np.float16)
PRODUCTS = {product.name: product for product in intel_driver.PRODUCTS.values()}


def calls(model, primitive):
    launches = program_of(model, target=self_check.target_for(default_device())).launches
    return any(f"mlir_{primitive}" in launch.kernel.body for launch in launches)


@pytest.fixture(autouse=True)
def _no_self_check(monkeypatch):
    """It takes a minute on these twins, and test_targets.py has it."""
    monkeypatch.setattr(self_check, "require", lambda *_: None)


@pytest.fixture(autouse=True)
def _no_complaint_from_a_prefetch(capfd):
    yield
    assert "undefined" not in capfd.readouterr().out


def read_with_the_twin(base=0, width=64, height=8, pitch=64, x=0):
    """Lane 3's first half from a surface whose halves count up from 0. Sizes are in bytes, as in the extension."""
    device, target = default_device(), choose_target(DeviceInfo(), "xe2")
    source = f"""{target.prelude(["read_rows_8"])}
        __kernel __attribute__((intel_reqd_sub_group_size(16))) void probe(__global char* in, __global int* out) {{
          ushort block[16];
          MLIR_2D(read_16b_8r16x2c)(in + {base}, {width}, {height}, {pitch}, (int2)({x}, 0), block);
          out[get_local_id(0)] = (short)block[0];
        }}"""
    result, surface = np.empty(16, np.int32), device.upload(np.arange(1024, dtype=np.uint16).view(np.uint8))
    probe, buffer = cl.Program(device.context, source).build(target.build_options).probe, device.allocate(64)
    probe(device.queue, (16,), (16,), surface, buffer)
    cl.enqueue_copy(device.queue, result, buffer)
    return result[3]


@pytest.mark.gpu
@needs_sub_groups
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"base": 64, "x": 2}, 32 + 2 + 3),
        slow({"x": 30}, 0),
        ({"base": 32}, -1),
        slow({"width": 60}, -1),
        slow({"width": 66, "pitch": 80}, -1),
        slow({"width": 128}, -1),
        slow({"pitch": 72}, -1),
        slow({"pitch": 2**24 + 16}, -1),
        slow({"height": 0}, -1),
        slow({"height": 2**24 + 1}, -1),
        slow({"x": 1}, -1),
        slow({"x": "2 * get_local_id(0)"}, -1),
    ],
    ids=str,
)
def test_the_2d_twin_refuses_what_the_extension_leaves_undefined(change, expected):
    assert read_with_the_twin(**change) == expected


@on_xe2
@pytest.mark.parametrize(
    ("depth", "columns", "is_transposed", "has_blocks"),
    [
        (96, 72, True, True),
        slow(64, 96, False, True),
        slow(104, 200, False, True),
        slow(72, 33, True, True),
        slow(100, 72, True, False),  # the pitch isn't a multiple of 16 bytes
        slow(24, 72, True, False),  # a line is shorter than 64 bytes
    ],
)
@pytest.mark.parametrize("dynamic", [(), slow((0,))])
def test_a_gemm(route, depth, columns, is_transposed, has_blocks, dynamic):
    x, weight, bias = halves(150, depth), halves(columns, depth), halves(columns)
    stored = weight if is_transposed else weight.T.copy()
    model = model_of(lambda p: ops.relu(ops.matmul(p, stored, False, is_transposed) + bias), x, dynamic=dynamic)
    session = route.open(model)
    for rows in (150, 9, 33) if dynamic else (150,):
        route.check(session(x[:rows])[0], np.maximum(x[:rows].astype(float) @ weight.T + bias, 0))
    assert calls(model, "read_rows") == has_blocks


@on_xe2
@pytest.mark.slow
def test_a_batch_of_gemms_that_start_within_cache_lines(route):
    left, right, order = halves(21, 3, 40), halves(40, 3, 56), integers(1, 0, 2)
    model = model_of(lambda *x: ops.matmul(*(ops.transpose(p, order) for p in x), False, False), left, right)
    route.check(route.run(model, left, right)[0], np.einsum("mbk,kbn->bmn", left, right, dtype=float))
    assert calls(model, "read_packed")


@on_xe2
@pytest.mark.slow
def test_rows_that_end_within_a_band(route):
    x, weight = halves(4, 12, 64), halves(48, 64)

    def build(p):
        rows = ops.reshape(ops.slice(p, [0], [10], [1], [1]), integers(40, 64), False)
        return ops.matmul(ops.slice(rows, [0], [33], [1], [0]), weight, False, True)

    model = model_of(build, x)
    route.check(route.run(model, x)[0], x[:, :10].reshape(40, 64)[:33].astype(float) @ weight.T)
    assert not calls(model, "read_rows")


@on_xe2
@pytest.mark.slow
def test_fewer_keys_than_a_step_read_nothing_past_their_head(route):
    """The second head's values follow the first's."""
    query, key, value = (halves(2, 12, 32, seed=n) for n in range(3))
    value[1] = np.nan
    model = model_of(sdpa, query, key, value, dynamic=[1])
    route.check(route.run(model, query, key, value)[0], attention(query, key, value))


@on_xe2
@pytest.mark.parametrize(("stride", "dynamic"), [(1, ()), slow(2, ()), slow(1, (0, 2, 3))])
def test_a_padded_convolution(route, stride, dynamic):
    x, weights = normal(2, 11, 19, 32), normal(40, 32, 3, 3) / 17

    def build(p):
        image = ops.transpose(ops.relu(p), integers(0, 3, 1, 2))
        return ops.transpose(ops.convolution(image, weights, [stride] * 2, *[[1, 1]] * 3), integers(0, 2, 3, 1))

    model = model_of(build, x, dynamic=[(0, 3, 1, 2)[axis] for axis in dynamic])
    windows = sliding_window_view(np.pad(np.maximum(x, 0), [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    expected = np.einsum("nyxcij,ocij->nyxo", windows[:, ::stride, ::stride], weights.astype(float))
    route.check(route.run(model, x)[0], expected)
    assert dynamic or calls(model, "read_rows")


@pytest.mark.parametrize(
    "route",
    [XE2, *SLOWER, pytest.param(Route("resident", "xe-hpg", "f16"), marks=[*ON_TWINS, pytest.mark.slow])],
    indirect=True,
    ids=str,
)
@pytest.mark.parametrize(
    ("head", "mask", "dynamic"), [(64, "causal", ()), slow(80, None, ()), slow(128, "given", ()), slow(64, None, (-2,))]
)
def test_attention_with_grouped_heads(route, head, mask, dynamic):
    arrays = [halves(2, 270, head), halves(1, 301, head, seed=1), halves(1, 301, head, seed=2)]
    arrays += [normal(270, 301) > -1] * (mask == "given")
    model = model_of(lambda *x: sdpa(*x, causal=mask == "causal"), *arrays, dynamic=dynamic)
    route.check(route.run(model, *arrays)[0], attention(*arrays, causal=mask == "causal"))
    assert calls(model, "prefetch_rows") == (route.target == "xe2")


@pytest.mark.parametrize(
    "route",
    [XE2, *(pytest.param(Route("resident", x, "f16"), marks=[*ON_TWINS, pytest.mark.slow]) for x in INTEL_TARGETS)],
    indirect=True,
    ids=str,
)
@pytest.mark.parametrize(("kind", "group", "rows"), [("u4", 128, 1), slow("i4", 32, 4), slow("u8", None, 8)])
def test_a_gemv_with_block_reads_and_a_rest(route, kind, group, rows):
    x, weight = normal(rows, 2048 + 384), normal(37, 2048 + 384)
    model = model_of(lambda p: ops.matmul(p, llama.compressed(weight, kind, group), False, True), x)
    route.check(route.run(model, x)[0], x.astype(float) @ llama.dequantised(weight, kind, group).T)
    assert calls(model, "read_codes")


@on_xe2
@pytest.mark.parametrize(
    ("kind", "group", "is_gated"), [("u4", 32, False), slow("i4", 64, True), slow("u8", None, True)]
)
def test_a_prompt_unpacks_its_weights_in_registers(route, kind, group, is_gated):
    x, weights = halves(150, 128), [normal(200, 128, seed=n) / 11 for n in range(1 + is_gated)]

    def build(p):
        wide = ops.convert(p, np.float32)
        return reduce(ops.multiply, (ops.matmul(wide, llama.compressed(w, kind, group), False, True) for w in weights))

    model = model_of(build, x)
    expected = np.prod([x.astype(float) @ llama.dequantised(w, kind, group).T for w in weights], 0)
    route.check(route.run(model, x)[0], expected)
    assert calls(model, "read_rows")
    assert not calls(model, "read_block")


@on_xe2
@pytest.mark.slow
def test_merged_projections_of_which_one_is_stored_transposed(route):
    x, weights = normal(2, 21, 64), [normal(64, 64, seed=n) / 8 for n in range(3)]

    def build(p):
        heads = (ops.reshape(ops.matmul(p, w, False, True), integers(0, 0, 2, 32), True) for w in weights)
        return sdpa(*(ops.transpose(own, integers(0, 2, 1, 3)) for own in heads))

    expected = attention(*((x.astype(float) @ w.T).reshape(2, 21, 2, 32).swapaxes(1, 2) for w in weights))
    route.check(route.run(model_of(build, x, dynamic=[1]), x)[0], expected)


@pytest.mark.parametrize(("is_floored", "is_later"), [(False, False), (True, False), (True, True)])
def test_only_a_division_that_becomes_an_index_asks_to_be_exact(is_floored, is_later):
    def build(x, y):
        quotient = ops.reduce_max(x / y, [1]) if is_later else x / y
        return ops.floor(ops.cum_sum(quotient, np.int64(0)) if is_later else quotient) if is_floored else quotient

    first, *others = program_of(model_of(build, normal(8, 300), normal(8, 300)), target="xe2").launches
    assert (EXACT_DIVISION in first.kernel.options) == is_floored
    assert bool(others) == is_later


@pytest.mark.slow
@pytest.mark.gpu
@needs_sub_groups
@pytest.mark.parametrize("route", [Route("evaluate", "xe2", "f16")], indirect=True, ids=str)
def test_buffers_that_do_not_begin_a_cache_line_get_plain_loads(route, monkeypatch):
    """As the GPU plugin's views may."""
    aligned = Kernel.source.func
    monkeypatch.setattr(Kernel, "source", property(lambda own: aligned(own).replace("_ON_A_LINE 1", "_ON_A_LINE 0")))
    x, weight = halves(43, 96), halves(96, 96)
    model = model_of(lambda p: ops.matmul(p, weight, False, False), x)
    route.check(route.run(model, x)[0], x.astype(float) @ weight)
    assert calls(model, "write_block")


@needs_intel_driver
@pytest.mark.parametrize(
    ("product", "case", "most"),
    [
        ("Arc B", "MatMul", 1.5),
        ("Arc B", "attention 64", 10),
        ("Arc B", "attention 80", 8),
        ("Arc B", "attention 128", 6),
        ("Arc B", "int4 MatMul", 7),
        ("Arc A", "MatMul", 3),
        ("Arc A", "attention 64", 14),
        ("Arc A", "attention 128", 9),
    ],
)
def test_few_other_instructions_for_each_dpas(product, case, most):
    mix = intel_assembly.measure(case, PRODUCTS[product])
    assert 0 < mix.other <= most * mix.dpas
    assert not mix.spilled
    assert product != "Arc B" or not (mix.synchronises or ("MatMul" in case and mix.local_bytes))


@needs_intel_driver
@pytest.mark.slow
@pytest.mark.parametrize("case", intel_assembly.CASES)
@pytest.mark.parametrize("product", PRODUCTS)
def test_nothing_spills(product, case):
    assert not intel_assembly.measure(case, PRODUCTS[product]).spilled


@needs_intel_driver
def test_the_fallback_has_sub_groups_that_xe2_can_build():
    product = PRODUCTS["Lunar Lake"]
    fallback = choose_target(intel_driver.device_info(product), "xe-lp")
    x, gate, up = (halves(64, 64, seed=n) for n in range(3))
    gated = model_of(lambda p: ops.matmul(p, gate, False, True) * ops.matmul(p, up, False, True), x)
    assert len(program_of(gated, target=fallback).launches) == 1
    kernel = intel_assembly.kernel_for("MatMul", fallback)
    assert not intel_assembly.mix_of(kernel, product).spilled
    with pytest.raises(RuntimeError, match=r"sub.?group"):
        intel_assembly.mix_of(dataclasses.replace(kernel, sub_group_size=8), product)
