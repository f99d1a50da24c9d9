"""Weights in the forms that NNCF writes, and quantised activations."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ov_mlir_ext
from ov_mlir_ext.op.devices import default_device
from support.models import integers, model_of, normal
from support.programs import program_of, weight_bytes
from support.routes import EVALUATE, Route, needs_sub_groups

FLOATS = {
    "f4e2m1": ml_dtypes.float4_e2m1fn,
    "f8e4m3": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "f8e8m0": ml_dtypes.float8_e8m0fnu,
}


def constant(codes, name):
    tensor, flat = ov.Tensor(getattr(ov.Type, name), ov.Shape(codes.shape)), codes.ravel().astype(np.uint8)
    tensor.data.reshape(-1).view(np.uint8)[:] = (
        flat[::2] | flat[1::2] << 4 if tensor.element_type.bitwidth == 4 else flat
    )
    return ov.op.Constant(tensor)


def meaning(codes, name):
    if name in FLOATS:
        return codes.astype(np.uint8).view(FLOATS[name]).astype(np.float64)
    given, table = constant(np.arange(16), name), ov.Tensor(ov.Type.f32, [16])
    assert ops.convert(given, np.float32).evaluate([table], [given.get_tensor_view()])  # OpenVINO's own table
    return table.data.astype(np.float64)[codes]


def coded(codes, name):
    return ops.convert(constant(codes, name), np.float32), meaning(codes, name)


@pytest.mark.parametrize("name", ["nf4", *FLOATS])
def test_every_code(name):
    (values, expected), one = coded(np.arange(2 ** getattr(ov.Type, name).bitwidth), name), np.ones(1, np.float32)
    (actual,) = EVALUATE.run(model_of(lambda p: p * values, one), one)
    np.testing.assert_array_equal(actual, expected)


def codebook(rng, shape):
    (table, entries), places = coded(rng.integers(0, 100, 16), "f8e4m3"), rng.integers(0, 16, shape)
    return ops.gather(table, ops.convert(constant(places, "u4"), np.uint8), 0), entries[places]


FORMS = {
    "nf4": (lambda rng, shape: coded(rng.integers(0, 16, shape), "nf4"), "f8e4m3", 4),
    "codebook": (codebook, "f8e4m3", 4),
    "mxfp4": (lambda rng, shape: coded(rng.integers(0, 16, shape), "f4e2m1"), "f8e8m0", 4),
    "nvfp4": (lambda rng, shape: coded(rng.integers(0, 16, shape), "f4e2m1"), "f8e4m3", 4),
    "mxfp8": (lambda rng, shape: coded(rng.integers(0, 256, shape) & 0xBF, "f8e4m3"), "f8e8m0", 8),
}


def compressed(form, rows):
    (make, scale_type, bits), rng, x = FORMS[form], np.random.default_rng(0), normal(rows, 96)
    (weights, values), least = make(rng, (40, 3, 32)), 122 if scale_type == "f8e8m0" else 40
    scales, factors = coded(rng.integers(least, least + 4, (40, 3, 1)), scale_type)
    model = model_of(lambda p: ops.matmul(p, ops.reshape(weights * scales, integers(40, 96), False), False, True), x)
    return model, x, x @ (values * factors).reshape(40, 96).T, values.size * bits // 8 + factors.size


@pytest.mark.parametrize("form", FORMS)
def test_weights_stay_compressed(form):
    model, x, expected, stored = compressed(form, 2)
    EVALUATE.check(EVALUATE.run(model, x)[0], expected)
    assert 0 <= weight_bytes(program_of(model)) - stored <= 64  # a table of 16 values


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 21])
@pytest.mark.parametrize("form", FORMS)
def test_compressed_weights_on_every_route(route, form, rows):
    model, x, expected, _ = compressed(form, rows)
    route.check(route.run(model, x)[0], expected)


def test_narrow_floats_that_are_computed_stay_native():
    model = model_of(lambda p: ops.convert(ops.convert(p, ov.Type.f8e4m3), np.float32), normal(4))
    reasons = [node.reason for node in ov_mlir_ext.explain(model, "*").nodes]
    assert reasons == ["it converts to f8e4m3", "it reads a tensor of f8e4m3 that isn't a constant"]


@pytest.mark.parametrize(
    ("limits", "levels", "expected"),
    [
        ((0, 4, 10, 18), 5, [10, 10, 10, 14, 14, 18, 18, 18]),
        ((4, 0, 10, 18), 5, [10, 10, 18, 14, 14, 10, 10, 18]),
        ((1.5, 1.5, -1, 1), 2, [-1, -1, -1, -1, 1, 1, 1, 1]),
    ],
    ids=["ties", "reversed", "binary"],
)
def test_the_edges_of_fake_quantize(limits, levels, expected):
    x = np.array([-np.inf, 0, 0.5, 1.5, 2.5, 3.5, 4, 4.5], np.float32)
    model = model_of(lambda p: ops.fake_quantize(p, *(ops.constant(np.float32(v)) for v in limits), levels), x)
    assert EVALUATE.run(model, x)[0].tolist() == expected


@pytest.mark.parametrize("name", ["f8e4m3", "f8e5m2"])
def test_fake_convert_rounds_every_f16(name):
    x, largest = (
        np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32),
        ml_dtypes.finfo(FLOATS[name]).max,
    )
    model = model_of(lambda p: ops.fake_convert(p, ops.constant(np.float32(1)), destination_type=name), x)
    with np.errstate(invalid="ignore"):
        expected = np.clip(x, -float(largest), float(largest)).astype(FLOATS[name]).astype(np.float32)
    np.testing.assert_array_equal(EVALUATE.run(model, x)[0], expected)


RANGES = {"signed": (-4, 127 / 32), "unsigned": (0, 255 / 64), "asymmetric": (-1, 191 / 64)}
INT8_ROUTES = [
    Route("evaluate", "nvidia", "f16"),
    *(
        pytest.param(Route(*way, "f16"), marks=pytest.mark.slow)
        for way in (("resident", "hopper"), ("plugin", "nvidia"))
    ),
    *(
        pytest.param(Route("resident", name, "f16"), marks=[pytest.mark.slow, needs_sub_groups])
        for name in ("xe2", "xe-hpg")
    ),
]


def fake_quantised(x, kind):
    low, high = RANGES[kind]
    if isinstance(x, np.ndarray):
        return np.rint((np.clip(x, low, high) - low) / (high - low) * 255) / 255 * (high - low) + low
    return ops.fake_quantize(x, *(ops.constant(np.float32(limit)) for limit in (low, high) * 2), 256)


def int8_weights(*shape):
    """The scales are powers of two, so that f32 computes each layer exactly, and no level depends on its rounding."""
    rng = np.random.default_rng(shape)
    codes = rng.integers(-127, 128, shape, np.int8)
    scales = (2.0 ** rng.integers(-11, -9, (shape[0], *[1] * (len(shape) - 1)))).astype(np.float32)
    return ops.convert(ops.constant(codes), np.float32) * scales, codes * scales.astype(np.float64)


def byte_products(model, route):
    """How many GEMMs multiply bytes. A dynamic one has a launch for each tiling, and those share their output."""
    launches = program_of(model, target=route.target).launches
    return len({x.output for x in launches if re.search("mlir_(mma|product)_([su]8|e4m3|e5m2)", x.kernel.body)})


@pytest.mark.gpu
@pytest.mark.parametrize("route", INT8_ROUTES, indirect=True, ids=str)
@pytest.mark.parametrize("dynamic", [(), pytest.param((0,), marks=pytest.mark.slow)])
def test_two_matmuls_in_int8(route, dynamic):
    x, (first, second) = np.rint(normal(70, 48) * 512) / 512, (int8_weights(80, 48), int8_weights(24, 80))

    def build(p):
        hidden = ops.matmul(fake_quantised(p, "signed"), first[0], False, True)
        return ops.matmul(fake_quantised(hidden, "asymmetric"), second[0], False, True)

    model = model_of(build, x, dynamic=dynamic)
    session, expected = (
        route.open(model),
        fake_quantised(fake_quantised(x, "signed") @ first[1].T, "asymmetric") @ second[1].T,
    )
    for rows in (70, 3)[: 1 + len(dynamic)]:
        route.check(session(x[:rows])[0], expected[:rows])
    assert byte_products(model, route) == 2


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("route", INT8_ROUTES, indirect=True, ids=str)
@pytest.mark.parametrize(("kind", "count"), [("unsigned", 1), ("signed", 1), ("asymmetric", 0)])
def test_a_padded_convolution_with_a_residual(route, kind, count):
    """Asymmetric levels can't be padded with zeros, so those multiply in f16."""
    x, pointwise, (weights, values) = normal(2, 32, 6, 7), np.eye(32, dtype=np.float32), int8_weights(32, 32, 3, 3)
    x = x.astype(np.float16).astype(np.float32)

    def build(p):
        levels = fake_quantised(ops.convolution(p, pointwise[..., None, None], [1, 1], [0, 0], [0, 0], [1, 1]), kind)
        return ops.transpose(ops.convolution(levels, weights, *[[1, 1]] * 4) + levels, integers(0, 2, 3, 1))

    model, levels = model_of(build, x), fake_quantised(x.astype(np.float64), kind)
    windows = sliding_window_view(np.pad(levels, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    route.check(route.run(model, x)[0], np.einsum("ncyxij,ocij->nyxo", windows, values) + levels.transpose(0, 2, 3, 1))
    assert byte_products(model, route) == count


@pytest.mark.gpu
@pytest.mark.parametrize("route", INT8_ROUTES, indirect=True, ids=str)
@pytest.mark.parametrize(("kind", "pad"), [("signed", 1), pytest.param("unsigned", 0, marks=pytest.mark.slow)])
def test_levels_pass_through_max_pooling(route, kind, pad):
    x, (weights, values) = normal(2, 16, 7, 7).astype(np.float16).astype(np.float32) - 1, int8_weights(24, 16, 1, 1)
    steps = [1, 1], [0, 0], [0, 0], [1, 1]

    def build(p):
        levels = fake_quantised(ops.convolution(p, np.eye(16, dtype=np.float32)[..., None, None], *steps), kind)
        pooled = ops.max_pool(levels, [2, 2], [1, 1], [pad] * 2, [pad] * 2, [3, 3]).output(0)
        return ops.transpose(ops.convolution(pooled, weights, *steps), integers(0, 2, 3, 1))

    model, levels = model_of(build, x), fake_quantised(x.astype(np.float64), kind)
    padded = np.pad(levels, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=-np.inf)
    pooled = sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2].max((4, 5))
    route.check(route.run(model, x)[0], np.einsum("ncyx,oc->nyxo", pooled, values[..., 0, 0]))
    assert byte_products(model, route) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("route", INT8_ROUTES[:3], indirect=True, ids=str)
@pytest.mark.parametrize("name", ["f8e4m3", pytest.param("f8e5m2", marks=pytest.mark.slow)])
def test_a_matmul_in_fp8(route, name):
    x, codes = normal(200, 656).astype(np.float16).astype(np.float32), normal(40, 656, seed=1).astype(FLOATS[name])
    (weights, values), scales = coded(codes.view(np.uint8), name), normal(40, 1)
    factor, shift = (ops.constant(np.float32(number)) for number in (16, 0))
    model = model_of(lambda p: ops.matmul(ops.fake_convert(p, factor, shift, name), weights * scales, False, True), x)
    rounded = (x * 16).astype(FLOATS[name]).astype(np.float64) / 16
    route.check(route.run(model, x)[0], rounded @ (values * scales).T)
    assert byte_products(model, route) == 1


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("route", INT8_ROUTES[:2], indirect=True, ids=str)
def test_projections_of_one_quantised_input_are_one_product(route):
    x, (first, second) = np.rint(normal(70, 48) * 512) / 512, (int8_weights(32, 48), int8_weights(16, 48))

    def build(p):
        levels = fake_quantised(p, "asymmetric")
        return ops.concat([ops.matmul(levels, own[0], False, True) for own in (first, second)], 1)

    model = model_of(build, x)
    route.check(route.run(model, x)[0], fake_quantised(x, "asymmetric") @ np.vstack([first[1], second[1]]).T)
    assert byte_products(model, route) == 1


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("route", INT8_ROUTES[:1], indirect=True, ids=str)
def test_an_f16_model_multiplies_in_int8(route):
    x, codes = normal(40, 48, dtype=np.float16), np.random.default_rng(0).integers(-127, 128, (24, 48), np.int8)
    limits, scales = (
        [ops.constant(np.float16(limit)) for limit in RANGES["signed"] * 2],
        normal(24, 1, dtype=np.float16),
    )
    weights = ops.convert(ops.constant(codes), np.float16) * scales
    model = model_of(lambda p: ops.matmul(ops.fake_quantize(p, *limits, 256), weights, False, True), x)
    route.check(
        route.run(model, x)[0], fake_quantised(x.astype(np.float64), "signed") @ (codes * scales.astype(float)).T
    )
    assert byte_products(model, route) == 1


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("route", INT8_ROUTES[:2], indirect=True, ids=str)
def test_a_deep_int8_product_is_split(route, monkeypatch):
    monkeypatch.setattr(default_device(), "info", replace(default_device().info, compute_units=32))
    x, (weights, values) = np.rint(normal(20, 4096) * 512) / 512, int8_weights(24, 4096)
    model = model_of(lambda p: ops.matmul(fake_quantised(p, "asymmetric"), weights, False, True), x)
    session = route.open(model)
    route.check(session(x)[0], fake_quantised(x, "asymmetric") @ values.T)
    assert (session.kernels[-2:], byte_products(model, route)) == (["contraction", "map"], 1)
