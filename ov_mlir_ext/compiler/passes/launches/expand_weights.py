"""Dequantises a GEMM's weights into scratch memory first, where it has many rows, as in a long prompt.

    %1 = x @ (codes * scales)    becomes    %2: f16 = codes * scales, in each call
                                            %1 = x @ %2

The tiled GEMM dequantises each weight again for each tile of rows, and can't copy it asynchronously. With a dynamic
number of rows, that kernel remains for the short calls.
"""

from __future__ import annotations

import dataclasses

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Contraction, Job, plain_map, with_rows
from ov_mlir_ext.compiler.ir.scalar import Scalar, node
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import axes, binding
from ov_mlir_ext.program.symbolic import ZERO, less, maximum, minimum

_MOST_EXPANDED = 2**27  # weights. A language model's last layer would take a gigabyte of scratch memory.


def expand_weights(function: Function, options: Options) -> None:
    most = options.target.most_rows_to_dequantise
    if most is None or options.inside_plugin:
        return
    fixed, jobs = function.fixed_tensors(), []
    for job in function.jobs:
        gemm = job.computation
        if not isinstance(gemm, Contraction) or job.result in fixed or not _has_compressed_weights(gemm, fixed):
            jobs.append(job)
            continue
        rows = gemm.row.extent
        is_short, is_long = less(rows, most + 1), less(most, rows)
        if is_short is not ZERO:
            short = with_rows(gemm, minimum(rows, most))
            jobs.append(dataclasses.replace(job, computation=short, only_if=job.only_if * is_short))
        if is_long is not ZERO:
            only_if, copies = job.only_if * is_long, [_expanded(gemm, x, job.origins[0]) for x in gemm.rights]
            function.storage |= dict.fromkeys(copies, gemm.operand_type)
            jobs += [Job(plain_map(copy), copy, job.origins[:1], only_if, is_repeated=True) for copy in copies]
            loads = (copy.load([gemm.column, gemm.depth]) for copy in copies)
            rights = tuple(x if x.dtype is DType.F32 else node("arith.extf", DType.F32, [x]) for x in loads)
            long = with_rows(dataclasses.replace(gemm, rights=rights), maximum(rows, most + 1))
            jobs.append(dataclasses.replace(job, computation=long, only_if=only_if))
    function.jobs = jobs


def _has_compressed_weights(gemm: Contraction, fixed: set[Tensor]) -> bool:
    loads, count = [x for right in gemm.rights for x in right.find("load")], gemm.column.extent * gemm.depth.extent
    if gemm.operand_type not in (DType.F16, DType.BF16) or not 0 < (count.constant or 0) <= _MOST_EXPANDED:
        return False
    are_one_matrix = all(right.symbols <= (gemm.column + gemm.depth).symbols for right in gemm.rights)
    return are_one_matrix and all(x.detail in fixed for x in loads) and any(not x.dtype.is_float for x in loads)


def _expanded(gemm: Contraction, weights: Scalar, origin: str) -> Tensor:
    shape = (gemm.column.extent, gemm.depth.extent)
    body = weights.unwidened.substitute(binding([gemm.column, gemm.depth], axes(shape)))
    return Tensor(shape, body.dtype, body, origin)
