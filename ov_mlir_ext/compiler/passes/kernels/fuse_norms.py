"""Moves a norm into the GEMVs that read it. In decoding, its launch costs more than computing it again in every warp.

    %1 = rows(%0 / sqrt(mean(%0²)))    becomes    %2 = gemv(left = %0 / sqrt(mean(%0²)))
    %2 = gemv(left = %1)

The norm's kernel remains for the sizes at which a tiled GEMM reads it.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from functools import reduce

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import MOST_GEMV_ROWS, Contraction, Job, RowReduction
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.shapes import binding, flatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, maximum

_MOST_OPS = 16  # for each element, since they are repeated for every few columns of the weights


def fuse_norms(function: Function, options: Options) -> None:
    if options.inside_plugin:
        return
    jobs, fixed = dict(enumerate(function.jobs)), function.fixed_tensors()
    # Tensor cores take several rows at once, but only ready-made ones.
    most_rows = 1 if options.target.has_matrix_gemv and options.precision == "f16" else MOST_GEMV_ROWS
    readers: dict[Tensor, list[int]] = defaultdict(list)
    for n, job in jobs.items():
        for source in job.sources:
            readers[source].append(n)
    for position, norm in reversed(list(enumerate(function.jobs))):
        if norm.only_if is not ONE or norm.result in function.outputs or norm.result in fixed:
            continue
        if not isinstance(norm.computation, RowReduction):
            continue
        outcomes = {
            n: _with_norm(jobs[n], norm, norm.computation, most_rows) for n in readers[norm.result] if n in jobs
        }
        fused = {n: new for n, new in outcomes.items() if isinstance(new, Job)}
        others = [jobs[n].only_if for n in outcomes if n not in fused]
        if not fused or ONE in others:
            for reason in (outcome for outcome in outcomes.values() if isinstance(outcome, str)):
                function.refuse("fuse_norms", norm.origins, reason)
            continue
        jobs |= fused
        for source in norm.sources:
            readers[source] += fused
        jobs[position] = dataclasses.replace(norm, only_if=reduce(maximum, others, ZERO))
        if not others:
            del jobs[position]
    function.jobs = list(jobs.values())


def _with_norm(job: Job, norm: Job, rows: RowReduction, most_rows: int) -> Job | str:
    """The reader with the norm inside it, or the reason why it can't have that."""
    if not isinstance(gemv := job.computation, Contraction):
        return "a reader is no matrix product"
    if gemv.row.extent.bounds[1] > most_rows:
        return f"a product that reads it has more than {most_rows} row{'s' * (most_rows > 1)}"
    if not _is_cheap(rows):
        return "it is too costly to repeat for every few columns"
    load, width = gemv.left.unwidened, rows.column.extent
    if load.op != "load" or load.detail is not norm.result or width is not gemv.depth.extent or width is ONE:
        return "a product doesn't take it unchanged as its left operand"
    start = flatten(load.indices, norm.result.shape) - gemv.depth
    row, is_in_order = start // width, rows.store.offset is rows.row * width + rows.column
    if start.depends_on(gemv.depth) or row * width is not start or not is_in_order:
        return "a product's rows aren't the norm's"
    value = rows.store.value.substitute(binding([rows.row, rows.column], [row, gemv.depth]))
    computation = dataclasses.replace(gemv, left=gemv.left.replace(load, value))
    fused = dataclasses.replace(job, computation=computation, origins=tuple(dict.fromkeys(norm.origins + job.origins)))
    return "a product reads it in its epilogue too" if norm.result in fused.sources else fused


def _is_cheap(rows: RowReduction) -> bool:
    """Whether each element takes only a few plain operations. A softmax has an exponential for each, so it isn't."""
    value = rows.store.value
    along_the_row = [rows.column, *(reduction.indices[0] for reduction in value.find("reduce"))]
    ops = [part.op for part in value.walk() if part.op != "load" and any(map(part.depends_on, along_the_row))]
    return len(ops) <= _MOST_OPS and not any(op.startswith("math.") for op in ops)
