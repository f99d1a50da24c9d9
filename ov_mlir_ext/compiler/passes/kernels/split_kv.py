"""Flash decoding: splits attention's keys across the device when there are too few queries to fill it.

    attention(q, k, v)    becomes    partial = attention over each part of the keys
                                     result = the parts, combined by their softmax statistics

Heads that share their keys become more rows of one tile, so the KV cache is read once. If the number of queries is
dynamic, the second kernel holds the unsplit attention too, and the sizes choose at run time.

While the cache is short, the parts are so small that each fits in registers. Those calls get two kernels of their own.

A call of paged attention may hold both prompts and decoding sequences. Then all three kernels run, and each skips the
other kind.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import FEW_QUERIES, Attention, Choice, Job, KeySplit, RowReduction, Store
from ov_mlir_ext.compiler.ir.runs import WIDEST_RUN, shared_by
from ov_mlir_ext.compiler.ir.scalar import PRODUCT, Scalar, arithmetic, constant, index_value, is_equal, node
from ov_mlir_ext.compiler.ir.sequences import Sequences
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import (
    ONE,
    ZERO,
    Expr,
    Symbol,
    ceil_divide,
    expr,
    less,
    maximum,
    minimum,
    product,
    select,
    variable,
)

_FEWEST_KEYS = 256  # if the keys can never reach this many, a second launch costs more than it saves
_FEWEST_KEYS_A_PART = 64
_MOST_PARTS = 64
_PARTS_A_UNIT = 4
_SHORT_PARTS_A_UNIT = 16  # counting each query's, which reads the keys again
_SHORT_BYTES = 16 * 1024  # of a part's keys
_STATISTICS = 4  # a part's largest score and its sum of weights follow its row, padded to keep rows aligned
_SIGNED_LESS = 2  # arith.cmpi's predicate
_MINUS_INFINITY = constant(-math.inf, DType.F32)


def split_kv(function: Function, options: Options) -> None:
    function.jobs = [new for job in function.jobs for new in _split(job, options)]


def _split(job: Job, options: Options) -> list[Job]:
    kernel, target = job.computation, options.target
    if isinstance(kernel, Attention) and kernel.sequences:
        return _split_paged(job, kernel, kernel.sequences, target)
    if not isinstance(kernel, Attention) or kernel.causal:  # causal counts from the first key, so few queries see few
        return [job]
    queries, keys = kernel.row.extent, kernel.position.extent
    is_few = less(queries, FEW_QUERIES + 1)
    if is_few is ZERO or queries.factor > FEW_QUERIES or queries is keys or keys.bounds[1] < _FEWEST_KEYS:
        return [job]
    sharers = shared_by(kernel.batch, [kernel.key, kernel.value])
    partial, part = _parts(job, kernel, kernel.batch.extent, sharers, queries.constant or FEW_QUERIES, target)
    in_parts, joined = _in_parts(kernel, sharers, partial, part)
    is_short, short = _short(job, kernel, sharers, is_few, options)
    whole = joined if is_few is ONE else Choice(ONE - is_few, kernel, joined)
    jobs = [
        Job(in_parts, partial, job.origins, only_if=is_few * (1 - is_short)),
        dataclasses.replace(job, computation=whole, only_if=job.only_if * (1 - is_short)),
    ]
    return [new for new in (*jobs, *short) if new.only_if is not ZERO]


def _in_parts(
    kernel: Attention, sharers: int, partial: Tensor, part: Expr, keys: int = 0
) -> tuple[Attention, RowReduction]:
    """The kernel for the parts, and the one that combines them."""
    row = kernel.batch * kernel.row.extent + kernel.row
    start = (row * part.extent + part) * (kernel.column.extent + _STATISTICS)
    element, place = _elements(kernel.batch, kernel.row, kernel.column)
    joined = RowReduction(element, ZERO, _joined(kernel, partial, part, start, place))
    return _attend_to_parts(kernel, sharers, part, start, keys), joined


def _short(job: Job, kernel: Attention, sharers: int, is_few: Expr, options: Options) -> tuple[Expr, list[Job]]:
    """The condition under which the cache is short, and the jobs for those calls."""
    target, sides = options.target, (kernel.depth.extent, kernel.column.extent)
    are_plain = all(x.unwidened.op == "load" for x in (kernel.key, kernel.value))
    head = max(side.bounds[1] if side.constant and side.factor % WIDEST_RUN == 0 else math.inf for side in sides)
    if options.inside_plugin or not are_plain or head > target.widest_short_head:
        return ZERO, []
    keys = _SHORT_BYTES // (4 if options.precision == "f32" else 2) >> max(int(head) - 1, 63).bit_length()
    parts, most = ceil_divide(kernel.position.extent, keys), _SHORT_PARTS_A_UNIT * target.compute_units
    has_room = less(parts, _MOST_PARTS + 1) * less(kernel.batch.extent * kernel.row.extent * parts, most + 1)
    is_short = is_few * has_room * less(0, kernel.position.extent)
    partial = Tensor((most * (kernel.column.extent + _STATISTICS),), DType.F32, origin=job.origins[0])
    part = variable("part", maximum(minimum(parts, _MOST_PARTS), 1))
    in_parts, joined = _in_parts(kernel, sharers, partial, part, keys)
    return is_short, [
        Job(in_parts, partial, job.origins, only_if=is_short),
        dataclasses.replace(job, computation=joined, only_if=is_short),
    ]


def _parts(job: Job, kernel: Attention, heads: Expr, sharers: int, queries: int, target: Target) -> tuple[Tensor, Expr]:
    """The tensor for the partial results of so many heads and queries, and the variable that counts the parts."""
    wanted, by_keys = _PARTS_A_UNIT * target.compute_units, ceil_divide(kernel.position.extent, _FEWEST_KEYS_A_PART)
    parts = maximum(minimum(minimum(expr(wanted) // maximum(heads // sharers, 1), by_keys), _MOST_PARTS), 1)
    # This is enough for any number of keys, so the buffer needn't grow with the KV cache.
    elements = (heads + wanted * sharers) * queries * (kernel.column.extent + _STATISTICS)
    return Tensor((elements,), DType.F32, origin=job.origins[0]), variable("part", parts)


def _split_paged(job: Job, kernel: Attention, sequences: Sequences, target: Target) -> list[Job]:
    """Sequences count as decoding if they have one token, or if none in the call can have more than a few."""
    count, sharers = sequences.sequence.extent, shared_by(kernel.batch, [kernel.key, kernel.value])
    longest = kernel.row.extent - count + 1
    has_prompts = less(FEW_QUERIES, longest)
    few = select(has_prompts, 1, maximum(minimum(longest, FEW_QUERIES), 1))
    may_decode = maximum(1 - has_prompts, less(1, count))
    kernel = dataclasses.replace(kernel, sequences=dataclasses.replace(sequences, few=few))
    partial, part = _parts(job, kernel, kernel.batch.extent * count, sharers, FEW_QUERIES, target)

    def start_of(query: Expr) -> Expr:
        row = (sequences.sequence * few + query) * kernel.batch.extent + kernel.batch
        return (row * part.extent + part) * (kernel.column.extent + _STATISTICS)

    in_parts = _attend_to_parts(kernel, sharers, part, start_of(kernel.row - sequences.start.index))
    query, token = variable("query", few), variable("token", kernel.row.extent)
    element, place = _elements(sequences.sequence, query, kernel.batch, kernel.column)
    first, end = (lookup.value.substitute(place) for lookup in (sequences.start, sequences.end))
    own = arithmetic("arith.addi", first, index_value(query.substitute(place), DType.I32))
    is_decoded = arithmetic(
        "arith.andi",
        _is_less(own, end),
        _is_less(arithmetic("arith.subi", end, first), index_value(few + 1, DType.I32)),
    )
    store = _joined(kernel, partial, part, start_of(query), {**place, **binding([kernel.row], [token])}, is_decoded)
    position = arithmetic("arith.select", is_decoded, own, constant(-1, DType.I32))
    placed = node("placed", store.value.dtype, [position, store.value], [token, store.offset])
    return [
        Job(in_parts, partial, job.origins, only_if=may_decode),
        dataclasses.replace(job, computation=RowReduction(element, ZERO, Store(placed, ZERO)), only_if=may_decode),
        dataclasses.replace(job, computation=kernel, only_if=has_prompts),
    ]


def _is_less(a: Scalar, b: Scalar) -> Scalar:
    return node("arith.cmpi", DType.BOOL, [a, b], detail=_SIGNED_LESS)


def _elements(*variables: Expr) -> tuple[Expr, Mapping[Symbol, Expr]]:
    """One variable that runs over all of these, the last fastest, and their values in terms of it."""
    element = outer = variable("element", product(index.extent for index in variables))
    values = []
    for index in variables[:0:-1]:
        outer, inner = outer // index.extent, outer % index.extent
        values.append(inner)
    return element, binding(variables, [outer, *values[::-1]])


def _attend_to_parts(kernel: Attention, sharers: int, part: Expr, start: Expr, keys: int = 0) -> Attention:
    batch, row = variable("batch", kernel.batch.extent // sharers), variable("row", kernel.row.extent * sharers)
    head = variable("sharer", sharers)
    # Two substitutions, since it takes the range of `head` to prove that the keys don't depend on it.
    first = binding([kernel.batch, kernel.row], [batch * sharers + head, row // sharers])
    second = binding([head], [row % sharers])
    query, key, value, score = (
        x.substitute(first).substitute(second) for x in (kernel.query, kernel.key, kernel.value, kernel.score)
    )
    start = start.substitute(first).substitute(second)
    store, split = Store(PRODUCT, start + kernel.column), KeySplit(part, start + kernel.column.extent, keys)
    sequences = kernel.sequences and dataclasses.replace(kernel.sequences, sharers=sharers)
    kernel = dataclasses.replace(kernel, query=query, key=key, value=value, score=score, sink=_MINUS_INFINITY)
    return dataclasses.replace(kernel, batch=batch, row=row, store=store, split=split, sequences=sequences)


def _joined(
    kernel: Attention,
    partial: Tensor,
    part: Expr,
    start: Expr,
    values: Mapping[Symbol, Expr],
    is_used: Scalar | None = None,
) -> Store:
    """The store that combines the parts. It reduces over them once for each element of the result.

    `values` give the kernel's variables for that element. Where it isn't `is_used`, its parts weren't computed.
    """
    columns = kernel.column.extent
    start, zero = start.substitute(values), constant(0, DType.F32)

    def over_parts(name: str, combiner: str, term: Scalar) -> Scalar:
        index = variable(name, part.extent)
        term = term.substitute(binding([part], [index]))
        return term if index is ZERO else node("reduce", DType.F32, [term], [index], combiner)

    part_top = partial.load([start + columns])
    top = over_parts("top", "arith.maxnumf", part_top)
    top = arithmetic("arith.select", is_equal(top, _MINUS_INFINITY), zero, top)

    def weight(score: Scalar) -> Scalar:
        return arithmetic("math.exp", arithmetic("arith.subf", score, top))

    def weighted_sum(name: str, column: Expr) -> Scalar:
        return over_parts(
            name, "arith.addf", arithmetic("arith.mulf", weight(part_top), partial.load([start + column]))
        )

    total = arithmetic("arith.addf", weighted_sum("total", columns + 1), weight(kernel.sink.substitute(values)))
    mean = arithmetic("arith.divf", weighted_sum("sum", kernel.column.substitute(values)), total)
    result = arithmetic("arith.select", is_equal(total, zero), zero, mean)
    result = result if is_used is None else arithmetic("arith.select", is_used, result, zero)
    return Store(kernel.store.value.substitute(values).replace(PRODUCT, result), kernel.store.offset.substitute(values))
