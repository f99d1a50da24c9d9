"""Ops that only move data. The compiler turns these into index arithmetic in the kernels that read them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from openvino import Node

from ov_mlir_ext.converters.elements import F32, I64, element_of
from ov_mlir_ext.converters.indexing.rearranging import flipped
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import ANY, FROM_SHAPES, NUMERIC, attribute, converts
from ov_mlir_ext.converters.writing.linalg import (
    Window,
    broadcast_shape,
    elementwise,
    generate,
    joined,
    mixed,
    permuted,
    require_shape,
    reshape,
    sliced,
)
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value, known_value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import (
    LARGEST_SIZE,
    ONE,
    ZERO,
    Expr,
    ceil_divide,
    equal,
    expr,
    from_atom,
    less,
    maximum,
    minimum,
    product,
    select,
    total,
)

_FINEST_STEP = 64


def _copied_if_zero(size: Expr, old: Expr, x: Value) -> Expr:
    """The old size where `size` is 0, as Reshape's special zero asks, also if it is 0 only at run time.

    A choice would keep index arithmetic from cancelling. So there is none for a size that is 0 only when `x` is empty.
    """
    if size.constant is None:
        needs_a_zero = size.substitute({symbol: from_atom(symbol) + 1 for symbol in size.symbols}).bounds[0] > 0
        empties_x = all(product(x.shape).substitute({symbol: ZERO}) is ZERO for symbol in size.symbols)
        if size in x.shape or (needs_a_zero and empties_x):
            return size
    return select(equal(size, 0), old, size)


def _inferred_if_minus_one(size: Expr, inferred: Expr, x: Value) -> Expr:
    """The inferred size where `size` is -1, also if that is so only at run time."""
    return size if size in x.shape else select(equal(size, -1), inferred, size)


@converts("Reshape", limits=f"The target shape {FROM_SHAPES}")
def reshape_op(node: Node, x: Value, target: Value) -> Value:
    shape = target.sizes("target shape") if node.get_output_partial_shape(0).rank.get_length() else []
    if attribute(node, "special_zero"):
        shape[: x.rank] = [_copied_if_zero(size, old, x) for size, old in zip(shape, x.shape, strict=False)]
    if expr(-1) in shape:
        free = shape.index(expr(-1))
        inferred = node.get_output_partial_shape(0)[free]
        # Sizes that both shapes share cancel first, so that an empty batch still tells the others.
        remaining, others = list(x.shape), [extent for n, extent in enumerate(shape) if n != free]
        for extent in [extent for extent in others if extent.constant in (None, 0)]:
            if extent in remaining:
                remaining.remove(extent)
                others.remove(extent)
        shape[free] = expr(inferred.get_length()) if inferred.is_static else product(remaining) // product(others)
    elif product(shape) is not product(x.shape):
        quotients = (product(x.shape) // maximum(product(shape[:n] + shape[n + 1 :]), 1) for n in range(len(shape)))
        shape = [_inferred_if_minus_one(size, rest, x) for size, rest in zip(shape, quotients, strict=True)]
    x.writer.require(equal(product(shape), product(x.shape)), "a Reshape changes the number of elements")
    return reshape(x, shape)


@converts("Squeeze", limits="The axes are constant. Without axes, the shape is static.")
def squeeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    dropped = axes.axes(x.rank) if axes is not None else []
    if not dropped and any(extent.constant is None for extent in x.shape):
        raise Refusal("the rank of its result depends on a dynamic dimension")
    dropped = [n for n in dropped or range(x.rank) if n < x.rank and x.shape[n].constant in (None, 1)]
    for n in dropped:
        x.writer.require(equal(x.shape[n], 1), "a Squeeze removes a dimension that isn't 1")
    return reshape(x, [extent for n, extent in enumerate(x.shape) if n not in dropped])


@converts("Unsqueeze", limits="The axes are constant.")
def unsqueeze(node: Node, x: Value, axes: Value) -> Value:
    rank, extents = node.get_output_partial_shape(0).rank.get_length(), iter(x.shape)
    return reshape(x, [ONE if n in axes.axes(rank) else next(extents) for n in range(rank)])


@converts("Transpose", limits="The order is constant.")
def transpose(node: Node, x: Value, order: Value) -> Value:
    return permuted(x, order.axes(x.rank) or list(reversed(range(x.rank))))


@converts("Concat")
def concat(node: Node, *parts: Value) -> Value:
    return joined(parts, attribute(node, "axis") % parts[0].rank)


def _bound(position: Expr, extent: Expr, low: int, high: Expr) -> Expr:
    """A slice's start or stop by Python's rules. Exporters write "no limit" as a huge number."""
    if position.constant is not None and abs(position.constant) >= LARGEST_SIZE:
        return high if position.constant > 0 else expr(low)
    return select(less(position, 0), maximum(position + extent, low), minimum(position, high))


def _window(extent: Expr, start: Expr | None, stop: Expr | None, step: int) -> Window:
    if step == 0:
        raise Refusal("its step is 0")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)
    first = _bound(start, extent, low, high) if start else ZERO if step > 0 else high
    last = _bound(stop, extent, low, high) if stop else high if step > 0 else expr(low)
    step = max(-LARGEST_SIZE, min(step, LARGEST_SIZE))
    span = maximum(last - first if step > 0 else first - last, 0)
    return (first, minimum(span, 1), 1) if abs(step) == LARGEST_SIZE else (first, ceil_divide(span, abs(step)), step)


def _windows(x: Value, start: Value, stop: Value, step: Value, axes: Value | None) -> dict[int, Window]:
    limits = list(zip(start.sizes("start"), stop.sizes("stop"), step.integers("step"), strict=True))
    along = axes.axes(x.rank) if axes is not None else range(len(limits))
    return {axis: _window(x.shape[axis], *limit) for axis, limit in zip(along, limits, strict=True)}


@converts("Slice", limits=f"Axes and steps are constant. Each start and stop {FROM_SHAPES}")
def slice_op(node: Node, x: Value, start: Value, stop: Value, step: Value, axes: Value | None = None) -> Value:
    return sliced(x, _windows(x, start, stop, step, axes))


@converts("StridedSlice", limits=f"Strides are constant. Each begin and end {FROM_SHAPES}")
def strided_slice(node: Node, x: Value, begin: Value, end: Value, strides: Value | None = None) -> Value:
    starts, stops = begin.sizes("begin"), end.sizes("end")
    steps = strides.integers("stride") if strides is not None else [1] * len(starts)
    names = ("begin", "end", "new_axis", "shrink_axis", "ellipsis")
    open_start, open_stop, inserted, shrunk, ellipsis = (
        {n for n, bit in enumerate(attribute(node, f"{name}_mask") or []) if bit and n < len(starts)} for name in names
    )
    windows: dict[int, Window] = {}
    shape: list[Expr] = []
    axis = 0
    for n, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        if n in ellipsis:
            end_axis = x.rank - len(set(range(n + 1, len(starts))) - inserted)
            shape, axis = [*shape, *x.shape[axis:end_axis]], end_axis
        elif n in inserted:
            shape.append(ONE)
        elif n in shrunk:
            first = ZERO if n in open_start else select(less(start, 0), start + x.shape[axis], start)
            x.writer.require(less(-1, first) * less(first, x.shape[axis]), "a StridedSlice's index is out of range")
            windows[axis], axis = (first, ONE, 1), axis + 1
        else:
            windows[axis] = _window(
                x.shape[axis], None if n in open_start else start, None if n in open_stop else stop, step
            )
            shape, axis = [*shape, windows[axis][1]], axis + 1
    return reshape(sliced(x, windows), [*shape, *x.shape[axis:]])


@converts("SliceScatter", limits=f"Axes and steps are constant. Each start and stop {FROM_SHAPES}")
def slice_scatter(
    node: Node, x: Value, updates: Value, start: Value, stop: Value, step: Value, axes: Value | None = None
) -> Value:
    given = _windows(x, start, stop, step, axes)
    windows = [given.get(n, (ZERO, extent, 1)) for n, extent in enumerate(x.shape)]
    updates = require_shape(updates, [count for _, count, _ in windows], "a SliceScatter's updates don't fit its slice")
    if ZERO in updates.shape:
        return x
    updates = flipped(updates, [n for n, (_, _, stride) in enumerate(windows) if stride < 0])
    starts = [first + maximum(count - 1, 0) * min(stride, 0) for first, count, stride in windows]
    lists = " ".join(mixed(x.writer, items) for items in (starts, updates.shape, [expr(abs(k)) for _, _, k in windows]))
    text = f"tensor.insert_slice {updates.name} into {x.name}{lists} : {updates.type} into {x.type}"
    return Value.named(x.writer, x.writer.op(text), x.element, x.shape)


def _pieces(x: Value, axis: int, lengths: Sequence[Expr]) -> list[Value]:
    x.writer.require(equal(total(lengths), x.shape[axis]), "the parts of a split don't add up to its input")
    return [sliced(x, {axis: (total(lengths[:n]), length, 1)}) for n, length in enumerate(lengths)]


@converts("Split", limits="The axis is constant.")
def split(node: Node, x: Value, axis: Value) -> list[Value]:
    (along,), count = axis.axes(x.rank), node.get_output_size()
    return _pieces(x, along, [x.shape[along] // count] * count)


@converts("VariadicSplit", limits=f"The axis is constant. Each length {FROM_SHAPES}")
def variadic_split(node: Node, x: Value, axis: Value, lengths: Value) -> list[Value]:
    (along,), sizes = axis.axes(x.rank), lengths.sizes("list of lengths")
    rest = x.shape[along] - total(sizes) - 1
    if expr(-1) in sizes or total(sizes) is x.shape[along]:
        return _pieces(x, along, [rest if size.constant == -1 else size for size in sizes])
    return _pieces(x, along, [_inferred_if_minus_one(size, rest, x) for size in sizes])


@converts("Broadcast", limits=f"The target shape {FROM_SHAPES}")
def broadcast_op(node: Node, x: Value, target: Value, mapping: Value | None = None) -> Value:
    shape, mode = target.sizes("target shape"), str(attribute(node, "mode")).lower()
    if mode == "bidirectional":
        shape = list(broadcast_shape(x.shape, shape))
    elif mode in ("explicit", "none") and mapping is not None:
        mapped = dict(zip(mapping.axes(len(shape)), x.shape, strict=False))
        x = reshape(x, [mapped.get(n, ONE) for n in range(len(shape))])
    elif mode != "numpy":
        raise Refusal("it broadcasts by PaddlePaddle's rules")
    return elementwise(lambda v: v, x, shape=shape)


@converts("Tile", limits=f"Each number of repeats {FROM_SHAPES}")
def tile(node: Node, x: Value, repeats: Value) -> Value:
    counts = [maximum(count, 0) for count in repeats.sizes("number of repeats")]
    rank = max(x.rank, len(counts))
    pairs = list(zip([ONE] * (rank - len(counts)) + counts, (ONE,) * (rank - x.rank) + x.shape, strict=True))
    spread = reshape(x, [size for _, extent in pairs for size in (ONE, extent)])
    repeated = elementwise(lambda v: v, spread, shape=[size for pair in pairs for size in pair])
    return reshape(repeated, [count * extent for count, extent in pairs])


@converts("Range", types=NUMERIC, limits=f"Each of start, stop and step {FROM_SHAPES}")
def range_op(node: Node, start: Value, stop: Value, step: Value) -> Value:
    element, known = element_of(node.get_output_element_type(0)), [v.known for v in (start, stop, step)]
    if any(array is None for array in known):
        raise Refusal("its length depends on the data in a tensor")
    numbers = first, last, stride = [np.asarray(array).item() for array in known]
    if not isinstance(stride, Expr) and not (stride if element.is_float else int(stride)):
        raise Refusal("its step is 0")
    fractions = [v for v in numbers if element.is_float and not isinstance(v, Expr) and v != int(v)]
    unit = max((Fraction(v).denominator for v in fractions), default=1)  # a power of two
    if element.is_float and not any(isinstance(v, Expr) for v in numbers):
        length = node.get_output_partial_shape(0)[0]
        count = expr(length.get_length() if length.is_static else max(math.ceil((last - first) / stride), 0))
    elif unit > _FINEST_STEP:
        raise Refusal(f"it has a dynamic length, and a value that is no multiple of 1/{_FINEST_STEP}")
    else:
        begin, end, pace = (expr(v * unit) for v in numbers)
        start.writer.require(1 - equal(pace, 0), "a Range's step is 0")
        count = ceil_divide(maximum(select(less(0, pace), end - begin, begin - end), 0), maximum(pace, -pace))

    def value(at: Indices) -> Number:
        kind = F32 if fractions else I64
        index, offset, scale = (
            Number.of_size(start.writer, v, kind) if isinstance(v, Expr) else Number.constant(start.writer, v, kind)
            for v in (at[0], first, stride)
        )
        return (index * scale + offset).to(element)

    return generate([step], [count], element, value)


@converts(
    "ShapeOf", types=(*ANY, "u4", "i4"), limits="Resolved on the host, like the integer arithmetic that follows it."
)
def shape_of(node: Node, x: Value) -> Value:
    return known_value(x.writer, np.array(x.shape, dtype=object), element_of(node.get_output_element_type(0)))
