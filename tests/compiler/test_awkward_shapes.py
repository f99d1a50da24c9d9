"""Shapes that fill neither vectors nor the device: odd and dynamic lengths, and small results of deep products."""

import re
from dataclasses import replace

import numpy as np
import openvino.opset13 as ops
import pytest

from ov_mlir_ext.compiler.schedules.products import gemm
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.samples.llama import compressed, dequantised
from support.models import integers, model_of, normal, softmax
from support.programs import program_of, weight_bytes
from support.routes import EVALUATE, Route, slow

ON_TENSOR_CORES = [Route("evaluate", "nvidia", "f16"), slow(Route("resident", "hopper", "f16"))]
SOME_ROUTES = [EVALUATE, Route("evaluate", "portable", "f32"), slow(Route("plugin", "nvidia", "f16"))]
GAIN = normal(203, seed=1)


def loads_vectors(model):
    (launch,) = program_of(model).launches
    return bool(re.search(r"MLIR_READ_FLOATS\(4, in", launch.kernel.body))


@pytest.mark.gpu
@pytest.mark.parametrize("route", SOME_ROUTES, indirect=True, ids=str)
def test_a_map_of_any_length(route):
    x = normal(37, 203)
    model = model_of(lambda p: ops.tanh(p * GAIN), x, dynamic=(0,))
    session = route.open(model)
    for rows in (37, 1, 4, 2):
        route.check(session(x[:rows])[0], np.tanh(x[:rows] * GAIN))
    assert loads_vectors(model)


@pytest.mark.gpu
@pytest.mark.parametrize("route", SOME_ROUTES, indirect=True, ids=str)
def test_a_map_and_a_softmax_of_dynamic_rows(route):
    def less_the_first_row(p):
        return p - ops.gather(p, integers(0), 0)

    cases = [(ops.tanh, np.tanh), (less_the_first_row, lambda x: x - x[0]), (lambda p: ops.softmax(p, 1), softmax)]
    for build, reference in cases:
        model = model_of(build, normal(5, 9), dynamic=(0, 1))
        session = route.open(model)
        for x in (normal(*shape) for shape in ((9, 1001), (1, 1), (9, 1), (3, 2), (9, 7), (9, 18), (2, 64))):
            route.check(session(x)[0], reference(x.astype(np.float64)))
        assert loads_vectors(model)


def test_a_norm_whose_rows_may_broadcast_to_its_gain():
    model = model_of(
        lambda p: ops.mvn(p, integers(1), True, 1e-5, "inside_sqrt") * normal(77), normal(2, 77), dynamic=(0, 1)
    )
    session = EVALUATE.open(model)
    for x in (normal(5, 77), normal(5, 1)):
        centred = x - x.mean(1, keepdims=True, dtype=float)
        EVALUATE.check(session(x)[0], centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * normal(77))


@pytest.mark.gpu
@pytest.mark.parametrize("route", [Route("evaluate", "nvidia", "f32")], indirect=True, ids=str)
@pytest.mark.parametrize(
    ("dtype", "factor"), [(np.float16, 1), slow(np.float32, 1), slow(np.float16, 4), slow(np.float32, 6)]
)
def test_dynamic_rows_in_teams_of_every_size(route, dtype, factor):
    def build(p):
        return ops.softmax(ops.mvn(ops.reshape(p, integers(0, -1), True), integers(1), True, 1e-5, "inside_sqrt"), 1)

    session = route.open(model_of(build, normal(9, 5, factor).astype(dtype), dynamic=(0, 1)))
    for length in (2, 7, 8, 15, 16, 23, 128, 129, 256, 257, 513, 1025, 2048, 2049, 4096, 4097):
        x = normal(9, -(-length // factor), factor).astype(dtype)
        rows = x.reshape(9, -1).astype(np.float64)
        route.check(session(x)[0], softmax(rows / np.sqrt(rows.var(1, keepdims=True) + 1e-5)))


@pytest.mark.gpu
@pytest.mark.parametrize("route", SOME_ROUTES, indirect=True, ids=str)
@pytest.mark.parametrize("rows", [slow(1), 19])
def test_a_norm_of_odd_rows(route, rows):
    x = normal(rows, 203).astype(np.float64)
    model = model_of(lambda p: ops.mvn(p, integers(1), True, 1e-5, "inside_sqrt") * GAIN, x.astype(np.float32))
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * GAIN
    route.check(route.run(model, x.astype(np.float32))[0], expected)
    assert loads_vectors(model)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_weights_of_odd_depth_and_width(route, rows, is_transposed):
    x, weights = normal(rows, 101), normal(101, 259, seed=1)
    model = model_of(lambda p: ops.matmul(p, weights.T.copy() if is_transposed else weights, False, is_transposed), x)
    route.check(route.run(model, x)[0], x.astype(np.float64) @ weights)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ON_TENSOR_CORES, indirect=True, ids=str)
def test_a_product_of_dynamic_depth_copies_vectors(route):
    model = model_of(lambda p: ops.matmul(ops.abs(p), ops.negative(p), False, True), normal(256, 9), dynamic=(1,))
    session = route.open(model)
    for x in (normal(256, depth) for depth in (67, 1, 16, 0)):
        route.check(session(x)[0], np.abs(x.astype(np.float64)) @ -x.T)
    assert "mlir_copy_async" in program_of(model).launches[-1].kernel.body


@pytest.mark.gpu
@pytest.mark.parametrize("route", ON_TENSOR_CORES, indirect=True, ids=str)
@pytest.mark.parametrize("is_gated", [False, slow(True)])
def test_a_deep_product_is_split(route, is_gated, monkeypatch):
    monkeypatch.setattr(default_device(), "info", replace(default_device().info, compute_units=32))
    x, first, second = normal(2, 9, 4096), normal(24, 4096, seed=1) / 32, normal(24, 4096, seed=2) / 32

    def build(p):
        y = ops.matmul(p, first, False, True) + GAIN[:24]
        return y * ops.matmul(p, second, False, True) if is_gated else y

    session, wide = route.open(model_of(build, x)), x.astype(np.float64)
    route.check(session(x)[0], (wide @ first.T + GAIN[:24]) * (wide @ second.T if is_gated else 1))
    assert session.kernels[-2:] == ["contraction", "map"]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("route", [Route("resident", name, "f16") for name in ("nvidia", "hopper")], indirect=True)
@pytest.mark.parametrize("dynamic", [(), (0,)])
def test_a_long_call_expands_its_weights_into_scratch_memory(route, dynamic):
    x, weights = normal(520, 64), normal(24, 64, seed=1)
    model = model_of(lambda p: ops.matmul(p, compressed(weights, "u4", 32), False, True), x, dynamic=dynamic)
    session = route.open(model)
    for rows in (520, 512, 513, 3)[: 4 if dynamic else 1]:
        route.check(session(x[:rows])[0], x[:rows].astype(np.float64) @ dequantised(weights, "u4", 32).T)
        assert ("map" in session.kernels) == (rows > 512)
    assert weight_bytes(program_of(model)) < weights.size


@pytest.mark.gpu
@pytest.mark.parametrize("route", [Route("evaluate", "portable", "f32")], indirect=True, ids=str)
def test_tiles_go_in_bands_over_large_weights(route, monkeypatch):
    monkeypatch.setattr(gemm, "_CACHE_FOR_WEIGHTS", 0)
    x, weights = normal(2300, 8), normal(8, 264)
    session = route.open(model_of(lambda p: ops.matmul(p, weights, False, False), x, dynamic=(0,)))
    for rows in (2300, 2048, 130):
        route.check(session(x[:rows])[0], x[:rows].astype(np.float64) @ weights)


@pytest.mark.gpu
@pytest.mark.parametrize("route", SOME_ROUTES, indirect=True, ids=str)
@pytest.mark.parametrize("reduces", [False, slow(True)])
def test_dynamic_sizes_that_may_broadcast(route, reduces):
    model = model_of(lambda p, q: ops.softmax(p + q, 1) if reduces else p + q, *[normal(2, 2)] * 2, dynamic=(0, 1))
    session = route.open(model)
    for shapes in (((5, 77), (5, 77)), ((5, 77), (5, 1)), ((1, 77), (5, 77)), ((5, 1), (1, 77)), ((1, 1), (1, 1))):
        x, y = (normal(*shape, seed=n) for n, shape in enumerate(shapes))
        route.check(session(x, y)[0], softmax(x.astype(np.float64) + y) if reduces else x + y)
    assert loads_vectors(model)
