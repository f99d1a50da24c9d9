"""ROIAlign and DeformableConvolution, which sample an image between its pixels at places that data gives."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce

from openvino import Node

from ov_mlir_ext.converters.elements import F32, I32
from ov_mlir_ext.converters.images.filters import floor_of
from ov_mlir_ext.converters.indexing.padding import padding_of
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import FLOAT, attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import (
    contract,
    generate,
    loop_names,
    reduce_generated,
    require_shape,
    reshape,
    retyped,
)
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import Expr, expr

_Tap = tuple[Number, Number, Number]  # an index, its weight, and whether it counts
HAS_ITS_SAMPLES = "ov_mlir_ext.has_its_samples"  # marks a ROIAlign whose regions have a spare column for each sample
_SHIFTS = {"half_pixel": (0.5, 0.5), "half_pixel_for_nn": (0, 0.5)}  # of a region, before and after it is scaled


def _taps(place: Number, size: Number, counts: Number, pads_with_zeros: bool = False) -> list[_Tap]:
    """The two pixels around a place on one axis. Outside of the image, they are the edge's or else don't count."""
    below, fraction = floor_of(place.where(counts, 0))
    taps, last = [], size.to(I32) - 1
    for index, weight in ((below.to(I32), -fraction + 1), (below.to(I32) + 1, fraction)):
        nearest = index.maximum(0).minimum(last)
        taps.append((nearest, weight, counts & nearest.compare("eq", index) if pads_with_zeros else counts))
    return taps


def _sample(x: Value, image: Expr | Number, channel: Expr, rows: Sequence[_Tap], columns: Sequence[_Tap]) -> Number:
    terms = (
        (x.at(image, channel, row, column).to(F32) * (down * across)).where(row_counts & column_counts, 0)
        for row, down, row_counts in rows
        for column, across, column_counts in columns
    )
    return reduce(operator.add, terms)


@converts("ROIAlign", types=FLOAT, limits="A sampling ratio of 0 needs a resident model, whose host reads one integer.")
def roi_align(node: Node, x: Value, regions: Value, images: Value) -> Value:
    """With a ratio of 0, each region has its own number of samples, and all loop up to the most that any needs."""
    ratio, scale = attribute(node, "sampling_ratio"), attribute(node, "spatial_scale")
    if not ratio and HAS_ITS_SAMPLES not in node.get_rt_info():
        raise Refusal("its number of samples depends on the data in a tensor")
    most, columns = (expr(ratio), expr(4)) if ratio else (regions.shape[1] - 4, regions.shape[1])
    regions = require_shape(regions, [images.shape[0], columns], "a ROIAlign needs an image for each region")
    bins = [attribute(node, "pooled_h"), attribute(node, "pooled_w")]
    number = partial(Number.of_size, x.writer, element=F32)
    before, after = _SHIFTS.get(mode_of(node, "aligned_mode"), (0, 0))

    def bins_of(region: Expr, axis: int) -> tuple[Number, Number, Number]:
        """Where the first bin starts, the size of each, and its number of samples."""
        start, end = ((regions.at(region, expr(n - axis)).to(F32) + before) * scale - after for n in (1, 3))
        step = ((end - start) if after else (end - start).maximum(1)) / bins[axis]
        return start, step, step.like(ratio) if ratio else step.apply("math.ceil").maximum(0)

    def taps(region: Expr, axis: int, bin_: Expr, sample: Expr) -> list[_Tap]:
        (start, step, count), size, own = bins_of(region, axis), number(x.shape[2 + axis]), number(sample)
        start = start + number(bin_) * step
        if not ratio:  # the loop skips the samples before the image, so that the image's size bounds it
            own = own + (((-start - 1) / (step / count)).apply("math.floor") - 1).maximum(0)
        place = start + step / count * (own + 0.5)
        counts = place.compare("ge", -1) & place.compare("le", size)
        return _taps(place.maximum(0), size, counts if ratio else counts & own.compare("lt", count))

    def term(at: Indices, sample: Indices) -> Number:
        return _sample(x, images.at(at[0]), at[1], *(taps(at[0], n, at[2 + n], sample[n]) for n in range(2)))

    def mean(at: Indices) -> Number:
        return pooled.at(*at) / (bins_of(at[0], 0)[2] * bins_of(at[0], 1)[2]).maximum(1)

    takes_largest, shape = mode_of(node, "mode") == "max", [images.shape[0], x.shape[1], *map(expr, bins)]
    combine = Number.maximum if takes_largest else operator.add
    pooled = reduce_generated([x, regions, images], shape, [most] * 2, F32, term, combine, 0)
    return retyped(pooled if takes_largest else generate([pooled, regions], shape, F32, mean), x.element)


@converts("DeformableConvolution", types=FLOAT, limits="The weights' shape is static.")
def deformable_convolution(node: Node, x: Value, offsets: Value, weights: Value, mask: Value | None = None) -> Value:
    """Samples each window into a row, and multiplies those by the weights."""
    if any(extent.constant is None for extent in weights.shape):
        raise Refusal("the shape of its weights is dynamic")
    groups, deformed = attribute(node, "group"), attribute(node, "deformable_group")
    strides, dilations = attribute(node, "strides"), attribute(node, "dilations")
    (features, channels, *window), number = weights.shape, partial(Number.of_size, x.writer, element=F32)
    images, taps = x.shape[0], window[0] * window[1]
    spans = [(k - 1) * d + 1 for k, d in zip(window, dilations, strict=True)]
    padding = padding_of(node, x.shape[2:], spans, strides)
    sizes = [(n + sum(p) - k) // s + 1 for n, p, k, s in zip(x.shape[2:], padding, spans, strides, strict=True)]
    message = "the shapes of a DeformableConvolution's inputs don't fit each other"
    x = require_shape(x, [images, channels * groups, *x.shape[2:]], message)
    offsets = require_shape(offsets, [images, taps * deformed * 2, *sizes], message)
    shares = mask and require_shape(mask, [images, taps * deformed, *sizes], message)
    pads_with_zeros = attribute(node, "bilinear_interpolation_pad", False)

    def element(at: Indices) -> Number:
        image, pixel, channel, tap = at[0], at[1:3], at[3], at[4:]
        own, axes = channel // (x.shape[1] // deformed) * taps + tap[0] * window[1] + tap[1], []
        for n in range(2):
            usual, size = pixel[n] * strides[n] + tap[n] * dilations[n] - padding[n][0], number(x.shape[2 + n])
            place = number(usual) + offsets.at(image, 2 * own + n, *pixel).to(F32)
            is_past_the_start = place.compare("gt", -1) if pads_with_zeros else place.compare("ge", 0)
            axes.append(_taps(place, size, is_past_the_start & place.compare("lt", size), pads_with_zeros))
        value = _sample(x, image, channel, *axes)
        return (value * shares.at(image, own, *pixel).to(F32) if shares else value).to(x.element, rounds=False)

    rows = generate([x, offsets, *filter(None, [shares])], [images, *sizes, x.shape[1], *window], x.element, element)
    image, group, feature, down, across, depth = loop_names(6)
    factors = [
        (reshape(rows, [images, *sizes, expr(groups), channels * taps]), [image, down, across, group, depth]),
        (reshape(weights, [expr(groups), features // groups, channels * taps]), [group, feature, depth]),
    ]
    return reshape(contract(factors, [images, expr(groups), features // groups, *sizes], 6), [images, features, *sizes])
