"""Max and average pooling, with fixed and with adaptive windows."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from openvino import Node

from ov_mlir_ext.converters.elements import F32, I64, Element, element_of
from ov_mlir_ext.converters.indexing.padding import NONE, Padding, padded, padding_of
from ov_mlir_ext.converters.registry import FLOAT, FROM_SHAPES, NUMERIC, attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import (
    Body,
    elementwise,
    empty,
    filled,
    generate,
    generic,
    loop_names,
    reduce_generated,
    summed_as,
)
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices, flatten
from ov_mlir_ext.program.symbolic import LARGEST_SIZE, ZERO, Expr, ceil_divide, expr, less, maximum, minimum, product

# For a result's indices and a tap: the input's indices, and whether the window has an element there.
Locate = Callable[[Indices, Indices], tuple[list[Expr], Expr]]


def _least(element: Element) -> float:
    return -math.inf if element.is_float else element.limits[0]


@dataclass(frozen=True)
class _Windows:
    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    padding: Padding
    counts: Sequence[Expr]

    @staticmethod
    def of(node: Node, x: Value) -> _Windows:
        sizes, strides, rounding = attribute(node, "kernel"), attribute(node, "strides"), mode_of(node, "rounding_type")
        dilations = attribute(node, "dilations") or [1] * len(sizes)
        spans = [expr((size - 1) * dilation + 1) for size, dilation in zip(sizes, dilations, strict=True)]
        padding, counts = padding_of(node, x.shape[2:], spans, strides), []
        is_floor = rounding == "floor" or mode_of(node, "auto_pad").startswith("same")
        for extent, (low, high), span, stride in zip(x.shape[2:], padding, spans, strides, strict=True):
            room = low + extent + high - span
            x.writer.require(less(-1, room), "a pooling's input is smaller than its window")
            steps = room // stride if is_floor else ceil_divide(room, stride)
            counts.append(steps + (less(steps * stride, low + extent) if rounding == "ceil_torch" else 1))
        return _Windows(sizes, strides, dilations, padding, counts)

    def reduced(self, x: Value, combine: Body, start: float, element: Element) -> Value:
        """Combines the elements of each window.

        The padding is `start`. Where the size was rounded up, the last window sticks out of it.
        """
        ends = zip(self.counts, self.strides, self.sizes, self.dilations, strict=True)
        reached = [(count - 1) * stride + (size - 1) * dilation + 1 for count, stride, size, dilation in ends]
        padding = [
            (low, high if less(low + extent + high, end) is ZERO else high + stride - 1)
            for (low, high), extent, end, stride in zip(self.padding, x.shape[2:], reached, self.strides, strict=True)
        ]
        loops = loop_names(x.rank + len(self.sizes))
        (image, channel, *places), taps = loops[: x.rank], loops[x.rank :]
        reads = [
            f"{p} * {s} + {t} * {d}" for p, s, t, d in zip(places, self.strides, taps, self.dilations, strict=True)
        ]
        # As in linalg's pooling ops, an operand that isn't read gives the window's size.
        operands = [
            (padded(x, [NONE, NONE, *padding], start), [image, channel, *reads]),
            (empty(x.writer, [*map(expr, self.sizes)], x.element), taps),
        ]
        init = filled([*x.shape[:2], *self.counts], Number.constant(x.writer, start, element)), loops[: x.rank]
        return generic(operands, init, len(loops), lambda value, _, so_far: combine(so_far, value.to(element)))

    def locate(self, x: Value, at: Indices, taps: Indices) -> tuple[list[Expr], Expr]:
        steps = zip(at[2:], self.strides, taps, self.dilations, self.padding, strict=True)
        place = [index * stride + tap * dilation - low for index, stride, tap, dilation, (low, _) in steps]
        return [*at[:2], *place], product(less(-1, i) * less(i, n) for i, n in zip(place, x.shape[2:], strict=True))

    def elements(self, x: Value, at: Indices, counts_padding: bool) -> Expr:
        """How many elements a window averages."""
        counts = []
        for n, (index, (low, high)) in enumerate(zip(at[2:], self.padding, strict=True)):
            first, end = (ZERO, low + x.shape[2 + n] + high) if counts_padding else (low, low + x.shape[2 + n])
            taps = (ceil_divide(limit - index * self.strides[n], self.dilations[n]) for limit in (first, end))
            before, reached = (minimum(maximum(tap, 0), self.sizes[n]) for tap in taps)
            counts.append(reached - before)
        return product(counts)


def _positions(node: Node, x: Value, largest: Value, taps: Sequence[Expr], locate: Locate, axis: int) -> Value:
    """Where each window first has its largest element, counted along the axes from `axis` on."""
    element = element_of(node.get_output_element_type(1))
    if not node.output(1).get_target_inputs():
        return empty(x.writer, largest.shape, element)

    def position(at: Indices, tap: Indices) -> Number:
        place, is_inside = locate(at, tap)
        value = x.at(*place)
        is_largest = value.compare("eq", largest.at(*at)) | value.compare("ne", value)
        found = Number.of_size(x.writer, flatten(place[axis:], x.shape[axis:]), I64)
        return found.where(is_largest & Number.truth(x.writer, is_inside), LARGEST_SIZE)

    first = reduce_generated([x, largest], largest.shape, taps, I64, position, Number.minimum, LARGEST_SIZE)
    return elementwise(lambda v: v.where(v.compare("lt", LARGEST_SIZE), 0).to(element), first, element=element)


@converts("MaxPool", types=NUMERIC)
def max_pool(node: Node, x: Value) -> list[Value]:
    windows = _Windows.of(node, x)
    largest = windows.reduced(x, Number.maximum, _least(x.element), x.element)
    if node.get_output_size() == 1:
        return [largest]
    taps, axis = [*map(expr, windows.sizes)], attribute(node, "axis") % x.rank
    return [largest, _positions(node, x, largest, taps, lambda at, tap: windows.locate(x, at, tap), axis)]


def _averages(x: Value, sums: Value, count: Callable[[Indices], Expr]) -> Value:
    def average(at: Indices) -> Number:
        return (sums.at(*at) / Number.of_size(x.writer, maximum(count(at), 1), F32)).to(x.element, rounds=False)

    return generate([sums], sums.shape, x.element, average)


@converts("AvgPool", types=FLOAT, limits="What sticks out of the padding isn't counted, as in the GPU plugin.")
def average_pool(node: Node, x: Value) -> Value:
    windows, counts_padding = _Windows.of(node, x), not attribute(node, "exclude-pad")
    sums = windows.reduced(x, operator.add, 0, summed_as(x.element))
    return _averages(x, sums, lambda at: windows.elements(x, at, counts_padding))


@dataclass(frozen=True)
class _AdaptiveWindows:
    x: Value
    counts: Sequence[Expr]

    @staticmethod
    def of(x: Value, wanted: Value) -> _AdaptiveWindows:
        x.writer.require(less(0, product(x.shape[2:])), "an adaptive pooling's image is empty")
        return _AdaptiveWindows(x, wanted.sizes("output shape"))

    @property
    def taps(self) -> list[Expr]:
        """The most elements that a window has along each axis."""
        pairs = zip(self.x.shape[2:], self.counts, strict=True)
        return [n // count if n % count is ZERO else ceil_divide(n, count) + 1 for n, count in pairs]

    def limits(self, at: Indices) -> list[tuple[Expr, Expr]]:
        axes = zip(at[2:], self.x.shape[2:], self.counts, strict=True)
        return [(index * n // count, ceil_divide((index + 1) * n, count)) for index, n, count in axes]

    def locate(self, at: Indices, taps: Indices) -> tuple[list[Expr], Expr]:
        pairs = list(zip(self.limits(at), taps, strict=True))
        place = [first + tap for (first, _), tap in pairs]
        return [*at[:2], *place], product(less(first + tap, end) for (first, end), tap in pairs)

    def reduced(self, combine: Body, start: float, element: Element) -> Value:
        def term(at: Indices, taps: Indices) -> Number:
            place, is_inside = self.locate(at, taps)
            return self.x.at(*place).to(element).where(Number.truth(self.x.writer, is_inside), start)

        return reduce_generated([self.x], [*self.x.shape[:2], *self.counts], self.taps, element, term, combine, start)


@converts("AdaptiveAvgPool", types=FLOAT, limits=f"The output shape {FROM_SHAPES}")
def adaptive_average_pool(node: Node, x: Value, wanted: Value) -> Value:
    windows = _AdaptiveWindows.of(x, wanted)
    sums = windows.reduced(operator.add, 0, F32)
    return _averages(x, sums, lambda at: product(end - first for first, end in windows.limits(at)))


@converts("AdaptiveMaxPool", types=NUMERIC, limits=f"The output shape {FROM_SHAPES}")
def adaptive_max_pool(node: Node, x: Value, wanted: Value) -> list[Value]:
    windows = _AdaptiveWindows.of(x, wanted)
    largest = windows.reduced(Number.maximum, _least(x.element), x.element)
    return [largest, _positions(node, x, largest, windows.taps, windows.locate, axis=2)]
