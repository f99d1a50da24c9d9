"""Runs several projections of one input as one GEMM, such as those to query, key and value.

    x @ wq; x @ wk; x @ wv    becomes    x @ concat(wq, wk, wv)

The weights are concatenated once, at load time. Each range of columns keeps its epilogue.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.inline import with_views_inlined
from ov_mlir_ext.compiler.ir.kernels import ColumnRange, Contraction, Job, Store, plain_map
from ov_mlir_ext.compiler.ir.recurrences import Recurrence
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
    siblings = Counter(job.computation.left for job in jobs if isinstance(job.computation, Contraction))
    # What a recurrence reads may have to stay f32, and would keep the others from being narrowed.
    gates = {source for job in jobs if isinstance(job.computation, Recurrence) for source in job.sources}
    for job in jobs:
        if not isinstance(gemm := job.computation, Contraction) or job.result in fixed or siblings[gemm.left] < 2:
            continue
        if gemm.is_gemv and not options.inside_plugin:
            continue  # `launch_together` joins these, and spares each reader a kernel of its own for its offset
        if obstacle := "its result is an output or a cache" if job.result in outputs else _obstacle(gemm, fixed):
            function.refuse("merge_projections", job.origins, obstacle)
            continue
        conversion = gemm.rights[0].replace(_stored_weights(gemm), constant(0, _stored_weights(gemm).dtype))
        key = gemm.left, gemm.row, gemm.depth, conversion, job.result.dtype, job.result in gates
        # The merged kernel runs where the first projection did, so all that the others read must be ready by then.
        ready_at = max(made_at.get(source, -1) for source in job.sources)
        open_family = families[key][-1] if families[key] else []
        if 0 < len(open_family) < _MOST_MERGED and ready_at < made_at[open_family[0].result]:
            open_family.append(job)
        else:
            if open_family:
                is_full = len(open_family) == _MOST_MERGED
                reason = (
                    f"{_MOST_MERGED} are merged already" if is_full else "it reads what is computed after the first one"
                )
                function.refuse("merge_projections", job.origins, reason)
            families[key].append([job])
    replaced: dict[Job, list[Job]] = {}
    for family in (family for found in families.values() for family in found if len(family) > 1):
        replaced |= {job: [] for job in family} | {family[0]: _merged(family)}
    if replaced:
        function.jobs = with_views_inlined([new for job in jobs for new in replaced.get(job, [job])])


def _obstacle(gemm: Contraction, fixed: Collection[Tensor]) -> str | None:
    """Why this GEMM's weights can't be concatenated with others."""
    if gemm.batch.extent is not ONE or len(gemm.rights) > 1:
        return "it is batched, or already has two right operands"
    weights, columns = _stored_weights(gemm), gemm.column.extent.constant
    if weights.op != "load" or weights.detail not in fixed:
        return "its right operand is no plain weight"
    if columns is None or gemm.depth.extent.constant is None or any(x.extent is None for x in weights.symbols):
        return "its weights have a dynamic size"
    return f"its columns are no multiple of {WIDEST_RUN}" if columns % WIDEST_RUN else None


def _stored_weights(gemm: Contraction) -> Scalar:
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
        element = _stored_weights(part).substitute(
            binding([part.column, part.depth], [column - ranges[n].first, depth])
        )
        return (
            element
            if n + 1 == len(parts)
            else choose(less(column, ranges[n + 1].first), element, weight(column, depth, n + 1))
        )

    shape = (expr(start), first.depth.extent)
    weights = Tensor(shape, _stored_weights(first).dtype, weight(axes(shape)[0], axes(shape)[1]), origins[0])
    column = variable("column", start)
    right = first.rights[0].replace(_stored_weights(first), weights.load([column, first.depth]))
    merged = dataclasses.replace(first, column=column, rights=(right,), ranges=tuple(ranges))
    return [Job(plain_map(weights), weights, origins), Job(merged, joined, origins)]
