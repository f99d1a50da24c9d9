"""Ops that only move data. The compiler turns these into index arithmetic in the kernels that read them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from openvino import Node

from ov_mlir_ext.converters.elements import F32, I64, element_of
from ov_mlir_ext.converters.linalg import (
    broadcast_shape,
    elementwise,
    empty,
    filled,
    generate,
    generic,
    loop_names,
    mixed,
    require_shape,
    reshape,
)
from ov_mlir_ext.converters.numbers import Number
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import ANY, NUMERIC, attribute, converts
from ov_mlir_ext.converters.values import Value, known_value
from ov_mlir_ext.converters.writer import tensor_type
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

_FROM_SHAPES = "follows from constants and tensor shapes, not from data."
Window = tuple[Expr, Expr, int]  # start, count, step


def _copied_if_zero(size: Expr, old: Expr, x: Value) -> Expr:
    """Reshape's special zero, also for a size that is 0 only at run time.

    A choice would keep index arithmetic from cancelling. So there is none for a size that is 0 only when `x` is empty.
    """
    if size.constant is None:
        needs_a_zero = size.substitute({symbol: from_atom(symbol) + 1 for symbol in size.symbols}).bounds[0] > 0
        empties_x = all(product(x.shape).substitute({symbol: ZERO}) is ZERO for symbol in size.symbols)
        if size in x.shape or (needs_a_zero and empties_x):
            return size
    return select(equal(size, 0), old, size)


def _inferred_if_minus_one(size: Expr, inferred: Expr, x: Value) -> Expr:
    """For a size that may be -1 at run time."""
    return size if size in x.shape else select(equal(size, -1), inferred, size)


@converts("Reshape", limits=f"The target shape {_FROM_SHAPES}")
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
    axes, loops = order.axes(x.rank) or list(reversed(range(x.rank))), loop_names(x.rank)
    result = empty(x.writer, [x.shape[axis] for axis in axes], x.element)
    return generic([(x, [loops[axes.index(n)] for n in range(x.rank)])], (result, loops), x.rank, lambda v, _: v)


@converts("Concat")
def concat(node: Node, *parts: Value) -> Value:
    writer, axis = parts[0].writer, attribute(node, "axis") % parts[0].rank
    shape = [min(extents, key=lambda e: e.constant is None) for extents in zip(*(p.shape for p in parts), strict=True)]
    message = "the inputs of a Concat differ in another dimension than its axis"
    parts = tuple(require_shape(p, [*shape[:axis], p.shape[axis], *shape[axis + 1 :]], message) for p in parts)
    shape[axis] = total(part.shape[axis] for part in parts)
    names, types = ", ".join(part.name for part in parts), ", ".join(part.type for part in parts)
    text = f"tensor.concat dim({axis}) {names} : ({types}) -> {tensor_type(shape, parts[0].element)}"
    return Value.named(writer, writer.op(text), parts[0].element, shape)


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


def _sliced(x: Value, windows: dict[int, Window]) -> Value:
    every = [windows.get(n, (ZERO, extent, 1)) for n, extent in enumerate(x.shape)]
    starts, shape, steps = zip(*every, strict=True)
    if ZERO in shape:
        return empty(x.writer, shape, x.element)
    if any(step < 0 for _, _, step in every):
        return generate(
            [x], shape, x.element, lambda at: x.at(*(s + i * k for (s, _, k), i in zip(every, at, strict=True)))
        )
    lists = " ".join(mixed(x.writer, [expr(item) for item in items]) for items in (starts, shape, steps))
    text = f"tensor.extract_slice {x.name}{lists} : {x.type} to {tensor_type(shape, x.element)}"
    return Value.named(x.writer, x.writer.op(text), x.element, shape)


@converts("Slice", limits=f"Axes and steps are constant. Each start and stop {_FROM_SHAPES}")
def slice_op(node: Node, x: Value, start: Value, stop: Value, step: Value, axes: Value | None = None) -> Value:
    limits = list(zip(start.sizes("start"), stop.sizes("stop"), step.integers("step"), strict=True))
    sliced = axes.axes(x.rank) if axes is not None else range(len(limits))
    return _sliced(x, {axis: _window(x.shape[axis], *limit) for axis, limit in zip(sliced, limits, strict=True)})


@converts("StridedSlice", limits=f"Strides are constant. Each begin and end {_FROM_SHAPES}")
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
    return reshape(_sliced(x, windows), [*shape, *x.shape[axis:]])


def _pieces(x: Value, axis: int, lengths: Sequence[Expr]) -> list[Value]:
    x.writer.require(equal(total(lengths), x.shape[axis]), "the parts of a split don't add up to its input")
    return [_sliced(x, {axis: (total(lengths[:n]), length, 1)}) for n, length in enumerate(lengths)]


@converts("Split", limits="The axis is constant.")
def split(node: Node, x: Value, axis: Value) -> list[Value]:
    (along,), count = axis.axes(x.rank), node.get_output_size()
    return _pieces(x, along, [x.shape[along] // count] * count)


@converts("VariadicSplit", limits=f"The axis is constant. Each length {_FROM_SHAPES}")
def variadic_split(node: Node, x: Value, axis: Value, lengths: Value) -> list[Value]:
    (along,), sizes = axis.axes(x.rank), lengths.sizes("list of lengths")
    rest = x.shape[along] - total(sizes) - 1
    if expr(-1) in sizes or total(sizes) is x.shape[along]:
        return _pieces(x, along, [rest if size.constant == -1 else size for size in sizes])
    return _pieces(x, along, [_inferred_if_minus_one(size, rest, x) for size in sizes])


@converts("Broadcast", limits=f"The target shape {_FROM_SHAPES}")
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


@converts("Tile", limits=f"Each number of repeats {_FROM_SHAPES}")
def tile(node: Node, x: Value, repeats: Value) -> Value:
    counts = [maximum(count, 0) for count in repeats.sizes("number of repeats")]
    rank = max(x.rank, len(counts))
    pairs = list(zip([ONE] * (rank - len(counts)) + counts, (ONE,) * (rank - x.rank) + x.shape, strict=True))
    spread = reshape(x, [size for _, extent in pairs for size in (ONE, extent)])
    repeated = elementwise(lambda v: v, spread, shape=[size for pair in pairs for size in pair])
    return reshape(repeated, [count * extent for count, extent in pairs])


def _pick(x: Value, before: Indices, index: Number, after: Indices) -> Number:
    """A negative index counts from the end, and one out of range gives 0."""
    index, length = index.to(I64), Number.of_size(x.writer, x.shape[len(before)], I64)
    index = (index + length).where(index.compare("lt", 0), index)
    return x.at(*before, index, *after).where(index.compare("ge", 0) & index.compare("lt", length), 0)


@converts("Gather", limits="The axis is constant. An index out of range gives 0.")
def gather(node: Node, x: Value, indices: Value, axis: Value) -> Value:
    (along,), batch = axis.axes(x.rank), attribute(node, "batch_dims", 0)
    batch += indices.rank if batch < 0 else 0
    extent, picked = x.shape[along], indices.shape[batch:]
    shape = [*x.shape[:along], *picked, *x.shape[along + 1 :]]
    if extent is ZERO:
        return filled(shape, Number.constant(x.writer, 0, x.element))
    if indices.known is not None and indices.known.size == 1 and not batch:
        (position,) = indices.sizes("index")
        first = select(less(position, 0), position + extent, position)
        if less(-1, first) * less(first, extent) is ONE:
            return reshape(_sliced(x, {along: (first, ONE, 1)}), shape)
    indices = require_shape(indices, [*x.shape[:batch], *picked], "a Gather's inputs differ in a batch dimension")

    def element(at: Indices) -> Number:
        index = indices.at(*at[:batch], *at[along : along + len(picked)])
        return _pick(x, at[:along], index, at[along + len(picked) :])

    return generate([x, indices], shape, x.element, element)


@converts("GatherElements", limits="An index out of range gives 0.")
def gather_elements(node: Node, x: Value, indices: Value) -> Value:
    along = attribute(node, "axis") % x.rank
    for axis in set(range(x.rank)) - {along}:
        x.writer.require(less(indices.shape[axis], x.shape[axis] + 1), "a GatherElements has more indices than data")
    return generate(
        [x, indices], indices.shape, x.element, lambda at: _pick(x, at[:along], indices.at(*at), at[along + 1 :])
    )


@converts("Range", types=NUMERIC, limits=f"The step is constant. Each of start and stop {_FROM_SHAPES}")
def range_op(node: Node, start: Value, stop: Value, step: Value) -> Value:
    element, known = element_of(node.get_output_element_type(0)), [v.known for v in (start, stop, step)]
    if any(array is None for array in known):
        raise Refusal("its length depends on the data in a tensor")
    first, last, stride = (np.asarray(array).item() for array in known)
    if isinstance(stride, Expr) or not stride or not (element.is_float or int(stride)):
        raise Refusal("its step is 0 or isn't constant")
    if element.is_float and not any(isinstance(v, Expr) for v in (first, last)):
        length = node.get_output_partial_shape(0)[0]
        count = expr(length.get_length() if length.is_static else max(math.ceil((last - first) / stride), 0))
        return generate(
            [start],
            [count],
            element,
            lambda at: (Number.of_size(start.writer, at[0], F32) * stride + first).to(element),
        )
    if element.is_float and any(not isinstance(v, Expr) and v != int(v) for v in (first, last, stride)):
        raise Refusal("it has a dynamic length and fractional values")
    first, last, stride = expr(first), expr(last), int(stride)
    count = ceil_divide(maximum(last - first if stride > 0 else first - last, 0), abs(stride))

    def value(at: Indices) -> Number:
        return (Number.of_size(start.writer, at[0], I64) * stride + Number.of_size(start.writer, first, I64)).to(
            element
        )

    return generate([step], [count], element, value)


@converts(
    "ShapeOf", types=(*ANY, "u4", "i4"), limits="Resolved on the host, like the integer arithmetic that follows it."
)
def shape_of(node: Node, x: Value) -> Value:
    return known_value(x.writer, np.array(x.shape, dtype=object), element_of(node.get_output_element_type(0)))
