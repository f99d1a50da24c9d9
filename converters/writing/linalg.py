"""The few tensor ops that all converters are written with."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from ov_mlir_ext.converters.elements import F32, Element
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.converters.writing.writer import Writer, tensor_type
from ov_mlir_ext.program.shapes import Indices, Shape, axes, broadcast_index, broadcasts_to
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, broadcast, equal, expr, total

Body = Callable[..., Number]
Indexed = tuple[Value, Sequence[str]]
Window = tuple[Expr, Expr, int]  # start, count, step


def loop_names(count: int) -> list[str]:
    return [f"d{n}" for n in range(count)]


def empty(writer: Writer, shape: Sequence[Expr], element: Element) -> Value:
    sizes = ", ".join(writer(extent) for extent in shape if extent.constant is None)
    return Value.named(writer, writer.op(f"tensor.empty({sizes}) : {tensor_type(shape, element)}"), element, shape)


def filled(shape: Sequence[Expr], number: Number) -> Value:
    blank = empty(number.writer, shape, number.element)
    text = f"linalg.fill ins({number.name} : {number.element}) outs({blank.name} : {blank.type}) -> {blank.type}"
    return Value.named(number.writer, number.writer.op(text), number.element, shape)


def generic(inputs: Sequence[Indexed], output: Indexed, loops: int, body: Body) -> Value:
    """Writes a `linalg.generic`.

    Each operand comes with its indices in terms of `loop_names`. Loops that the output lacks are reductions.

    `body` gets an element of each input, and then the output's.
    """
    (init, kept), names = output, loop_names(loops)
    writer, operands = init.writer, [*inputs, output]
    maps = ", ".join(f"affine_map<({', '.join(names)}) -> ({', '.join(indices)})>" for _, indices in operands)
    kinds = ", ".join('"parallel"' if name in kept else '"reduction"' for name in names)
    ins = f" ins({', '.join(v.name for v, _ in inputs)} : {', '.join(v.type for v, _ in inputs)})" if inputs else ""
    opening = (
        f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}{ins} outs({init.name} : {init.type})"
    )
    with writer.region(opening, f"-> {init.type}") as name:
        elements = [Number(writer, writer.fresh_name(), value.element) for value, _ in operands]
        writer.line(f"^bb0({', '.join(f'{e.name}: {e.element}' for e in elements)}):")
        writer.line(f"linalg.yield {body(*elements).name} : {init.element}")
    return Value.named(writer, name, init.element, init.shape)


def generate(
    sources: Sequence[Value], shape: Sequence[Expr], element: Element, body: Callable[[Indices], Number]
) -> Value:
    """A tensor whose elements `body` computes from their indices, reading `sources` with `Value.at`."""
    for source in sources:
        _ = source.name
    result = empty(sources[0].writer, shape, element), loop_names(len(shape))
    return generic([], result, len(shape), lambda _: body(axes(shape)))


def broadcast_shape(*shapes: Sequence[Expr]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(ONE,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(broadcast(*extents) for extents in zip(*padded, strict=True))


def stretched(value: Value, shape: Sequence[Expr], loops: Sequence[str]) -> Indexed:
    """`value` as an operand whose dimensions broadcast to the last ones of `shape`."""
    full, names = shape[len(shape) - value.rank :], loops[len(loops) - value.rank :]
    pairs = list(zip(value.shape, full, strict=True))
    wanted = [ONE if size is ONE else extent for size, extent in pairs]
    if tuple(wanted) != value.shape:  # no indexing map can say "this may be 1 at run time"
        for size, extent in pairs:
            value.writer.require(broadcasts_to(size, extent), "the shapes of an operation's inputs don't broadcast")
        source = value
        value = generate(
            [source], wanted, value.element, lambda at: source.at(*map(broadcast_index, at, source.shape, wanted))
        )
    return value, [
        "0" if size is ONE and extent is not ONE else name for (size, extent), name in zip(pairs, names, strict=True)
    ]


def elementwise(
    body: Body, *operands: Value, element: Element | None = None, shape: Sequence[Expr] | None = None
) -> Value:
    """Applies `body` to each element.

    The operands broadcast as in NumPy. Unless given, the result's type is that of the last.
    """
    shape = broadcast_shape(*(operand.shape for operand in operands)) if shape is None else shape
    loops = loop_names(len(shape))
    inputs = [stretched(operand, shape, loops) for operand in operands]
    result = empty(operands[0].writer, shape, element or operands[-1].element)
    return generic(inputs, (result, loops), len(shape), lambda *elements: body(*elements[:-1]))


def in_f32(body: Body) -> Body:
    """The body, computed in f32, for formulas whose constants a narrow float type couldn't hold."""
    return lambda *numbers: body(*(number.to(F32) for number in numbers)).to(numbers[-1].element, rounds=False)


def summed_as(element: Element) -> Element:
    return F32 if element.is_float else element


def retyped(value: Value, element: Element) -> Value:
    return (
        value
        if value.element is element
        else elementwise(lambda v: v.to(element, rounds=False), value, element=element)
    )


def reduce(value: Value, reduced: Sequence[int], combine: Body, start: float) -> Value:
    """Combines the elements along the `reduced` axes, which the result lacks.

    Floats are combined, and returned, as f32.
    """
    loops, element = loop_names(value.rank), summed_as(value.element)
    kept = [axis for axis in range(value.rank) if axis not in reduced]
    init = filled([value.shape[axis] for axis in kept], Number.constant(value.writer, start, element))
    result = (init, [loops[axis] for axis in kept])
    return generic([(value, loops)], result, value.rank, lambda v, total: combine(total, v.to(element)))


def reduce_generated(
    sources: Sequence[Value],
    shape: Sequence[Expr],
    taps: Sequence[Expr],
    element: Element,
    term: Callable[[Indices, Indices], Number],
    combine: Body,
    start: float,
) -> Value:
    """As `generate`, but each element combines a `term` for each index into the shape `taps`."""
    for source in sources:
        _ = source.name
    writer, loops, at = sources[0].writer, loop_names(len(shape) + len(taps)), axes([*shape, *taps])
    window = empty(writer, taps, element), loops[len(shape) :]  # it isn't read, but gives those loops their extents
    init = filled(shape, Number.constant(writer, start, element)), loops[: len(shape)]
    return generic(
        [window], init, len(loops), lambda _, so_far: combine(so_far, term(at[: len(shape)], at[len(shape) :]))
    )


def sum_generated(
    sources: Sequence[Value],
    shape: Sequence[Expr],
    count: Expr,
    term: Callable[[Indices, Indices], Number],
    most_unrolled: int,
) -> Value:
    """As `reduce_generated`, for a sum in f32. One of a few terms is unrolled, and so fuses as elementwise work."""
    if not count.constant or count.constant > most_unrolled:
        return reduce_generated(sources, shape, [count], F32, term, operator.add, 0)
    taps = [(expr(n),) for n in range(count.constant)]
    return generate(sources, shape, F32, lambda at: functools.reduce(operator.add, (term(at, tap) for tap in taps)))


def contract(factors: Sequence[Indexed], shape: Sequence[Expr], loops: int) -> Value:
    """Multiplies the factors, and sums over the loops that the result lacks. The first loops are the result's axes."""
    first = factors[0][0]
    element = summed_as(first.element)

    def add_product(*numbers: Number) -> Number:
        return numbers[-1] + functools.reduce(operator.mul, [number.to(element) for number in numbers[:-1]])

    zeros = filled(shape, Number.constant(first.writer, 0, element))
    return retyped(generic(factors, (zeros, loop_names(len(shape))), loops, add_product), first.element)


def permuted(x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    loops, result = loop_names(x.rank), empty(x.writer, [x.shape[axis] for axis in order], x.element)
    return generic([(x, [loops[order.index(n)] for n in range(x.rank)])], (result, loops), x.rank, lambda v, _: v)


def sliced(x: Value, windows: dict[int, Window]) -> Value:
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


def reshape(value: Value, shape: Sequence[Expr]) -> Value:
    if tuple(shape) == value.shape:
        return value
    writer, source, list_type = value.writer, value.name, f"tensor<{len(shape)}xindex>"
    if not shape or not value.shape:  # tensor.reshape has no rank 0
        return generate([value], shape, value.element, lambda _: value.at(*axes([ONE] * value.rank)))
    sizes = writer.op(f"tensor.from_elements {', '.join(map(writer, shape))} : {list_type}")
    text = f"tensor.reshape {source}({sizes}) : ({value.type}, {list_type}) -> {tensor_type(shape, value.element)}"
    return Value.named(writer, writer.op(text), value.element, shape)


def joined(parts: Sequence[Value], axis: int) -> Value:
    shape = [min(extents, key=lambda e: e.constant is None) for extents in zip(*(p.shape for p in parts), strict=True)]
    message, writer = "the inputs of a Concat differ in another dimension than its axis", parts[0].writer
    parts = [require_shape(p, [*shape[:axis], p.shape[axis], *shape[axis + 1 :]], message) for p in parts]
    shape[axis] = total(part.shape[axis] for part in parts)
    names, types = ", ".join(part.name for part in parts), ", ".join(part.type for part in parts)
    text = f"tensor.concat dim({axis}) {names} : ({types}) -> {tensor_type(shape, parts[0].element)}"
    return Value.named(writer, writer.op(text), parts[0].element, shape)


def require_shape(value: Value, shape: Sequence[Expr], message: str) -> Value:
    """`value`, with sizes that must equal its own but are spelled differently."""
    for actual, wanted in zip(value.shape, shape, strict=True):
        value.writer.require(equal(actual, wanted), message)
    return reshape(value, shape)


def mixed(writer: Writer, sizes: Sequence[Expr]) -> str:
    return "[" + ", ".join(writer(size) if size.constant is None else str(size.constant) for size in sizes) + "]"
