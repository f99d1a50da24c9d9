"""Flash decoding: splits attention's keys across the device when there are too few queries to fill it.

    attention(q, k, v)    becomes    partial = attention over each part of the keys
                                     result = the parts, combined by their softmax statistics

Heads that share their keys become more rows of one tile, so the KV cache is read once. If the number of queries is
dynamic, the second kernel holds the unsplit attention too, and the sizes choose at run time.
"""

from __future__ import annotations

import dataclasses
import math

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Attention, Choice, Job, KeySplit, RowReduction, Store
from ov_mlir_ext.compiler.ir.runs import shared_by
from ov_mlir_ext.compiler.ir.scalar import PRODUCT, Scalar, arithmetic, constant, is_equal, node
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, expr, less, maximum, minimum, variable

_FEW_QUERIES = 8
_FEWEST_KEYS = 256  # if the keys can never reach this many, a second launch costs more than it saves
_FEWEST_KEYS_A_PART = 64
_MOST_PARTS = 64
_PARTS_A_UNIT = 4
_STATISTICS = 4  # a part's largest score and its sum of weights follow its row, padded to keep rows aligned
_MINUS_INFINITY = constant(-math.inf, DType.F32)


def split_kv(function: Function, options: Options) -> None:
    function.jobs = [new for job in function.jobs for new in _split(job, options.target)]


def _split(job: Job, target: Target) -> list[Job]:
    kernel = job.computation
    if not isinstance(kernel, Attention) or kernel.causal:  # causal counts from the first key, so few queries see few
        return [job]
    queries, keys = kernel.row.extent, kernel.position.extent
    is_few = less(queries, _FEW_QUERIES + 1)
    if is_few is ZERO or queries.factor > _FEW_QUERIES or queries is keys or keys.bounds[1] < _FEWEST_KEYS:
        return [job]
    sharers, wanted = shared_by(kernel.batch, [kernel.key, kernel.value]), _PARTS_A_UNIT * target.compute_units
    parts = minimum(expr(wanted) // maximum(kernel.batch.extent // sharers, 1), ceil_divide(keys, _FEWEST_KEYS_A_PART))
    parts = maximum(minimum(parts, _MOST_PARTS), 1)
    pitch = kernel.column.extent + _STATISTICS
    # This is enough for any number of keys, so the buffer needn't grow with the KV cache.
    rows = (kernel.batch.extent + wanted * sharers) * (queries.constant or _FEW_QUERIES)
    partial = Tensor((rows * pitch,), DType.F32, origin=job.origins[0])
    part = variable("part", parts)
    start = ((kernel.batch * queries + kernel.row) * parts + part) * pitch
    joined = _joined(kernel, partial, part, start)
    return [
        Job(_attend_to_parts(kernel, sharers, part, start), partial, job.origins, only_if=is_few),
        dataclasses.replace(job, computation=joined if is_few is ONE else Choice(ONE - is_few, kernel, joined)),
    ]


def _attend_to_parts(kernel: Attention, sharers: int, part: Expr, start: Expr) -> Attention:
    batch, row = variable("batch", kernel.batch.extent // sharers), variable("row", kernel.row.extent * sharers)
    head = variable("sharer", sharers)
    # Two substitutions, since it takes the range of `head` to prove that the keys don't depend on it.
    first = binding([kernel.batch, kernel.row], [batch * sharers + head, row // sharers])
    second = binding([head], [row % sharers])
    query, key, value, score = (
        x.substitute(first).substitute(second) for x in (kernel.query, kernel.key, kernel.value, kernel.score)
    )
    start = start.substitute(first).substitute(second)
    store, split = Store(PRODUCT, start + kernel.column), KeySplit(part, start + kernel.column.extent)
    operands = {"query": query, "key": key, "value": value, "score": score}
    return dataclasses.replace(kernel, **operands, batch=batch, row=row, sink=_MINUS_INFINITY, store=store, split=split)  # type: ignore[arg-type]


def _joined(kernel: Attention, partial: Tensor, part: Expr, start: Expr) -> RowReduction:
    """The kernel that combines the parts. It reduces over them once for each element of the result."""
    queries, columns = kernel.row.extent, kernel.column.extent
    element = variable("element", kernel.batch.extent * queries * columns)
    place = [element // columns // queries, element // columns % queries, element % columns]
    values = binding([kernel.batch, kernel.row, kernel.column], place)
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
    mean = arithmetic("arith.divf", weighted_sum("sum", place[2]), total)
    result = arithmetic("arith.select", is_equal(total, zero), zero, mean)
    store = Store(
        kernel.store.value.substitute(values).replace(PRODUCT, result), kernel.store.offset.substitute(values)
    )
    return RowReduction(element, ZERO, store)
