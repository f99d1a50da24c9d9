"""Split-K: divides the depth of a GEMM whose result has too few tiles to fill the device.

%1 = gemm(depth < 4096) + bias    becomes    %2 = gemm(batch < 8, depth < 512)
                                             %1 = map(%2[0] + %2[1] + … + %2[7] + bias)
"""

from __future__ import annotations

import dataclasses
from functools import partial, reduce

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import ColumnRange, Contraction, Job, Map, Store, substituted
from ov_mlir_ext.compiler.ir.scalar import PRODUCTS, arithmetic
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import axes, binding, flatten
from ov_mlir_ext.program.symbolic import ceil_divide, expr, variable

_TILE = 64
_STEP = 128  # a part is a whole number of any tiling's steps
_SHALLOWEST_PART = 512
_FEWEST_PARTS, _MOST_PARTS = 6, 16  # with fewer, small tiles that split their own depth are as fast


def split_depth(function: Function, options: Options) -> None:
    fixed, jobs = function.fixed_tensors(), []
    for job in function.jobs:
        gemm = job.computation
        if isinstance(gemm, Contraction) and job.result not in fixed and (parts := _parts(gemm, options.target)):
            first, job = _split(job, gemm, parts)  # noqa: PLW2901
            function.storage[first.result] = DType.F32
            jobs.append(first)
        jobs.append(job)
    function.jobs = jobs


def _parts(gemm: Contraction, target: Target) -> int | None:
    if not target.splits_depth or gemm.is_gemv or gemm.operand_type is DType.F32:
        return None
    across = ceil_divide(gemm.column.extent * len(gemm.rights), _TILE)
    tiles = (gemm.batch.extent * ceil_divide(gemm.row.extent, _TILE) * across).constant
    depth = gemm.depth.extent.constant
    if not (tiles and depth) or len(gemm.ranges) > 1 or len(gemm.ranges[0].stores) > 1:
        return None
    most = min(target.compute_units // tiles, depth // _SHALLOWEST_PART, _MOST_PARTS)
    return next((n for n in range(most, _FEWEST_PARTS - 1, -1) if depth % (n * _STEP) == 0), None)


def _split(job: Job, gemm: Contraction, parts: int) -> tuple[Job, Job]:
    shape = (gemm.batch.extent, gemm.row.extent, gemm.column.extent)
    sums = Tensor((expr(len(gemm.rights)), shape[0] * parts, *shape[1:]), DType.F32, origin=job.origins[0])
    batch, depth = variable("batch", shape[0] * parts), variable("depth", gemm.depth.extent // parts)
    place = binding([gemm.batch, gemm.depth], [batch // parts, batch % parts * depth.extent + depth])
    offsets = (flatten([expr(n), batch, gemm.row, gemm.column], sums.shape) for n in range(len(gemm.rights)))
    whole = ColumnRange(0, gemm.column, tuple(map(Store, PRODUCTS, offsets)))
    in_parts = dataclasses.replace(substituted(gemm, place), batch=batch, depth=depth, ranges=(whole,))

    own = axes(shape)
    store = substituted(gemm.ranges[0].stores[0], binding([gemm.batch, gemm.row, gemm.ranges[0].column], own))
    value = store.value
    for n, product in enumerate(PRODUCTS[: len(gemm.rights)]):
        terms = (sums.load([expr(n), own[0] * parts + part, *own[1:]]) for part in range(parts))
        value = value.replace(product, reduce(partial(arithmetic, "arith.addf"), terms))
    added = dataclasses.replace(job, computation=Map(shape, Store(value, store.offset)))
    return Job(in_parts, sums, job.origins, job.only_if), added
