"""Runs projections of one input, such as those to query, key and value, as one contraction."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from ov_mlir_ext._shapes import axes, binding, flatten
from ov_mlir_ext._symbolic import ONE, ZERO, Expr, expr, less, total, variable
from ov_mlir_ext.compiler.graph import Tensor
from ov_mlir_ext.compiler.kernels import ColumnRange, Contraction, Job, Store, with_scalars
from ov_mlir_ext.compiler.outline import Inliner, plain_map
from ov_mlir_ext.compiler.runs import WIDEST_RUN
from ov_mlir_ext.compiler.scalar import Scalar, choose

_MOST_SIBLINGS = 4


def merge_siblings(jobs: list[Job], outputs: Collection[Tensor], fixed: Collection[Tensor]) -> list[Job]:
    """`fixed` are the tensors that depend on constants alone."""
    families: dict[Hashable, list[list[Job]]] = defaultdict(list)
    made_at = {job.result: n for n, job in enumerate(jobs)}
    for job in jobs:
        if job.result in outputs or (key := _family_key(job, fixed)) is None:
            continue
        # The merged kernel runs where the first sibling did, so all that the others read must be ready by then.
        ready_at = max(made_at.get(source, -1) for source in job.sources)
        open_family = families[key][-1] if families[key] else []
        if 0 < len(open_family) < _MOST_SIBLINGS and ready_at < made_at[open_family[0].result]:
            open_family.append(job)
        else:
            families[key].append([job])
    replaced: dict[Job, list[Job]] = {}
    for family in (family for found in families.values() for family in found if len(family) > 1):
        replaced |= {job: [] for job in family} | {family[0]: _merged(family)}
    if not replaced:
        return jobs
    jobs = [new for job in jobs for new in replaced.get(job, [job])]
    inline = Inliner({job.result for job in jobs})
    return [dataclasses.replace(job, computation=with_scalars(job.computation, inline)) for job in jobs]


def _family_key(job: Job, fixed: Collection[Tensor]) -> Hashable | None:
    own = job.computation
    if not isinstance(own, Contraction) or own.batch.extent is not ONE or len(own.rights) > 1 or job.result in fixed:
        return None
    weights, columns = own.rights[0].unwidened, own.column.extent.constant
    if weights.op != "load" or weights.detail not in fixed or columns is None or columns % WIDEST_RUN:
        return None
    if any(symbol.extent is None for symbol in weights.symbols) or own.depth.extent.constant is None:
        return None
    return own.left, own.row, own.depth, own.rights[0].dtype, weights.dtype, job.result.dtype


def _merged(family: Sequence[Job]) -> list[Job]:
    """A job that joins the weights, and the contraction. The siblings' results become views of its result."""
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
        own = part.rights[0].unwidened.substitute(binding([part.column, part.depth], [column - ranges[n].first, depth]))
        return (
            own if n + 1 == len(parts) else choose(less(column, ranges[n + 1].first), own, weight(column, depth, n + 1))
        )

    shape = (expr(start), first.depth.extent)
    weights = Tensor(shape, first.rights[0].unwidened.dtype, weight(axes(shape)[0], axes(shape)[1]), origins[0])
    column = variable("column", start)
    right = first.rights[0].replace(first.rights[0].unwidened, weights.load([column, first.depth]))
    merged = dataclasses.replace(first, column=column, rights=(right,), ranges=tuple(ranges))
    return [Job(plain_map(weights), weights, origins), Job(merged, joined, origins)]
