"""Lets attention skip the tiles of keys that its mask hides, and ignore the mask where that is 0.

    attention(score = mask + s)    becomes    %1 = for each query, the range of keys that the mask shows
                                              %2 = the same for each block of queries
                                              attention(score = mask + s, within the ranges of %2)

The ranges are found once for all heads and layers that share the mask. A key is hidden if its mask lies far below the
highest in its row. So a row that holds only -65504 still sees every key, as the specification has it.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import MASK_BLOCK, Attention, Job, RowReduction, Store, VisibleKeys
from ov_mlir_ext.compiler.ir.runs import shared_by
from ov_mlir_ext.compiler.ir.scalar import PRODUCT, Scalar, arithmetic, choose, constant, index_value, is_equal, node
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide, expr, less, minimum, variable

_HIDING_DEPTH = 60000.0  # exported masks hide a key with -65504 or less
_FEWEST_KEYS = 256  # with fewer, there is hardly a tile to skip
_FEWEST_READERS = 4  # of each element of the mask, since finding the ranges reads it too
_AT_LEAST, _FLOAT_AT_LEAST = 5, 3  # the predicates of arith.cmpi and arith.cmpf
_FIRST, _END, _CLEAR_FIRST, _CLEAR_END = _LIMITS = range(4)
_ZERO = constant(0, DType.F32)


@dataclasses.dataclass(frozen=True)
class _Mask:
    """What is added to the scores. Each `batch` of it serves `sharers` heads. `row` is 0 if all queries share it."""

    value: Scalar
    batch: Expr
    row: Expr
    position: Expr
    sharers: Expr
    only_if: Expr


def find_visible_keys(function: Function, options: Options) -> None:
    masks = {job: found for job in function.jobs if not options.inside_plugin and (found := _mask_of(job))}
    layers = Counter(mask for mask, _ in masks.values())
    tables: dict[_Mask, Tensor] = {}
    jobs: list[Job] = []
    for job in function.jobs:
        mask, clear_score = masks.get(job, (None, PRODUCT))
        if mask is None or layers[mask] * mask.sharers.bounds[1] < _FEWEST_READERS:
            jobs.append(job)
            continue
        if mask not in tables:
            jobs.append(_for_each_row(mask, job.origins))
            jobs += [] if mask.row is ZERO else [_for_each_block(mask, jobs[-1])]
            tables[mask] = jobs[-1].result
        kernel, table = job.computation, tables[mask]
        assert isinstance(kernel, Attention)
        block = variable("block", table.shape[1])
        batch = ZERO if mask.batch is ZERO else kernel.batch // mask.sharers
        first, end, clear_first, clear_end = (table.load([batch, block, expr(n)]) for n in _LIMITS)
        visible = VisibleKeys(block, first, end, clear_first, clear_end, clear_score)
        jobs.append(dataclasses.replace(job, computation=dataclasses.replace(kernel, visible=visible)))
    function.jobs = jobs


def _mask_of(job: Job) -> tuple[_Mask, Scalar] | None:
    """An attention job's mask, and its score without the mask."""
    kernel = job.computation
    if not isinstance(kernel, Attention) or kernel.causal or kernel.split:
        return None
    terms = _mask_and_score(kernel.score)
    if terms is None or kernel.position.extent.bounds[1] < _FEWEST_KEYS or not terms[0].depends_on(kernel.position):
        return None
    value, score = terms
    row = kernel.row if value.depends_on(kernel.row) else ZERO
    if not value.depends_on(kernel.batch):
        return _Mask(value, ZERO, row, kernel.position, kernel.batch.extent, job.only_if), score
    sharers = shared_by(kernel.batch, [value])
    batch = variable("batch", kernel.batch.extent // sharers)
    value = value.substitute(binding([kernel.batch], [batch * sharers]))
    return _Mask(value, batch, row, kernel.position, expr(sharers), job.only_if), score


def _mask_and_score(score: Scalar) -> tuple[Scalar, Scalar] | None:
    while score.op in ("arith.extf", "retype"):
        score = score.operands[0]
    has_product = [bool(operand.find("product")) for operand in score.operands]
    if score.op == "arith.addf" and sum(has_product) == 1:
        return score.operands[has_product.index(False)], score.operands[has_product.index(True)]
    if score.op == "arith.select" and has_product == [False, True, False] and score.operands[2].number == -math.inf:
        return _select(score.operands[0], _ZERO, constant(-math.inf, DType.F32)), score.operands[1]
    return None


def _select(condition: Scalar, then: Scalar, otherwise: Scalar) -> Scalar:
    return arithmetic("arith.select", condition, then, otherwise)


def _reduced(combiner: str, over: Expr, name: str, term: Scalar) -> Scalar:
    index = variable(name, over.extent)
    return node("reduce", term.dtype, [term.substitute(binding([over], [index]))], [index], combiner)


def _for_each_row(mask: _Mask, origins: tuple[str, ...]) -> Job:
    key, value = mask.position, mask.value
    here, after, length, zero = (index_value(n, DType.I32) for n in (key, key + 1, key.extent, ZERO))
    depth = arithmetic("arith.subf", _reduced("arith.maxnumf", key, "top", value), value)
    is_hidden = node("arith.cmpf", DType.BOOL, [depth, constant(_HIDING_DEPTH, DType.F32)], detail=_FLOAT_AT_LEAST)
    first = _reduced("arith.minsi", key, "first", _select(is_hidden, length, here))
    end = _reduced("arith.maxsi", key, "end", _select(is_hidden, zero, after))
    has_begun = node("arith.cmpi", DType.BOOL, [here, first], detail=_AT_LEAST)
    obstacle = _select(has_begun, _select(is_equal(value, _ZERO), length, here), length)
    limits = [first, end, first, _reduced("arith.minsi", key, "clear", obstacle)]
    return _table(mask, mask.row, limits, origins)


def _for_each_block(mask: _Mask, rows: Job) -> Job:
    block, within = variable("block", ceil_divide(mask.row.extent, MASK_BLOCK)), variable("within", MASK_BLOCK)
    row = minimum(block * MASK_BLOCK + within, mask.row.extent - 1)
    combiners = {_FIRST: "arith.minsi", _END: "arith.maxsi", _CLEAR_FIRST: "arith.maxsi", _CLEAR_END: "arith.minsi"}
    limits = [
        _reduced(combiners[n], within, f"limit{n}", rows.result.load([mask.batch, row, expr(n)])) for n in _LIMITS
    ]
    return _table(mask, block, limits, rows.origins)


def _table(mask: _Mask, line: Expr, limits: Sequence[Scalar], origins: tuple[str, ...]) -> Job:
    """A kernel that writes the limits for each batch of the mask and each `line`."""
    table = Tensor((mask.batch.extent, line.extent, expr(len(limits))), DType.I32, origin=origins[0])
    row, column = variable("line", mask.batch.extent * line.extent), variable("column", len(limits))
    value = limits[-1]
    for n in reversed(range(len(limits) - 1)):
        value = choose(less(column, n + 1), limits[n], value)
    value = value.substitute(binding([mask.batch, line], [row // line.extent, row % line.extent]))
    return Job(RowReduction(row, column, Store(value, row * len(limits) + column)), table, origins, mask.only_if)
