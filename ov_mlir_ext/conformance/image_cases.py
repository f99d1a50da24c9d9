"""The cases of the ops on images: convolution, pooling, resampling and their norms."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import openvino as ov
import openvino.opset15 as ops
from numpy.lib.stride_tricks import sliding_window_view

from ov_mlir_ext.conformance.case import Array, Case, integers, like


def _windows(x: Array, sizes: Sequence[int], strides: Sequence[int], dilation: int) -> Array:
    windows = sliding_window_view(x, [(size - 1) * dilation + 1 for size in sizes], tuple(range(2, x.ndim)))
    return windows[tuple(slice(None, None, step) for step in [1, 1, *strides, *[dilation] * len(strides)])]


def _convolve(x: Array, w: Array, strides: Sequence[int], pads: Sequence[tuple[int, int]], dilation: int = 1) -> Array:
    windows = _windows(np.pad(x, [(0, 0), (0, 0), *pads]), w.shape[2:], strides, dilation)
    summed = np.tensordot(windows, w, ([1, *range(x.ndim, windows.ndim)], [1, *range(2, x.ndim)]))
    return np.moveaxis(summed, -1, 1)


def _pool(x: Array, size: int, stride: int, pads: tuple[int, int], dilation: int = 1) -> Array:
    """The reference for pooling, with the same window along each axis of the image."""
    rank = x.ndim - 2
    x = np.pad(x, [(0, 0), (0, 0), *[pads] * rank], constant_values=x.min(initial=0))
    return np.asarray(_windows(x, [size] * rank, [stride] * rank, dilation).max(tuple(range(-rank, 0))))


def _in_groups(x: Array, weights: Array, pads: int) -> Array:
    pairs = zip(np.split(x, len(weights), 1), weights, strict=True)
    return np.concatenate([_convolve(part, own, [1, 1], [(pads, pads)] * 2) for part, own in pairs], 1)


def _transposed(x: Array, weights: Array) -> Array:
    """The reference for a transposed convolution with a stride of 2 and padding of 1, for [groups, channels, features,
    3, 3].
    """
    spread = np.zeros((*x.shape[:2], 2 * x.shape[2] - 1, 2 * x.shape[3] - 1))
    spread[..., ::2, ::2] = x
    return _in_groups(spread, weights.swapaxes(1, 2)[..., ::-1, ::-1], 1)


def _adaptive(x: Array, count: int, reduce: str) -> Array:
    parts = (x[..., n * x.shape[-1] // count : -(-(n + 1) * x.shape[-1] // count)] for n in range(count))
    return np.stack([getattr(part, reduce)(-1) for part in parts], -1)


def _sampled(x: Array, places: Array) -> Array:
    """Linear interpolation along the last axis."""
    places = places.clip(0, x.shape[-1] - 1)
    below = np.floor(places).astype(int)
    return np.asarray(x[..., below] * (1 - places + below) + x[..., np.ceil(places).astype(int)] * (places - below))


def _doubled(x: Array) -> Array:
    result = _sampled(x, (np.arange(2 * x.shape[-1]) + 0.5) / 2 - 0.5)
    return result if x.dtype.kind == "f" else np.trunc(result + np.sign(result) / 2)


def _on_a_grid(x: Array, grid: Array) -> Array:
    rows, columns = ((grid[0, 0, :, n] + 1) / 2 * (x.shape[3 - n] - 1) for n in (1, 0))
    return np.asarray(_sampled(_sampled(x, columns).mT, rows).diagonal(0, -2, -1)[:, :, None])


def _group_norm(x: Array, gamma: Array, beta: Array) -> Array:
    groups = x.reshape(len(x), 2, -1)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + 0.01)
    return np.asarray(normal.reshape(x.shape) * gamma[:, None, None] + beta[:, None, None])


def _local_norm(x: Array) -> Array:
    totals = sliding_window_view(np.pad(x * x, [(0, 0), _ONES, (0, 0), (0, 0)]), 3, 1).sum(-1)
    return np.asarray(x / (2 + 0.5 / 3 * totals) ** 0.75)


def _from_video(op: str) -> Case:
    """The samples are small, so they are spread over a video's range first."""
    shapes = [(2, 4, 6, 1), *([(2, 2, 3, 2)] if op.startswith("NV12") else [(2, 2, 3, 1)] * 2)]
    convert, order = getattr(ops, op.lower().replace("to", "_to_")), 1 if op.endswith("RGB") else -1

    def reference(luma: Array, *chroma: Array) -> Array:
        yuv = np.concatenate([luma, *(plane.repeat(2, 1).repeat(2, 2) for plane in chroma)], -1) * 32 + 64
        matrix = np.array([[1.164, 0, 1.596], [1.164, -0.391, -0.813], [1.164, 2.018, 0]])
        colours = ((yuv - [16, 128, 128]) @ matrix[::order].T).clip(0, 255)
        return np.asarray(colours if luma.dtype.kind == "f" else colours.round())

    def build(*planes: ov.Node) -> ov.Node:
        return convert(*(ops.add(ops.multiply(x, like(x, 32)), like(x, 64)) for x in planes))

    return Case(op, build, reference, shapes)


def _region(x: Array, box: Array, _: Array) -> Array:
    """Two bins along each axis, with two samples along each."""
    columns, rows = (box[0, n] + (np.arange(4) + 0.5) / 4 * (box[0, n + 2] - box[0, n]) for n in range(2))
    return np.asarray(_sampled(_sampled(x[1:], columns).mT, rows).mT.reshape(1, -1, 2, 2, 2, 2).mean((3, 5)))


def _deformed(x: ov.Node, weights: ov.Node) -> ov.Node:
    """Every sample lies a quarter of a pixel further down, and as far to the right."""
    offsets = ops.broadcast(like(x, 0.25), integers(2, 18, 4, 8))
    return ops.deformable_convolution(x, offsets, _shaped(weights, 5, 8, 3, 3), _ONES, [0, 0], [0, 0], _ONES)


def _moved(x: Array) -> Array:
    return _sampled(x, np.arange(x.shape[-1]) + 0.25).mT


def _shaped(x: ov.Node, *shape: int) -> ov.Node:
    return ops.reshape(x, integers(*shape), False)


_IMAGE, _ONES = (2, 8, 6, 10), [1, 1]
_GRID = np.array([[[[-1, -1], [0.25, -0.5], [0.875, 0.375], [1.5, 1]]]], np.float32)

CASES = [
    Case(
        "Convolution",
        lambda x, w: ops.convolution(x, ops.reshape(w, integers(8, 3, 4, 4), False), [4, 4], [0, 0], [0, 0], [1, 1]),
        lambda x, w: _convolve(x, w, [4, 4], [(0, 0)] * 2),
        ((2, 3, 16, 12), (8, 3, 4, 4)),
    ),
    Case(
        "Convolution",
        lambda x, w: ops.convolution(x, w, [2], [1], [2], [2]),
        lambda x, w: _convolve(x, w, [2], [(1, 2)], dilation=2),
        ((2, 5, 30), (6, 5, 3)),
        static=1,
    ),
    Case(
        "MaxPool",
        lambda x: ops.max_pool(x, [2, 2], [1, 1], [1, 1], [1, 1], [3, 3]).output(0),
        lambda x: _pool(x, 3, 2, (1, 1)),
        ((2, 3, 9, 12),),
    ),
    Case(
        "MaxPool",
        lambda x: ops.max_pool(x, [2], [2], [0], [0], [3], "ceil").output(0),
        lambda x: _pool(x, 3, 2, (0, 1), dilation=2),
        ((2, 3, 20),),
    ),
    Case(
        "Convolution",
        lambda x, w: ops.convolution(x, _shaped(w, 16, 8, 3, 3), _ONES, _ONES, _ONES, _ONES),
        lambda x, w: _convolve(x, w, _ONES, [(1, 1)] * 2),
        (_IMAGE, (16, 8, 3, 3)),
    ),
    *(
        Case(
            "GroupConvolution",
            lambda x, w, shape=shape: ops.group_convolution(x, _shaped(w, *shape), _ONES, _ONES, _ONES, _ONES),
            lambda x, w: _in_groups(x, w, 1),
            (_IMAGE, shape),
        )
        for shape in ((8, 1, 1, 3, 3), (2, 5, 4, 3, 3))
    ),
    Case(
        "ConvolutionBackpropData",
        lambda x, w: ops.convolution_backprop_data(x, _shaped(w, 8, 5, 3, 3), [2, 2], None, _ONES, _ONES),
        lambda x, w: _transposed(x, w[None]),
        (_IMAGE, (8, 5, 3, 3)),
    ),
    Case(
        "GroupConvolutionBackpropData",
        lambda x, w: ops.group_convolution_backprop_data(x, _shaped(w, 2, 4, 5, 3, 3), [2, 2], None, _ONES, _ONES),
        _transposed,
        (_IMAGE, (2, 4, 5, 3, 3)),
    ),
    Case(
        "AvgPool",
        lambda x: ops.avg_pool(x, [2, 2], _ONES, _ONES, [3, 3], False),
        lambda x: _windows(np.pad(x, [(0, 0), (0, 0), _ONES, _ONES]), [3, 3], [2, 2], 1).mean((4, 5)),
        (_IMAGE,),
    ),
    Case("AdaptiveAvgPool", lambda x: ops.adaptive_avg_pool(x, [4]), lambda x: _adaptive(x, 4, "mean"), ((2, 3, 11),)),
    Case(
        "AdaptiveMaxPool",
        lambda x: ops.adaptive_max_pool(x, [4]).output(0),
        lambda x: _adaptive(x, 4, "max"),
        ((2, 3, 11),),
    ),
    Case(
        "Interpolate",
        lambda x: ops.interpolate(x, np.array([2, 3], np.float32), "nearest", "scales", axes=[2, 3]),
        lambda x: x.repeat(2, 2).repeat(3, 3),
        (_IMAGE,),
    ),
    Case(
        "Interpolate",
        lambda x: ops.interpolate(x, np.array([2], np.float32), "linear", "scales", axes=[3]),
        _doubled,
        (_IMAGE,),
    ),
    Case(
        "GridSample",
        lambda x, grid: ops.grid_sample(x, grid, {"align_corners": True, "padding_mode": "border"}),
        _on_a_grid,
        ((1, 3, 6, 10),),
        extra=[_GRID],
    ),
    Case(
        "ROIAlign",
        lambda x, box, image: ops.roi_align(x, ops.convert(box, x.get_element_type()), image, 2, 2, 2, 1, "avg"),
        _region,
        (_IMAGE,),
        extra=[np.array([[1.5, 0.25, 8, 4.5]], np.float32), np.array([1], np.int32)],
    ),
    Case(
        "DeformableConvolution",
        _deformed,
        lambda x, w: _convolve(_moved(_moved(x)), w, _ONES, [(0, 0)] * 2),
        (_IMAGE, (5, 8, 3, 3)),
    ),
    *map(_from_video, ["NV12toRGB", "NV12toBGR", "I420toRGB", "I420toBGR"]),
    Case("LRN", lambda x: ops.lrn(x, integers(1), 0.5, 0.75, 2, 3), _local_norm, (_IMAGE,)),
    Case("GroupNormalization", lambda *x: ops.group_normalization(*x, 2, 0.01), _group_norm, (_IMAGE, (8,), (8,))),
    Case(
        "BatchNormInference",
        lambda x, g, b, m, v: ops.batch_norm_inference(x, g, b, m, ops.abs(v), 0.5),
        lambda x, g, b, m, v: ((x.mT - m) / np.sqrt(abs(v) + 0.5) * g + b).mT,
        ((2, 8, 5), *[(8,)] * 4),
    ),
    Case("PRelu", ops.prelu, lambda x, s: np.where(x < 0, x * s[:, None, None], x), (_IMAGE, (8,))),
    Case(
        "Pad",
        lambda x: ops.pad(x, [1, -2], [0, 3], "constant", like(x, 1)),
        lambda x: np.pad(x, [(1, 0), (0, 3)], constant_values=1)[:, 2:],
    ),
    Case("Pad", lambda x: ops.pad(x, [1, 2], [2, 0], "reflect"), lambda x: np.pad(x, [(1, 2), (2, 0)], "reflect")),
    Case(
        "DepthToSpace",
        lambda x: ops.depth_to_space(x, "depth_first", 2),
        lambda x: x.reshape(2, 2, 2, 2, 6, 10).transpose(0, 1, 4, 2, 5, 3).reshape(2, 2, 12, 20),
        (_IMAGE,),
    ),
    Case(
        "SpaceToDepth",
        lambda x: ops.space_to_depth(x, "blocks_first", 2),
        lambda x: np.concatenate([x[..., row::2, column::2] for row in range(2) for column in range(2)], 1),
        (_IMAGE,),
    ),
    Case(
        "SpaceToBatch",
        lambda x: ops.space_to_batch(x, [1, 3], [0, 1], [0, 0]),
        lambda x: np.concatenate([np.pad(x, [(0, 0), (1, 0)])[:, n::3] for n in range(3)]),
    ),
    Case(
        "BatchToSpace",
        lambda x: ops.batch_to_space(x, [1, 3], [0, 1], [0, 2]),
        lambda x: np.stack(np.split(x, 3), -1).reshape(len(x) // 3, -1)[:, 1:-2],
    ),
    Case(
        "ShuffleChannels",
        lambda x: ops.shuffle_channels(x, 1, 2),
        lambda x: np.stack(np.split(x, 2, 1), 2).reshape(x.shape),
        (_IMAGE,),
    ),
]
