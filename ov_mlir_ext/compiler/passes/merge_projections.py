"""Runs several projections of one input as one GEMM, such as those to query, key and value.

    x @ wq; x @ wk; x @ wv    becomes    x @ concat(wq, wk, wv)

The weights are concatenated once, at load time. Each range of columns keeps its epilogue.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.inline import with_views_inlined
from ov_mlir_ext.compiler.ir.kernels import ColumnRange, Contraction, Job, Store, plain_map
from ov_mlir_ext.compiler.ir.runs import WIDEST_RUN
from ov_mlir_ext.compiler.ir.scalar import Scalar, choose, constant
from ov_mlir_ext.compiler.ir.views import as_bytes
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.shapes import axes, binding, flatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, expr, less, total, variable

_MOST_MERGED = 4


def merge_projections(function: Function, options: Options) -> None:
    outputs, fixed = function.outputs, function.fixed_tensors()
    jobs = sorted(function.jobs, key=lambda job: job.result not in fixed)
    families: dict[Hashable, list[list[Job]]] = defaultdict(list)
    made_at = {job.result: n for n, job in enumerate(jobs)}
    for job in jobs:
        if job.result in outputs or (key := _family_key(job, fixed)) is None:
            continue
        if options.is_resident and isinstance(job.computation, Contraction) and job.computation.is_gemv:
            continue  # `launch_together` joins these, and spares each reader a kernel of its own for its offset
        # The merged kernel runs where the first projection did, so all that the others read must be ready by then.
        ready_at = max(made_at.get(source, -1) for source in job.sources)
        open_family = families[key][-1] if families[key] else []
        if 0 < len(open_family) < _MOST_MERGED and ready_at < made_at[open_family[0].result]:
            open_family.append(job)
        else:
            families[key].append([job])
    replaced: dict[Job, list[Job]] = {}
    for family in (family for found in families.values() for family in found if len(family) > 1):
        replaced |= {job: [] for job in family} | {family[0]: _merged(family)}
    if replaced:
        function.jobs = with_views_inlined([new for job in jobs for new in replaced.get(job, [job])])


def _family_key(job: Job, fixed: Collection[Tensor]) -> Hashable | None:
    gemm = job.computation
    if not isinstance(gemm, Contraction) or gemm.batch.extent is not ONE or len(gemm.rights) > 1 or job.result in fixed:
        return None
    weights, columns = _stored(gemm), gemm.column.extent.constant
    if weights.op != "load" or weights.detail not in fixed or columns is None or columns % WIDEST_RUN:
        return None
    if any(symbol.extent is None for symbol in weights.symbols) or gemm.depth.extent.constant is None:
        return None
    conversion = gemm.rights[0].replace(weights, constant(0, weights.dtype))
    return gemm.left, gemm.row, gemm.depth, conversion, job.result.dtype


def _stored(gemm: Contraction) -> Scalar:
    """The weights as they lie in memory. A GEMM that writes bytes for the next one keeps its own result."""
    found, value = as_bytes(gemm.rights[0]), gemm.ranges[0].stores[0].value
    return found[0] if found and not as_bytes(value) else gemm.rights[0].unwidened


def _merged(family: Sequence[Job]) -> list[Job]:
    """A job that concatenates the weights, and the merged GEMM. The old results become views of its result."""
    parts = [job.computation for job in family if isinstance(job.computation, Contraction)]
    first, origins = parts[0], tuple(origin for job in family for origin in job.origins)
    joined = Tensor((total(job.result.elements for job in family),), family[0].result.dtype, origin=origins[0])
    ranges, start, base = [], 0, ZERO
    for job, part in zip(family, parts, strict=True):
        store, result = part.ranges[0].stores[0], job.result
        ranges.append(ColumnRange(start, part.column, (Store(store.value, base + store.offset),)))
        result.redefine(joined.load([base + flatten(result.axes, result.shape)]))
        start, base = start + (part.column.extent.constant or 0), base + result.elements

    def weight(column: Expr, depth: Expr, n: int = 0) -> Scalar:
        part = parts[n]
        element = _stored(part).substitute(binding([part.column, part.depth], [column - ranges[n].first, depth]))
        return (
            element
            if n + 1 == len(parts)
            else choose(less(column, ranges[n + 1].first), element, weight(column, depth, n + 1))
        )

    shape = (expr(start), first.depth.extent)
    weights = Tensor(shape, _stored(first).dtype, weight(axes(shape)[0], axes(shape)[1]), origins[0])
    column = variable("column", start)
    right = first.rights[0].replace(_stored(first), weights.load([column, first.depth]))
    merged = dataclasses.replace(first, column=column, rights=(right,), ranges=tuple(ranges))
    return [Job(plain_map(weights), weights, origins), Job(merged, joined, origins)]
