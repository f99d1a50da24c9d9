"""Makes a cheap row kernel, such as a norm, the prologue of its readers. In decoding, a launch costs more than
computing a row again in every work-group.

    %1 = rows(%0 / sqrt(mean(%0²)))    becomes    %2 = gemv(left = %0 / sqrt(mean(%0²)))
    %2 = gemv(left = %1)

GEMVs and short sorts can have a prologue. The row kernel remains for the calls in which anything else reads it. Those
that have the prologue no longer wait for it, so `launch_together` can run it beside them.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import MOST_GEMV_ROWS, MOST_STAGED, Contraction, Job, Lines, RowReduction
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.shapes import SMALL_SIZES, SizeValues, binding, flatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, maximum

_MOST_OPS = 16  # for each element, since they are repeated for every few columns of the weights
_MOST_COLUMNS = 16 * 1024  # with more, the work-groups take turns, and each turn would wait for those rows
_IS_READY = "it is ready long before the product that reads it"


def fuse_prologues(function: Function, options: Options) -> None:
    if options.inside_plugin:
        return
    jobs, fixed = {n: [job] for n, job in enumerate(function.jobs)}, function.fixed_tensors()
    stages_rows = options.target.has_matrix_gemv and options.precision == "f16"
    readers: dict[Tensor, list[int]] = defaultdict(list)
    for n, job in enumerate(function.jobs):
        for source in job.sources:
            readers[source].append(n)
    made_at = {job.result: n for n, job in enumerate(function.jobs)}

    def waits(job: Job, position: int) -> bool:
        """Whether the job at that position is the last that a product's left operand needs."""
        loads = job.computation.left.find("load") if isinstance(job.computation, Contraction) else ()
        return all(made_at.get(load.detail, 0) <= position or load.detail in fixed for load in loads)

    for position, rows in reversed(list(enumerate(function.jobs))):
        if rows.only_if is not ONE or rows.result in function.outputs or rows.result in fixed:
            continue
        if not isinstance(rows.computation, RowReduction):
            continue
        reading = [(n, job) for n in dict.fromkeys(readers[rows.result]) for job in jobs[n]]
        outcomes = [
            (n, job, _with_prologue(job, rows, rows.computation, stages_rows) if waits(job, position) else _IS_READY)
            for n, job in reading
        ]
        fused = {n: new for n, _, new in outcomes if isinstance(new, Job)}
        if not fused:
            for _, _, reason in outcomes:
                function.refuse("fuse_prologues", rows.origins, str(reason))
            continue
        jobs |= {n: [job] for n, job in fused.items()}
        for source in rows.sources:
            readers[source] += fused
        others = [job.only_if for n, job in reading if n not in fused]
        jobs[position] = _still_needed(rows, others, [job.only_if for job in fused.values()])
    function.jobs = [job for own in jobs.values() for job in own]


def _still_needed(rows: Job, others: Sequence[Expr], fused: Sequence[Expr]) -> list[Job]:
    """The row kernel for its other readers, with a job of its own for the calls in which it can run beside a fused one.

    The arguments are those readers' conditions.
    """
    is_needed = reduce(maximum, dict.fromkeys(others), ZERO)
    beside = [condition for condition in dict.fromkeys(fused) if _holds_in_a_small_call(condition * is_needed)]
    beside = [condition for condition in beside if condition is not ONE] or beside
    conditions = [*beside, ONE - reduce(maximum, beside)] if beside else [is_needed]
    return [dataclasses.replace(rows, only_if=condition) for condition in conditions if condition is not ZERO]


def _holds_in_a_small_call(condition: Expr) -> bool:
    return any(SizeValues(dict.fromkeys(condition.symbols, size))(condition) for size in SMALL_SIZES)


def _with_prologue(job: Job, source: Job, rows: RowReduction, stages_rows: bool) -> Job | str:
    """The reader with the row kernel inside it, or the reason why it can't have that."""
    computation: Contraction | Lines | None
    if isinstance(kernel := job.computation, Lines) and kernel.op == "sort":
        value = _computed_in(kernel.operands[0], kernel.position, source.result, rows)
        computation = dataclasses.replace(kernel, operands=(value,)) if value else None
    elif not isinstance(kernel, Contraction):
        return "a reader is no matrix product"
    elif obstacle := _obstacle(kernel, stages_rows):
        return obstacle
    elif (value := _computed_in(kernel.left, kernel.depth, source.result, rows)) and not _is_cheap(value, kernel.depth):
        return "it is too costly to repeat for every few columns"
    else:
        computation = dataclasses.replace(kernel, left=value) if value else None
    if not computation:
        return "a reader doesn't take its rows as they are"
    fused = dataclasses.replace(
        job, computation=computation, origins=tuple(dict.fromkeys(source.origins + job.origins))
    )
    return "a product reads it in its epilogue too" if source.result in fused.sources else fused


def _obstacle(gemv: Contraction, stages_rows: bool) -> str | None:
    rows = gemv.row.extent.bounds[1]
    if rows > MOST_GEMV_ROWS:
        return f"a product that reads it has more than {MOST_GEMV_ROWS} rows"
    is_small = rows * gemv.depth.extent.bounds[1] <= MOST_STAGED and gemv.column.extent.bounds[1] <= _MOST_COLUMNS
    return "tensor cores would wait too long for so many rows" if stages_rows and rows > 1 and not is_small else None


def _computed_in(operand: Scalar, along: Expr, result: Tensor, rows: RowReduction) -> Scalar | None:
    """The operand with the row kernel's formula for its loads of `result`, if those all run along one of its rows."""
    width, loads = rows.column.extent, [load for load in operand.find("load") if load.detail is result]
    is_in_order = rows.store.offset is rows.row * width + rows.column and rows.store.value.op != "placed"
    if not loads or not is_in_order or width is ONE or width is not along.extent or operand.guarded_loads() & {*loads}:
        return None
    variables, values = [along, *(reduction.indices[0] for reduction in operand.find("reduce"))], {}
    for load in loads:
        offset = flatten(load.indices, result.shape)
        column = next((x for x in variables if x.extent is width and not (offset - x).depends_on(x)), None)
        if column is None or (row := (offset - column) // width) * width is not offset - column:
            return None
        if any(map(row.depends_on, variables)):
            return None
        values[load] = rows.store.value.substitute(binding([rows.row, rows.column], [row, column]))
    return operand.rewrite(lambda scalar: values.get(scalar, scalar))


def _is_cheap(value: Scalar, depth: Expr) -> bool:
    """Whether each element takes only a few plain operations. A softmax has an exponential for each, so it isn't."""
    along_the_row = [depth, *(reduction.indices[0] for reduction in value.find("reduce"))]
    computed = (part for part in value.walk() if part.op not in ("load", "arith.extf", "retype"))
    ops = [part.op for part in computed if any(map(part.depends_on, along_the_row))]
    return len(ops) <= _MOST_OPS and not any(op.startswith("math.") for op in ops)
