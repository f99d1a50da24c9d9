"""Each way to set an op's attributes, against OpenVINO's CPU plugin. The conformance cases have one or two an op."""

import itertools

import numpy as np
import openvino as ov
import openvino.opset16 as ops
import pytest
from openvino.preprocess import PrePostProcessor, ResizeAlgorithm
from openvino.utils.node_factory import NodeFactory

from ov_mlir_ext import explain
from support.models import integers, model_of, normal
from support.routes import EVALUATE, Route, core, needs_cpu_plugin, slow

pytestmark = needs_cpu_plugin
SWEEPS = {}
IMAGES = [normal(2, 4, 7, 9), normal(1, 4, 12, 5, seed=1)]


def sweep(name, build, *choices, feeds=None, dynamic=(0, 2, 3)):
    """Each feed is a call of the dynamic model, and the first also of the static one."""
    for chosen in itertools.product(*choices):
        label = "-".join([name, *(str(value).replace(" ", "") for value in chosen)])
        SWEEPS[label] = (lambda *x, c=chosen: build(*x, *c), feeds or [[x] for x in IMAGES], dynamic)


def node(version, name, *inputs, **attributes):
    given = [x if isinstance(x, ov.Node | ov.Output) else ops.constant(np.asarray(x)) for x in inputs]
    return NodeFactory(version).create(name, given, attributes)


def size(x, axis):
    return ops.gather(ops.shape_of(x), integers(axis), 0)


# Pooling

ROUNDINGS, PADS = ["floor", "ceil", "ceil_torch"], ["explicit", "same_upper", "same_lower", "valid"]
sweep(
    "MaxPool",
    lambda x, rounding, pad, axis: ops.max_pool(x, [3, 2], [1, 2], [1, 1], [1, 0], [3, 2], rounding, pad, "i32", axis),
    ROUNDINGS, PADS, [0, 2],
)  # fmt: skip
sweep("MaxPool-1", lambda x: ov.opset1.max_pool(x, [2, 2], [1, 0], [0, 0], [3, 3]))
sweep(
    "AvgPool",
    lambda x, rounding, pad, excludes: ov.opset14.avg_pool(x, [3, 2], [1, 1], [1, 0], [3, 4], excludes, rounding, pad),
    ROUNDINGS, PADS, [True, False],
)  # fmt: skip
sweep(
    "AvgPool-16",
    lambda x, excludes: ops.avg_pool(x, [2, 1], [1, 1], [1, 1], [2, 3], excludes, dilations=[3, 2]),
    [True, False],
)
SIZES = [[1, 1], [3, 4], [14, 2]]
sweep("AdaptiveAvgPool", lambda x, shape: ops.adaptive_avg_pool(x, np.int32(shape)), SIZES)
sweep("AdaptiveMaxPool", lambda x, shape: ops.adaptive_max_pool(x, np.int32(shape), "i32"), SIZES)
del SWEEPS["AvgPool-ceil-explicit-False"], SWEEPS["AvgPool-ceil_torch-explicit-False"]  # the plugins differ on these


def test_an_average_leaves_out_what_sticks_out_of_the_padding():
    x = np.ones((1, 1, 9), np.float32)
    model = model_of(lambda p: ov.opset14.avg_pool(p, [2], [1], [1], [4], False, "ceil"), x)
    EVALUATE.check(EVALUATE.run(model, x)[0], [[[3 / 4, 1, 1, 1, 2 / 3]]])


# Convolution

VOLUMES, LINES = [[normal(1, 4, 5, 6, 4)], [normal(2, 4, 3, 5, 7)]], [[normal(2, 4, 9)], [normal(1, 4, 20)]]
for rank, feeds in ((1, LINES), (2, None), (3, VOLUMES)):
    common = {"feeds": feeds, "dynamic": (0, *range(2, 2 + rank))}
    sweep(
        f"GroupConvolution-{rank}",
        lambda x, shape, pad, n=rank: ops.group_convolution(
            x, normal(*shape, *[2, 3, 1][:n]), [2, 1, 3][:n], [1, 2, 0][:n], [0, 1, 1][:n], [2, 1, 1][:n], pad
        ),
        [(4, 1, 1), (4, 2, 1), (2, 3, 2), (1, 8, 4)], PADS[:3:2], **common,
    )  # fmt: skip
    sweep(
        f"GroupConvolutionBackpropData-{rank}",
        lambda x, shape, n=rank: ops.group_convolution_backprop_data(
            x, normal(*shape, *[4, 3, 1][:n]), [2, 3, 2][:n], None, [1, 2, 0][:n], [2, 0, 0][:n], [1, 2, 1][:n],
            output_padding=[1, 0, 1][:n],
        ),
        [(4, 1, 1), (2, 2, 3), (2, 2, 8)], **common,
    )  # fmt: skip
sweep(
    "ConvolutionBackpropData",
    lambda x, pad, more: ops.convolution_backprop_data(
        x, normal(4, 3, 5, 4), [2, 3],
        None if more is None else ops.concat([size(x, 2) * 2 + more, size(x, 3) * 3 + more], 0),
        [1, 0], [1, 1], None, pad,
    ),
    PADS, [None, 0, 1],
)  # fmt: skip

# Resampling

COORDINATES = ["half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners"]
FOURTH = {"mode": "cubic", "coordinate_transformation_mode": "half_pixel", "nearest_mode": "floor"}
TARGETS = [[2.0, 3.0], [0.5, 1.5], [5, 1], [16, 13]]


def halved(extent):
    return ops.divide(ops.multiply(ops.convert(extent, "f32"), np.float32(1.5)), np.float32(3))


def resized(x, mode, target, **attributes):
    by = "scales" if isinstance(target[0], float) else "sizes"
    return ops.interpolate(
        x, np.float32(target) if by == "scales" else integers(*target), mode, by, axes=[2, 3], **attributes
    )


sweep(
    "nearest",
    lambda x, c, r, target: resized(x, "nearest", target, coordinate_transformation_mode=c, nearest_mode=r),
    COORDINATES, ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"], TARGETS[:3],
)  # fmt: skip
sweep(
    "Interpolate",
    lambda x, mode, c, target: resized(x, mode, target, coordinate_transformation_mode=c),
    ["linear", "linear_onnx", "cubic"], COORDINATES, TARGETS,
)  # fmt: skip
sweep("antialias", lambda x, target: resized(x, "linear", target, antialias=True), [*TARGETS, [3, 2]])
sweep(
    "pillow",
    lambda x, mode, target, coefficient: resized(x, mode, target, cube_coeff=coefficient),
    ["bilinear_pillow", "bicubic_pillow"],
    TARGETS[2:],
    [-0.5, -0.75],
)
sweep("padded", lambda x: resized(x, "linear_onnx", TARGETS[0], pads_begin=[0, 0, 1, 2], pads_end=[0, 0, 0, 1]))
sweep(
    "Interpolate-4",
    lambda x, by: node(
        "opset4", "Interpolate", x, [9, 4], np.float32([2, 0.5]), [2, 3], shape_calculation_mode=by, **FOURTH
    ),
    ["sizes", "scales"],
)
sweep(
    "Interpolate-1",
    lambda x, mode, aligns, antialias: node(
        "opset1", "Interpolate", x, [9, 4], axes=[2, 3], mode=mode, align_corners=aligns, antialias=antialias
    ),
    ["nearest", "cubic", "linear"], [True, False], [False, True],
)  # fmt: skip
sweep(
    "sizes from floats",
    lambda x, f: ops.interpolate(
        x, ops.convert(getattr(ops, f)(halved(size(x, 2))), "i64"), "nearest", "sizes", axes=[2]
    ),
    ["floor", "ceiling"],
)  # fmt: skip
sweep(
    "GridSample",
    lambda x, grid, *given: ops.grid_sample(
        x, grid, dict(zip(("mode", "padding_mode", "align_corners"), given, strict=True))
    ),
    ["bilinear", "bicubic", "nearest"], ["zeros", "border", "reflection"], [True, False],
    feeds=[[x, normal(len(x), 5, 6, 2) * 1.5] for x in (IMAGES[0], normal(1, 4, 3, 9))], dynamic=(0, 2),
)  # fmt: skip

# Movement

sweep(
    "Pad",
    lambda x, mode, pads: ops.pad(x, *pads, mode),
    ["constant", "edge", "reflect", "symmetric"], [([0, 1, 4, 0], [0, 0, 2, 3]), ([0, -1, 2, -2], [0, 2, -3, 1])],
)  # fmt: skip
sweep(
    "Pad to a multiple",
    lambda x: ops.pad(
        x,
        integers(0, 0, 0, 0),
        ops.concat([ops.constant(integers(0, 0, 0)), ops.floor_mod(ops.negative(size(x, 3)), 4)], 0),
        "constant",
    ),
)
sweep("Roll", lambda x: ops.roll(x, ops.concat([size(x, 2), ops.constant(integers(-20, 3))], 0), integers(3, 2, -1)))
BLOCKS = {"feeds": [[normal(2, 8, 4, 6, 2)], [normal(1, 8, 2, 4, 2)]]}
for kind in ("depth_to_space", "space_to_depth"):
    sweep(kind, lambda x, mode, k=kind: getattr(ops, k)(x, mode, 2), ["blocks_first", "depth_first"], **BLOCKS)
EDGES = ([1, 2, 3, 1, 2], [0, 1, 1, 0, 2], [0, 1, 1, 0, 0])
sweep("SpaceToBatch", lambda x: ops.space_to_batch(x, *EDGES), feeds=BLOCKS["feeds"][:1])
sweep("BatchToSpace", lambda x: ops.batch_to_space(x, *EDGES), feeds=[[normal(24, 2, 3, 2, 3)]])
sweep(
    "Range",
    lambda x, step: (
        ops.range(np.float32(0.5), ops.convert(ops.squeeze(size(x, 3)), "f32"), np.float32(step), "f32")
        + ops.reduce_max(x, [0, 1, 2, 3])
    ),
    [0.25, 2],
)
sweep(
    "Range by a size",
    lambda x: (
        ops.range(np.int64(40), np.int64(-3), ops.squeeze(ops.negative(size(x, 3))), "f32")
        + ops.reduce_max(x, [0, 1, 2, 3])
    ),
)
sweep(
    "Einsum",
    lambda x, equation: ops.einsum([x] * (equation.count(",") + 1), equation),
    ["...ij,...kj", "aZ...", "a...b,a...b,a...c->...cb", "abcd->"],
)
sweep("PRelu", lambda x, shape: ops.prelu(x, normal(*shape)), [(1,), (4,), (4, 1, 1)])
sweep(
    "NormalizeL2", lambda x, axes, mode: ops.normalize_l2(x, integers(*axes), 4.0, mode), [[1], [2, 3]], ["add", "max"]
)
sweep(
    "Round",
    lambda x, mode: ops.round(ops.divide(ops.floor(ops.multiply(x, np.float32(4))), np.float32(2)), mode),
    ["half_to_even", "half_away_from_zero"],
)

# Indices

RNG = np.random.default_rng(0)
TIES = [[RNG.integers(-4, 5, shape).astype(np.float32)] for shape in ((3, 40, 2), (1, 7, 5))]
sweep("CumSum", ops.cum_sum, [0, -1], [False, True], [False, True])
sweep(
    "long CumSum",
    lambda x: ops.cum_sum(x, 1),
    feeds=[[RNG.integers(-9, 9, (3, n), np.int32)] for n in (5000, 1, 2049)],
    dynamic=[1],
)
sweep(
    "TopK",
    lambda x, k, mode, order: ops.topk(x, k, 1, mode, order, stable=True),
    [1, 5], ["max", "min"], ["value", "index"], feeds=TIES, dynamic=(0, 1, 2),
)  # fmt: skip
sweep(
    "long TopK",
    lambda x, k: ops.topk(x, k, 1, "max", "value", stable=True),
    [1, 30, 700],
    feeds=[[normal(2, n)] for n in (9001, 700)],
    dynamic=[1],
)
sweep(
    "sort",
    lambda x: ops.topk(x, ops.squeeze(size(x, 1)), 1, "min", "value", stable=True),
    feeds=TIES,
    dynamic=[0, 1, 2],
)
sweep(
    "OneHot",
    lambda x, axis, mode: ops.one_hot(ops.convert(x, "i32"), 3, np.int32(5), np.int32(1), axis, mode),
    [0, -1],
    ["ignore_negative", "normalize"],
    feeds=TIES,
    dynamic=[0, 1, 2],
)
sweep(
    "GatherND",
    lambda x, version, batch: node(version, "GatherND", x, RNG_PLACES, batch_dims=batch),
    ["opset5", "opset8"],
    [0, 1, 2],
    feeds=[IMAGES[:1]],
    dynamic=[3],
)
RNG_PLACES = RNG.integers(0, 2, (2, 4, 3, 1))
ELEMENTS = [
    [normal(4, n, 3), RNG.integers(-n, n, (3, m, 3)), normal(3, m, 3, seed=1)] for n, m in ((6, 9), (3000, 2500))
]
sweep(
    "ScatterElementsUpdate",
    lambda x, i, y, reduction, uses_data: ops.scatter_elements_update(x, i, y, 1, reduction, uses_data),
    ["none", "sum", "prod", "min", "max", "mean"], [True, False], feeds=ELEMENTS, dynamic=[1],
)  # fmt: skip
SLICES = [[normal(n, 5, 3), RNG.integers(-5, 5, (m, 2, 2)), normal(m, 2, 3)] for n, m in ((6, 30), (5, 1))]
sweep("ScatterNDUpdate", ops.scatter_nd_update, ["none", "sum", "sub", "prod", "min", "max"], feeds=SLICES, dynamic=[0])


# Signals

TRANSFORMS = [([1], None), ([-1, 1], None), ([2, 1], [10, 9]), ([1, 2], [-1, 26]), ([1], [1]), ([2], [400])]
FOURIER = {"dft": np.fft.fftn, "idft": np.fft.ifftn, "rdft": np.fft.rfftn, "irdft": np.fft.irfftn}


@pytest.mark.slow
@pytest.mark.parametrize("op", FOURIER)
@pytest.mark.parametrize(("axes", "sizes"), TRANSFORMS, ids=str)
def test_a_transform_along_some_axes(op, axes, sizes):
    """Against NumPy, since the CPU plugin's real transforms give NaN where they pad."""
    x = normal(2, 12, 7, *[2] * (op != "rdft"))
    model = model_of(lambda p: getattr(ops, op)(p, *(integers(*own) for own in (axes, sizes) if own)), x, dynamic=(0,))
    expected = FOURIER[op](x.astype(float) if op == "rdft" else x @ np.array([1, 1j]), sizes, axes)
    EVALUATE.check(EVALUATE.run(model, x)[0], expected if op == "irdft" else as_pairs(expected))


def as_pairs(numbers):
    return np.stack([numbers.real, numbers.imag], -1)


sweep(
    "STFT",
    lambda x, size, transposes: ops.stft(x, normal(9), np.int64(size), np.int64(4), transposes),
    [9, 12, 22], [True, False], feeds=[[normal(2, 50)], [normal(1, 22)]], dynamic=(0, 1),
)  # fmt: skip
sweep(
    "ISTFT",
    lambda x, size, step, mode, length: ops.istft(
        x, np.hanning(13).astype(np.float32)[1:-1], np.int64(size), np.int64(step), *mode, length and np.int64(length)
    ),
    [12, 13], [4, 5], [(True, False), (False, True)], [None, 20, 60],
    feeds=[[normal(2, 7, 6, 2)], [normal(1, 7, 3, 2)]], dynamic=(0, 2),
)  # fmt: skip


@pytest.mark.parametrize("length", [97 * 6, slow(2**16), slow(4093)])
def test_a_long_transform_keeps_the_digits_of_f32(length):
    x = normal(2, length)
    (actual,) = EVALUATE.run(model_of(lambda p: ops.rdft(p, integers(1)), x), x)
    EVALUATE.check(actual, as_pairs(np.fft.rfft(x.astype(float))))
    assert length % 2 or not actual[:, [0, -1], 1].any()


@pytest.mark.parametrize(("length", "reason"), [(-1, "is dynamic"), (4099, "prime factors")])
def test_a_transform_that_would_take_quadratic_time_stays_native(length, reason):
    x = ops.parameter([length], np.float32)
    (found,) = (x.reason for x in explain(ov.Model([ops.rdft(x, integers(0))], [x]), "*").nodes if x.reason)
    assert reason in found


# Searches and bags

BOUNDS = np.float32([-1, -0.5, -0.5, 0, 0.25, 1, 3])
PLACES = [[np.float32([[-1, -0.5, 0.1, 3], [-9, 9, 0.25, -0.0]]), BOUNDS], [normal(1, 4), BOUNDS[:2]]]
sweep("Bucketize", lambda *x: ops.bucketize(*x[:2], "i32", x[2]), [True, False], feeds=PLACES, dynamic=(0,))
sweep(
    "SearchSorted",
    lambda x, edges, right: ops.search_sorted(edges, x, right),
    [True, False],
    feeds=PLACES,
    dynamic=(0,),
)
sweep(
    "SearchSorted-rows",
    lambda x, edges: ops.search_sorted(edges, x),
    feeds=[[normal(3, 4), np.sort(normal(3, 16, seed=1))], [normal(2, 1), np.sort(normal(2, 5, seed=1))]],
    dynamic=(0, 1),
)  # fmt: skip
TABLE = normal(9, 2, 3)
BAGS = [[np.int32([0, 8, 2, 2, 5, 1]), np.int32(at), normal(6)] for at in ([0, 2, 2, 5], [1, 3])]
sweep(
    "EmbeddingBagOffsets",
    lambda indices, offsets, weights, default, reduction: ops.embedding_bag_offsets(
        TABLE, indices, offsets, np.int32(default), weights if reduction == "sum" else None, reduction
    ),
    [-1, 4], ["sum", "mean"], feeds=BAGS, dynamic=(0,),
)  # fmt: skip
sweep(
    "EmbeddingBagOffsetsSum",
    lambda *x: ops.embedding_bag_offsets_sum(ops.constant(TABLE), *x[:2]),
    feeds=BAGS,
    dynamic=(0,),
)
sweep(
    "EmbeddingSegmentsSum",
    lambda *x: ops.embedding_segments_sum(TABLE, *x[:2], np.int32(5), np.int32(7), x[2]),
    feeds=[[BAGS[0][0], np.int32([0, 0, 2, 2, 2, 3]), normal(6)]], dynamic=(0,),
)  # fmt: skip
sweep(
    "EmbeddingBagPacked",
    lambda x, weights, how: ops.embedding_bag_packed(TABLE, x, weights if how == "sum" else None, how),
    ["sum", "mean"], feeds=[[BAGS[0][0].reshape(shape), normal(*shape)] for shape in ((2, 3), (6, 1))], dynamic=(0, 1),
)  # fmt: skip


# Videos, regions and local norms

for op, count in itertools.product(["nv12_to_rgb", "nv12_to_bgr", "i420_to_rgb", "i420_to_bgr"], ["one", "many"]):
    channels = [2] if op.startswith("nv12") else [1, 1]
    videos = [
        [(2, 3 * h, 2 * w, 1)] if count == "one" else [(2, 2 * h, 2 * w, 1), *((2, h, w, n) for n in channels)]
        for h, w in ((2, 4), (3, 5))
    ]
    planes = [[normal(*shape, seed=n) * 50 + 128 for n, shape in enumerate(shapes)] for shapes in videos]
    sweep(f"{op}-{count}", getattr(ops, op), feeds=planes, dynamic=(0, 1, 2))
REGIONS = np.float32([[1.3, 2.1, 12.4, 9.2], [-5.2, -3.1, 4.4, 30.3], [3.1, 3.1, 3.2, 3.3], [14.1, 10.2, 19.3, 15.1]])
sweep(
    "ROIAlign",
    lambda x, regions, images, mode, aligned, ratio: ops.roi_align(x, regions, images, 3, 2, ratio, 0.5, mode, aligned),
    ["avg", "max"], ["asymmetric", "half_pixel", "half_pixel_for_nn"], [1, 2],
    feeds=[[IMAGES[0], REGIONS, np.int32([0, 1, 1, 0])], [IMAGES[0][:1], REGIONS[:1], np.int32([0])]], dynamic=(0,),
)  # fmt: skip
sweep(
    "DeformableConvolution",
    lambda x, offsets, mask, groups, pads, is_masked: ops.deformable_convolution(
        x, offsets, normal(6, 4 // groups, 3, 2), [2, 1], [1, 1], [1, 1], [1, 2], mask if is_masked else None,
        "explicit", groups, 2, pads,
    ),
    [1, 2], [True, False], [True, False],
    feeds=[
        [x, normal(len(x), 24, *sizes, seed=2), normal(len(x), 12, *sizes)]
        for x, sizes in zip(IMAGES, [(4, 9), (6, 5)], strict=True)
    ],
)  # fmt: skip
sweep("LRN", lambda x, axes, size: ops.lrn(x, integers(*axes), 0.5, 0.75, 2, size), [[1], [2, 3]], [1, 3, 4])


def stock(name, model, feed):
    if name.startswith("Einsum") and name.count(",") > 1:  # the CPU plugin fails to compile it
        return [np.einsum(name.removeprefix("Einsum-"), *feed * 3, dtype=np.float64)]
    if not name.startswith("antialias"):
        return core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feed).values()
    results = ov.TensorVector([ov.Tensor(ov.Type.f32, [0])])  # the CPU plugin ignores that attribute
    model.evaluate(results, [*map(ov.Tensor, feed)])
    return [results[0].data.copy()]


def check(route, name):
    build, feeds, dynamic = SWEEPS[name]

    def outputs(*inputs):
        return build(*inputs).outputs()

    sessions = [route.open(model_of(outputs, *feeds[0], dynamic=axes)) for axes in ((), dynamic)]
    for session, feed in [(sessions[0], feeds[0]), *((sessions[1], feed) for feed in feeds)]:
        for actual, expected in zip(session(*feed), stock(name, model_of(outputs, *feed), feed), strict=True):
            route.check(actual, expected)
    assert {node.get_type_name() for node in sessions[1].model.get_ops()} <= {
        "MLIROp",
        "Parameter",
        "Result",
        "Constant",
        "Convert",
    }


@pytest.mark.cpu_plugin
def test_bicubic_pillow_as_the_preprocessor_writes_it():
    image, steps = normal(1, 3, 20, 17), PrePostProcessor(model_of(ops.negative, normal(1, 3, 9, 8)))
    steps.input().tensor().set_layout(ov.Layout("NCHW")).set_spatial_static_shape(20, 17)
    steps.input().preprocess().resize(ResizeAlgorithm.RESIZE_BICUBIC_PILLOW)
    EVALUATE.check(EVALUATE.run(model := steps.build(), image)[0], *stock("", model, [image]))


@pytest.mark.cpu_plugin
@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 2, 1), (5, 3, 1), (1, 2, 1), (2, 2, 3)])
def test_a_nan_reaches_only_the_pixels_of_its_own_taps(taps, stride, dilation):
    def build(x):
        return ops.convolution_backprop_data(x, normal(5, 6, taps, taps), [stride] * 2, dilations=[dilation] * 2)

    image = normal(1, 5, 7, 7)
    image[0, 1, 3, 3] = np.nan
    (actual,) = EVALUATE.run(model := model_of(build, image), image)
    assert np.isnan(actual).sum() == 6 * taps * taps
    EVALUATE.check(actual, *stock("", model, [image]))


ONE_OF_EACH = [*{name.partition("-")[0]: name for name in SWEEPS}.values()]
QUICK = ONE_OF_EACH[::6]


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in SWEEPS])
def test_attributes(name):
    check(EVALUATE, name)


@pytest.mark.slow
@pytest.mark.parametrize("route", [Route("evaluate", "portable", "f32")], indirect=True, ids=str)
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_work_groups_of_many_threads(route, name):
    check(route, name)


@pytest.mark.gpu
@pytest.mark.parametrize("route", [Route("evaluate", "nvidia", "f16")], indirect=True, ids=str)
def test_an_atomic_maximum_where_the_target_has_its_own_maximum(route):
    check(route, "ScatterNDUpdate-max")
