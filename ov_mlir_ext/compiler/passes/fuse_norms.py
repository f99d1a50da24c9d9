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
    if not options.is_resident:
        return
    jobs, fixed = dict(enumerate(function.jobs)), function.fixed_tensors()
    # Tensor cores take several rows at once, but only ready-made ones.
    most_rows = 1 if options.target.matrix_unit == "mma.sync" and options.precision == "f16" else MOST_GEMV_ROWS
    readers: dict[Tensor, list[int]] = defaultdict(list)
    for n, job in jobs.items():
        for source in job.sources:
            readers[source].append(n)
    for position, norm in reversed(list(enumerate(function.jobs))):
        if norm.only_if is not ONE or norm.result in function.outputs or norm.result in fixed:
            continue
        fused = {n: new for n in readers[norm.result] if n in jobs and (new := _with_norm(jobs[n], norm, most_rows))}
        others = [jobs[n].only_if for n in readers[norm.result] if n in jobs and n not in fused]
        if not fused or ONE in others:
            continue
        jobs |= fused
        for source in norm.sources:
            readers[source] += fused
        jobs[position] = dataclasses.replace(norm, only_if=reduce(maximum, others, ZERO))
        if not others:
            del jobs[position]
    function.jobs = list(jobs.values())


def _with_norm(job: Job, norm: Job, most_rows: int) -> Job | None:
    gemv, rows = job.computation, norm.computation
    if not (isinstance(gemv, Contraction) and isinstance(rows, RowReduction)):
        return None
    if gemv.row.extent.bounds[1] > most_rows or not _is_cheap(rows):
        return None
    load, width = gemv.left.unwidened, rows.column.extent
    if load.op != "load" or load.detail is not norm.result or width is not gemv.depth.extent or width is ONE:
        return None
    start = flatten(load.indices, norm.result.shape) - gemv.depth
    row = start // width
    if (
        start.depends_on(gemv.depth)
        or row * width is not start
        or rows.store.offset is not rows.row * width + rows.column
    ):
        return None
    value = rows.store.value.substitute(binding([rows.row, rows.column], [row, gemv.depth]))
    computation = dataclasses.replace(gemv, left=gemv.left.replace(load, value))
    fused = dataclasses.replace(job, computation=computation, origins=tuple(dict.fromkeys(norm.origins + job.origins)))
    return None if norm.result in fused.sources else fused


def _is_cheap(rows: RowReduction) -> bool:
    """A softmax isn't: it has an exponential for each element."""
    value = rows.store.value
    along_the_row = [rows.column, *(reduction.indices[0] for reduction in value.find("reduce"))]
    ops = [part.op for part in value.walk() if part.op != "load" and any(map(part.depends_on, along_the_row))]
    return len(ops) <= _MOST_OPS and not any(op.startswith("math.") for op in ops)
