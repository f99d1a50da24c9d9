"""Sizes that depend on data. The ops stay on the device, and the host reads a few integers."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

import ov_mlir_ext
from support.models import integers, model_of, normal
from support.routes import builds, needs_cpu_plugin, on_the_gpu, slow

pytestmark = needs_cpu_plugin
X, WEIGHTS, LARGEST = normal(6, 4), normal(4, 3), 2**63 - 1


def projected(x):
    return ops.matmul(x, WEIGHTS, False, False)


def listed(*parts):
    return ops.concat([ops.constant(integers(x)) if isinstance(x, int) else x for x in parts], 0)


CASES = {
    "Tile": (lambda x, n: ops.tile(x, listed(n, 1)), lambda x, n: np.tile(x, (n, 1)), [2, 0, 5]),
    "Reshape": (lambda x, n: ops.reshape(x, listed(n, 2, 4), False), lambda x, n: x.reshape(n, 2, 4), [3, -1]),
    "Slice": (
        lambda x, n: ops.slice(x, integers(1), n, integers(1)),
        lambda x, n: x[1:n],
        [LARGEST, 3, -2, 0, -LARGEST],
    ),
    "Broadcast": (lambda x, n: ops.broadcast(x, listed(n, 6, 4)), lambda x, n: np.broadcast_to(x, (n, 6, 4)), [1, 3]),
    "Pad": (
        lambda x, n: ops.pad(x, listed(n, 0), integers(0, 0), "constant"),
        lambda x, n: np.pad(x[max(-n, 0) :], [(max(n, 0), 0), (0, 0)]),
        [2, -3],
    ),
    "TopK": (
        lambda x, n: ops.topk(x, ops.squeeze(n, 0), 0, "max", "value").output(0),
        lambda x, n: -np.sort(-x, 0)[:n],
        [2, 9],
    ),
}


@on_the_gpu
@pytest.mark.parametrize("op", ["Reshape", "Slice", *map(slow, ["Tile", "Broadcast", "Pad", "TopK"])])
def test_a_size_that_is_an_input(route, op, tmp_path):
    build, reference, (first, *others) = CASES[op]
    model = model_of(lambda x, n: projected(build(x, n)), X, integers(0))
    assert [node.reason for node in ov_mlir_ext.explain(model, "*").nodes if node.type == op][-1:] == [None]
    session = route.open(model)
    route.check(session(X, integers(first))[0], reference(X, first) @ WEIGHTS)
    with builds(tmp_path) as built:
        for n in others:
            route.check(session(X, integers(n))[0], reference(X, n) @ WEIGHTS)
    assert not built


@on_the_gpu
def test_a_duration_predictor(route):
    def build(x):
        ends = ops.cum_sum(ops.convert(ops.ceiling(ops.abs(ops.gather(projected(x), 0, 1))), np.int64), 0)
        frames = ops.range(np.int64(0), ops.reduce_max(ends, [0]), np.int64(1), "i64")
        owners = ops.reduce_sum(ops.convert(ops.less_equal(ends, ops.unsqueeze(frames, 1)), np.int64), [1])
        return projected(ops.gather(x, owners, 0))

    session = route.open(model_of(build, X, dynamic=[0]))
    for x in (X, normal(11, 4) * 3):
        expected = np.repeat(x, np.ceil(abs(x @ WEIGHTS))[:, 0].astype(int), 0) @ WEIGHTS
        route.check(session(x)[0], expected)


@on_the_gpu
def test_nonzero_before_heavy_work_sends_the_host_only_its_count(route):
    def build(x):
        rows = ops.non_zero(ops.greater(ops.reduce_sum(x, [1]), np.float32(0)))
        return [projected(ops.gather(x, ops.squeeze(rows, 0), 0)), rows]

    session = route.open(model_of(build, X, dynamic=[0]))
    for x in (X, -abs(X), normal(300, 4)):
        for actual, expected in zip(session(x), (x[x.sum(1) > 0] @ WEIGHTS, np.nonzero(x.sum(1) > 0)), strict=True):
            route.check(actual, expected)
    (native,) = session.request.get_compiled_model()._native
    assert [port.get_partial_shape() for port in native.inputs] == [ov.PartialShape([1])]


@on_the_gpu
@pytest.mark.parametrize("mode", ["linear_onnx", *map(slow, ["nearest", "cubic", "linear", "bilinear_pillow"])])
def test_scales_that_are_an_input(route, mode):
    def build(x, scales):
        return ops.interpolate(x, scales, mode, "scales", [0, 0, 1, 0], axes=integers(2, 3))

    image, scales = normal(1, 2, 9, 12), np.array([[1.5, 2], [0.37, 0.61], [1, 0.5]], np.float32)
    model = model_of(build, image, scales[0])
    assert [node.reason for node in ov_mlir_ext.explain(model, "*").nodes if node.type == "Interpolate"] == [None]
    session, stock = route.open(model), ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for own in scales:
        route.check(session(image, own)[0], stock([image, own])[0])


@on_the_gpu
def test_a_dynamic_length_at_an_odd_scale(route):
    scales = np.array([1, 1, 1 / 300], np.float32)
    model = model_of(lambda x: ops.interpolate(x, scales, "linear_onnx", "scales"), normal(1, 3, 600), dynamic=[2])
    assert [node.reason for node in ov_mlir_ext.explain(model, "*").nodes if node.type == "Interpolate"] == [None]
    x = normal(1, 3, 2100)
    route.check(route.run(model, x)[0], x.reshape(1, 3, 7, 300)[..., 149:151].mean(-1), 1e-3)


@on_the_gpu
def test_the_last_element_of_a_range_and_the_least_size_need_no_step(route):
    def build(x):
        positions = ops.range(np.int64(3), ops.gather(ops.shape_of(x), 0, 0) + np.int64(3), np.int64(2), "i64")
        least = ops.reduce_min(ops.shape_of(x), [0], True)
        return ops.tile(x, listed(least, ops.gather(positions, integers(-1), 0)))

    session = route.open(model_of(build, X, dynamic=[0]))
    assert len(session.request.get_compiled_model().outline.steps) == 1
    for x, last in [(X, 7), (X[:1], 3), (X[:0], 0)]:
        route.check(session(x)[0], np.tile(x, (min(x.shape), last)))


@on_the_gpu
def test_a_size_that_doesnt_fit_is_refused(route):
    session = route.open(model_of(lambda x, n: projected(CASES["Reshape"][0](x, n)), X, integers(0)))
    with pytest.raises(RuntimeError, match="Reshape"):
        session(X, integers(5))
    route.check(session(X, integers(3))[0], X.reshape(3, 2, 4) @ WEIGHTS)


@on_the_gpu
@pytest.mark.parametrize(
    ("mode", "aligned"), [("avg", "half_pixel_for_nn"), slow("max", "asymmetric"), slow("avg", "half_pixel")]
)
def test_a_roi_align_whose_regions_choose_their_samples(route, mode, aligned):
    def build(x, regions, images):
        return ops.roi_align(x, regions, images, 2, 3, 0, 0.5, mode, aligned)

    x, small = abs(normal(2, 3, 9, 12)), np.float32([[1, 2, 5, 6.5], [0.5, 0, 12.5, 8]])
    large = np.float32([[3, 1, 23, 17.5], [-400, -90, 31, 200], [2, 2, 3, 3]])
    model = model_of(build, x, small, np.int32([1, 0]), dynamic=[0])
    session, stock = route.open(model), ov.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    route.check(session(x, small, np.int32([1, 0]))[0], stock([x, small, np.int32([1, 0])])[0])
    route.check(session(x, large, np.int32([0, 1, 1]))[0], stock([x, large, np.int32([0, 1, 1])])[0])
    assert session(x, large[:0], np.int32([]))[0].shape == (0, 3, 2, 3)
