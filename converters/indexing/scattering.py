"""The Scatter ops. An update whose index is out of range is dropped.

To overwrite, a scatter finds the last update for each place. The result is then a gather, which fuses with its readers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from openvino import Node

from ov_mlir_ext.converters.elements import BOOL, ELEMENTS, I32, I64
from ov_mlir_ext.converters.indexing.padding import NONE, padded
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import elementwise, filled, generate, require_shape, reshape, retyped, sliced
from ov_mlir_ext.converters.writing.lines import as_lines, from_lines, scatter, widened
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices, unflatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, expr, less, product

_DROPS = "An update whose index is out of range is dropped."
_WRONG_SHAPE = "a scatter's updates don't fit its indices and data"


def flat_target(indices: Sequence[Number], extents: Sequence[Expr], zero: Number) -> Number:
    """The row-major position, or -1 if an index is out of range. A negative one counts from the end."""
    target, is_inside = zero, zero.compare("eq", 0)
    for given, extent in zip(indices, extents, strict=True):
        size = Number.of_size(zero.writer, extent, I64)
        index = (given.to(I64) + size).where(given.to(I64).compare("lt", 0), given.to(I64))
        target, is_inside = target * size + index, is_inside & index.compare("ge", 0) & index.compare("lt", size)
    return target.where(is_inside, -1)


def _targets(indices: Value, extent: Expr) -> Value:
    return elementwise(lambda v: flat_target([v], [extent], v.to(I64).like(0)), indices, element=I64)


def _last_updates(targets: Value, length: Expr) -> Value:
    """For each of `length` places in a line, the number of the last update that goes there, or -1."""
    writer = targets.writer
    numbers = generate([targets], targets.shape, I32, lambda at: Number.of_size(writer, at[1], I32))
    return scatter(targets, numbers, filled([targets.shape[0], length], Number.constant(writer, -1, I32)), "maxsi")


def _overwritten(x: Value, targets: Value, updates: Value) -> Value:
    """`x`, with each update written to its target.

    `x` and `updates` are [before, places, after], and `targets` has one line.
    """
    last = _last_updates(targets, x.shape[1])
    updates = padded(updates, [NONE, (ZERO, 1 - less(0, updates.shape[1])), NONE])

    def element(at: Indices) -> Number:
        number = last.at(ZERO, at[1])
        return updates.at(at[0], number.maximum(0), at[2]).where(number.compare("ge", 0), x.at(*at))

    return generate([x, last, updates], x.shape, x.element, element)


def _combined(lines: Value, targets: Value, updates: Value, reduction: str, uses_data: bool = True) -> Value:
    element, writer = lines.element, lines.writer
    if element is BOOL:
        reduction = {"sum": "max", "sub": "xor", "prod": "min", "mean": "max"}.get(reduction, reduction)
    wide = ELEMENTS["u64"] if element.name == "u64" else widened(element)
    low, high = (-math.inf, math.inf) if wide.is_float else wide.limits
    kind, sign = ("f", "imumf") if wide.is_float else ("i", "ui" if wide.unsigned else "si")
    combiner, neutral = {
        "prod": (f"mul{kind}", 1),
        "min": (f"min{sign}", high),
        "max": (f"max{sign}", low),
        "xor": ("xori", 0),
    }.get(reduction, (f"add{kind}", 0))
    data, values = (
        retyped(lines, wide),
        elementwise(lambda v: -v.to(wide) if reduction == "sub" else v.to(wide), updates, element=wide),
    )
    start = data if uses_data else filled(lines.shape, Number.constant(writer, neutral, wide))
    totals = scatter(targets, values, start, combiner)
    if uses_data and reduction != "mean":
        return retyped(totals, element)
    ones, none = (filled(x.shape, Number.constant(writer, n, I32)) for x, n in ((targets, 1), (lines, 0)))

    def finished(count: Number, before: Number, total: Number) -> Number:
        if reduction == "mean":
            divisor = (count + uses_data).maximum(1).to(wide)
            total = total / divisor if wide.is_float else total // divisor
        return total.where(count.compare("gt", 0), before)

    return retyped(elementwise(finished, scatter(targets, ones, none, "addi"), data, totals), element)


@converts("ScatterUpdate", limits=f"The axis is constant. {_DROPS}")
def scatter_update(node: Node, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
    (along,), count = axis.axes(x.rank), product(indices.shape)
    before, extent, after = x.shape[:along], x.shape[along], x.shape[along + 1 :]
    updates = require_shape(updates, [*before, *indices.shape, *after], _WRONG_SHAPE)
    whole, parts = (reshape(t, [product(before), n, product(after)]) for t, n in ((x, extent), (updates, count)))
    return reshape(_overwritten(whole, reshape(_targets(indices, extent), [ONE, count]), parts), x.shape)


@converts("ScatterNDUpdate", limits=f"The length of an index is static. {_DROPS}")
def scatter_nd_update(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    *listed, length = indices.shape
    if length.constant is None:
        raise Refusal("the length of its indices is dynamic")
    indexed, count, width = x.shape[: length.constant], product(listed), product(x.shape[length.constant :])
    if shape := [*listed, *x.shape[length.constant :]]:
        updates = require_shape(updates, shape, _WRONG_SHAPE)

    def target(at: Indices) -> Number:
        parts = [indices.at(*unflatten(at[1], listed), expr(n)) for n in range(len(indexed))]
        return flat_target(parts, indexed, Number.constant(x.writer, 0, I64))

    whole, parts = reshape(x, [ONE, product(indexed), width]), reshape(updates, [ONE, count, width])
    if (reduction := mode_of(node, "reduction")) in ("", "none", "copy"):
        return reshape(_overwritten(whole, generate([indices], [ONE, count], I64, target), parts), x.shape)
    lines = _combined(
        as_lines(whole, 1), generate([indices], [width, count], I64, target), as_lines(parts, 1), reduction
    )
    return reshape(from_lines(lines, whole.shape, 1), x.shape)


@converts("ScatterElementsUpdate", limits=f"The axis is constant. {_DROPS}")
def scatter_elements_update(node: Node, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
    (along,) = axis.axes(x.rank)
    updates = sliced(updates, {n: (ZERO, extent, 1) for n, extent in enumerate(indices.shape)})
    spare = [(ZERO, ZERO if n == along else x.shape[n] - extent) for n, extent in enumerate(indices.shape)]
    for _, amount in spare:
        x.writer.require(less(-1, amount), "a ScatterElementsUpdate has more indices than data")
    targets, values = (
        as_lines(t, along) for t in (padded(_targets(indices, x.shape[along]), spare, -1), padded(updates, spare))
    )
    lines, reduction = as_lines(x, along), mode_of(node, "reduction")
    if reduction not in ("", "none"):
        return from_lines(_combined(lines, targets, values, reduction, attribute(node, "use_init_val")), x.shape, along)
    last, values = (
        _last_updates(targets, lines.shape[1]),
        padded(values, [NONE, (ZERO, 1 - less(0, values.shape[1]))]),
    )

    def element(at: Indices) -> Number:
        return values.at(at[0], last.at(*at).maximum(0)).where(last.at(*at).compare("ge", 0), lines.at(*at))

    return from_lines(generate([lines, last, values], lines.shape, x.element, element), x.shape, along)
