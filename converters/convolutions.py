"""Convolution and its transpose, plain and in groups."""

from __future__ import annotations

from collections.abc import Sequence

from openvino import Node

from ov_mlir_ext.converters.linalg import contract, generate, loop_names, permuted, require_shape, reshape, sliced
from ov_mlir_ext.converters.numbers import Number
from ov_mlir_ext.converters.padding import NONE, Padding, given_padding, padded, padding_of
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import FLOAT, FROM_SHAPES, attribute, converts, mode_of
from ov_mlir_ext.converters.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ONE, Expr, ceil_divide, equal, less, maximum, product

_STATIC_GROUPS = "Each group's number of channels is static."


def _in_groups(node: Node, weights: Value) -> Value:
    return weights if node.get_type_name().startswith("Group") else reshape(weights, [ONE, *weights.shape])


def _spans(weights: Value, dilations: Sequence[int]) -> list[Expr]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(weights.shape[3:], dilations, strict=True)]


def _convolved(x: Value, weights: Value, padding: Padding, strides: Sequence[int], dilations: Sequence[int]) -> Value:
    """`weights` are [groups, features, channels, taps…]."""
    (groups, features, channels, *_), spans = weights.shape, _spans(weights, dilations)
    if groups is not ONE and (channels.constant is None or features.constant is None):
        raise Refusal("the number of channels in a group is dynamic")
    message = "a convolution's input has the wrong number of channels"
    x = padded(require_shape(x, [x.shape[0], groups * channels, *x.shape[2:]], message), [NONE, NONE, *padding])
    for extent, span in zip(x.shape[2:], spans, strict=True):
        x.writer.require(less(span - 1, extent), "a convolution's input is smaller than its kernel")
    sizes = [(n - k) // s + 1 for n, k, s in zip(x.shape[2:], spans, strides, strict=True)]
    is_grouped = groups is not ONE and channels is not ONE
    outer = [groups, features] if is_grouped else [groups * features]
    loops = loop_names(2 + len(outer) + 2 * len(sizes))
    (image, *made), places = loops[: 1 + len(outer)], loops[1 + len(outer) :][: len(sizes)]
    channel, *taps = loops[-1 - len(sizes) :]
    if is_grouped:
        source = f"{made[0]} * {channels} + {channel}"
    else:
        source = channel if groups is ONE else f"{made[0]} floordiv {features}"
    reads = [f"{p} * {s} + {t} * {d}" for p, s, t, d in zip(places, strides, taps, dilations, strict=True)]
    factors = [(x, [image, source, *reads]), (reshape(weights, [*outer, *weights.shape[2:]]), [*made, channel, *taps])]
    return reshape(contract(factors, [x.shape[0], *outer, *sizes], len(loops)), [x.shape[0], groups * features, *sizes])


@converts("Convolution", types=FLOAT)
@converts("GroupConvolution", types=FLOAT, limits=_STATIC_GROUPS)
def convolution(node: Node, x: Value, weights: Value) -> Value:
    weights, strides, dilations = _in_groups(node, weights), attribute(node, "strides"), attribute(node, "dilations")
    return _convolved(
        x, weights, padding_of(node, x.shape[2:], _spans(weights, dilations), strides), strides, dilations
    )


def _kept_part(node: Node, whole: Sequence[Expr], wanted: Value | None) -> list[tuple[Expr, Expr]]:
    """Along each axis, where a transposed convolution's result starts in the `whole` one, and its size."""
    mode, extra = mode_of(node, "auto_pad"), attribute(node, "output_padding") or [0] * len(whole)
    grown = [extent + more for extent, more in zip(whole, extra, strict=True)]
    padding = given_padding(node, len(whole)) if mode in ("explicit", "notset") else [NONE] * len(whole)
    if wanted is None:
        return [(low, extent - low - high) for extent, (low, high) in zip(grown, padding, strict=True)]
    sizes = wanted.sizes("output shape")
    if not mode.startswith("same"):
        return [(low, size) for size, (low, _) in zip(sizes, padding, strict=True)]
    totals = [maximum(extent - size, 0) for extent, size in zip(grown, sizes, strict=True)]
    return [(t - t // 2 if mode == "same_upper" else t // 2, size) for t, size in zip(totals, sizes, strict=True)]


def _weights_of_phases(weights: Value, strides: Sequence[int], dilations: Sequence[int], taps: Sequence[Expr]) -> Value:
    """[groups, channels, features, window…] become [groups, phases × features, channels, taps…], mirrored."""
    (groups, channels, features, *window), count = weights.shape, len(strides)
    shape = [groups, *(ONE * stride for stride in strides), features, channels, *taps]

    def element(at: Indices) -> Number:
        (group, *phases), (feature, channel, *steps) = at[: 1 + count], at[1 + count :]
        spread = [p + (n - 1 - t) * s for p, n, t, s in zip(phases, taps, steps, strides, strict=True)]
        parts = list(zip(spread, dilations, window, strict=True))
        exists = product(equal(index % dilation, 0) * less(index // dilation, size) for index, dilation, size in parts)
        value = weights.at(group, channel, feature, *(index // dilation for index, dilation, _ in parts))
        return value.where(Number.truth(weights.writer, exists), 0)

    phased = generate([weights], shape, weights.element, element)
    return reshape(phased, [groups, product(shape[1 : 2 + count]), channels, *taps])


@converts("ConvolutionBackpropData", types=FLOAT, limits=f"The output shape {FROM_SHAPES}")
@converts("GroupConvolutionBackpropData", types=FLOAT, limits=f"{_STATIC_GROUPS} The output shape {FROM_SHAPES}")
def transposed_convolution(node: Node, x: Value, weights: Value, wanted: Value | None = None) -> Value:
    """The pixels with one remainder by the stride, a phase, are an ordinary convolution with a part of the weights.

    One convolution computes all phases as channels, which are then interleaved. No zeros are put between the inputs.
    """
    weights, strides, dilations = _in_groups(node, weights), attribute(node, "strides"), attribute(node, "dilations")
    spans, extents, count = _spans(weights, dilations), x.shape[2:], len(strides)
    kept = _kept_part(node, [(n - 1) * s + k for n, s, k in zip(extents, strides, spans, strict=True)], wanted)
    taps = [ceil_divide(span, stride) for span, stride in zip(spans, strides, strict=True)]
    ranges = [(first // s, ceil_divide(first + size, s)) for (first, size), s in zip(kept, strides, strict=True)]
    padding = [(n - 1 - first, end - extent) for n, (first, end), extent in zip(taps, ranges, extents, strict=True)]
    phases = _convolved(x, _weights_of_phases(weights, strides, dilations, taps), padding, [1] * count, [1] * count)
    (groups, _, features), batch, sizes = weights.shape[:3], x.shape[0], phases.shape[2:]
    split = reshape(phases, [batch, groups, *(ONE * stride for stride in strides), features, *sizes])
    woven = permuted(split, [0, 1, 2 + count, *(axis for n in range(count) for axis in (3 + count + n, 2 + n))])
    whole = reshape(woven, [batch, groups * features, *(n * stride for n, stride in zip(sizes, strides, strict=True))])
    return sliced(whole, {2 + n: (first % strides[n], size, 1) for n, (first, size) in enumerate(kept)})
