"""Convolution and its transpose, plain and in groups."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from openvino import Node

from ov_mlir_ext.converters.indexing.padding import NONE, Padding, given_padding, padded, padding_of
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import FLOAT, FROM_SHAPES, attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import (
    contract,
    filled,
    generate,
    joined,
    loop_names,
    permuted,
    require_shape,
    reshape,
    sliced,
)
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ONE, Expr, ceil_divide, less, maximum, product

_STATIC_GROUPS = "Each group's number of channels is static."


def _in_groups(node: Node, weights: Value) -> Value:
    return weights if node.get_type_name().startswith("Group") else reshape(weights, [ONE, *weights.shape])


def _spans(weights: Value, dilations: Sequence[int]) -> list[Expr]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(weights.shape[3:], dilations, strict=True)]


def _convolved(x: Value, weights: Value, padding: Padding, strides: Sequence[int], dilations: Sequence[int]) -> Value:
    """A grouped convolution. `weights` are [groups, features, channels, taps…]."""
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


class _Phases(NamedTuple):
    """Neighbouring phases of a transposed convolution along one axis, whose element q is a sum over the inputs q -
    `lags`.
    """

    first: int
    size: int
    lags: tuple[int, ...]

    @property
    def step(self) -> int:
        return self.lags[1] - self.lags[0] if len(self.lags) > 1 else 1


def _phases_of(window: Expr, stride: int, dilation: int) -> list[_Phases]:
    if window.constant is None:
        raise Refusal("the size of its kernel is dynamic")
    reaches = range(0, window.constant * dilation, dilation)

    def lags(phase: int) -> tuple[int, ...]:
        return tuple(reach // stride for reach in reaches if reach % stride == phase)

    runs = [(own, list(run)) for own, run in itertools.groupby(range(stride), lags)]
    return [_Phases(run[0], len(run), own) for own, run in runs]


def _convolved_in_phases(
    x: Value,
    weights: Value,
    chosen: Sequence[_Phases],
    ranges: Sequence[tuple[Expr, Expr]],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Value:
    """The chosen phases, as [batch, groups, phases…, features, places…].

    `weights` are [groups, channels, features, window…].
    """
    (groups, channels, features, *_), count = weights.shape, len(chosen)
    outer = [groups, *(ONE * axis.size for axis in chosen), features]
    shape = [x.shape[0], *outer, *(end - first for first, end in ranges)]
    if not all(axis.lags for axis in chosen):
        return filled(shape, Number.constant(x.writer, 0, x.element))

    def mirrored(at: Indices) -> Number:
        (group, *phases), (feature, channel, *steps) = at[: 1 + count], at[1 + count :]
        parts = zip(chosen, phases, steps, strides, dilations, strict=True)
        taps = ((axis.first + p + (axis.lags[-1] - n * axis.step) * s) // d for axis, p, n, s, d in parts)
        return weights.at(group, channel, feature, *taps)

    taps = [ONE * len(axis.lags) for axis in chosen]
    filters = generate([weights], [*outer, channels, *taps], weights.element, mirrored)
    filters = reshape(filters, [groups, product(outer[1:]), channels, *taps])
    spans = zip(chosen, ranges, x.shape[2:], strict=True)
    padding = [(axis.lags[-1] - first, end - axis.lags[0] - extent) for axis, (first, end), extent in spans]
    return reshape(_convolved(x, filters, padding, [1] * count, [axis.step for axis in chosen]), shape)


_STATIC_KERNEL = f"The kernel's size is static. The output shape {FROM_SHAPES}"


@converts("ConvolutionBackpropData", types=FLOAT, limits=_STATIC_KERNEL)
@converts("GroupConvolutionBackpropData", types=FLOAT, limits=f"{_STATIC_GROUPS} {_STATIC_KERNEL}")
def transposed_convolution(node: Node, x: Value, weights: Value, wanted: Value | None = None) -> Value:
    """A transposed convolution that multiplies no zeros.

    The pixels with one remainder by the stride, a phase, are an ordinary convolution with a part of the weights.

    Phases that read the same inputs are channels of one convolution, and all are then interleaved. No input is
    multiplied by a tap that doesn't exist, which would spread a NaN too far.
    """
    weights, strides, dilations = _in_groups(node, weights), attribute(node, "strides"), attribute(node, "dilations")
    spans, extents, count = _spans(weights, dilations), x.shape[2:], len(strides)
    kept = _kept_part(node, [(n - 1) * s + k for n, s, k in zip(extents, strides, spans, strict=True)], wanted)
    ranges = [(first // s, ceil_divide(first + size, s)) for (first, size), s in zip(kept, strides, strict=True)]
    phases = [*map(_phases_of, weights.shape[3:], strides, dilations)]

    def with_phases(*chosen: _Phases) -> Value:
        if len(chosen) == count:
            return _convolved_in_phases(x, weights, chosen, ranges, strides, dilations)
        parts = [with_phases(*chosen, run) for run in phases[len(chosen)]]
        return joined(parts, 2 + len(chosen)) if len(parts) > 1 else parts[0]

    split = with_phases()
    woven = permuted(split, [0, 1, 2 + count, *(axis for n in range(count) for axis in (3 + count + n, 2 + n))])
    sizes = (n * stride for n, stride in zip(split.shape[-count:], strides, strict=True))
    whole = reshape(woven, [x.shape[0], weights.shape[0] * weights.shape[2], *sizes])
    return sliced(whole, {2 + n: (first % strides[n], size, 1) for n, (first, size) in enumerate(kept)})
