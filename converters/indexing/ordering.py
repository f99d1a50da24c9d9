"""CumSum and TopK."""

from __future__ import annotations

import math

from openvino import Node

from ov_mlir_ext.converters.elements import F32, I32, I64, element_of
from ov_mlir_ext.converters.indexing.padding import NONE, padded
from ov_mlir_ext.converters.indexing.rearranging import flipped
from ov_mlir_ext.converters.registry import FROM_SHAPES, NUMERIC, attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import elementwise, generate, reduce, reshape, retyped, sliced
from ov_mlir_ext.converters.writing.lines import as_lines, from_lines, scan, sort, widened
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import LARGEST_SIZE, ONE, ZERO, Expr, ceil_divide, less, minimum

_BLOCK = 2048  # of a long line, which is sorted by itself if few elements are wanted
_LEAST_KEY = I64.limits[0]


@converts("CumSum", types=NUMERIC, limits="The axis is constant.")
def cumulative_sum(node: Node, x: Value, axis: Value | None = None) -> Value:
    (along,), whole = [0] if axis is None else axis.axes(x.rank), reshape(x, x.shape or [ONE])
    lines, flips = retyped(as_lines(whole, along), widened(x.element)), [1] * attribute(node, "reverse")
    lines = flipped(lines, flips) if flips else lines
    sums = scan(padded(lines, [NONE, (ONE, -ONE)]) if attribute(node, "exclusive") else lines)
    return reshape(from_lines(retyped(flipped(sums, flips) if flips else sums, x.element), whole.shape, along), x.shape)


def _digit(value: Number, number: int) -> Number:
    """32 bits of a value, as a signed integer of the same order. NaN is the largest float, and the zeros are equal."""
    if value.element.is_float:
        wide = value.to(F32)
        bits = wide.like(math.nan).where(wide.compare("ne", wide), wide.where(wide.compare("ne", 0), 0)).bits(I32)
        return (bits ^ ((bits >> 31) & I32.limits[1])).to(I64)
    is_signed = not value.element.unsigned and (number == 1 or value.element.dtype.bits <= 32)
    part = ((value.to(I64) >> 32) if number else value.to(I64)).to(I32)
    return (part if is_signed else part ^ I32.limits[0]).to(I64)


def _largest(keys: Value, count: Expr) -> Value:
    """The `count` largest keys of each line, in falling order."""
    lines, length = keys.shape
    if count is ONE:
        return reshape(reduce(keys, [1], Number.maximum, _LEAST_KEY), [lines, ONE])
    most = count.bounds[1]
    if 0 < most <= _BLOCK // 4 and length.bounds[1] > 2 * _BLOCK:
        blocks, kept = ceil_divide(length, _BLOCK), ONE * int(most)
        whole = padded(keys, [NONE, (ZERO, -length % _BLOCK)], _LEAST_KEY)
        best = sliced(sort(reshape(whole, [lines * blocks, ONE * _BLOCK])), {1: (ZERO, kept, 1)})
        keys = reshape(best, [lines, blocks * kept])
    return sliced(sort(keys), {1: (ZERO, count, 1)})


def _picked(lines: Value, places: Value) -> Value:
    return generate([lines, places], places.shape, lines.element, lambda at: lines.at(at[0], places.at(*at)))


def _places(lines: Value, digit: int, count: Expr, is_falling: bool) -> Value:
    """A stable sort by one digit. Each key holds the digit, and below it the element's place."""

    def key(at: Indices) -> Number:
        high = _digit(lines.at(*at), digit)
        return (high if is_falling else ~high).apply("arith.shli", 32) | Number.of_size(
            lines.writer, LARGEST_SIZE - at[1], I64
        )

    return elementwise(lambda v: ~v & LARGEST_SIZE, _largest(generate([lines], lines.shape, I64, key), count))


@converts("TopK", types=NUMERIC, limits=f"k {FROM_SHAPES} Of equal elements, the first comes first.")
def top_k(node: Node, x: Value, k: Value) -> list[Value]:
    axis, is_falling, (wanted,) = attribute(node, "axis") % x.rank, mode_of(node, "mode") == "max", k.sizes("k")
    x.writer.require(less(-1, wanted), "a TopK's k is negative")
    lines = as_lines(x, axis)
    length, count = lines.shape[1], minimum(wanted, lines.shape[1])
    if wanted is ONE and node.get_output_partial_shape(0)[axis].get_min_length() <= 1 and length is not ZERO:
        x.writer.require(less(0, length), "a TopK looks for the largest of no elements")
        count = ONE
    if x.element.dtype.bits == 64:
        by_low_digit = _places(lines, 0, length, is_falling)
        places = _picked(by_low_digit, _places(_picked(lines, by_low_digit), 1, count, is_falling))
    else:
        places = _places(lines, 0, count, is_falling)
    if mode_of(node, "sort") == "index" and count is not ONE:
        places = elementwise(lambda v: -v, sort(elementwise(lambda v: -v, places)))
    indices = retyped(places, element_of(node.get_output_element_type(1)))
    return [from_lines(result, x.shape, axis) for result in (_picked(lines, places), indices)]
