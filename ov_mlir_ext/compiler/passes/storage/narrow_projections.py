"""Stores a projection in 16 bits if its reader rounds to 16 bits anyway, such as a key before its norm.

    %1: f32 = x @ weights + bias          %1 is stored as f16 too
    %2: f32, stored as f16 = norm(%1)

That halves the traffic between the two kernels. A GEMM whose epilogue adds a residual stream keeps f32.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.kernels import (
    Contraction,
    Map,
    RowReduction,
)
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType


def narrow_projections(function: Function, options: Options) -> None:
    narrow, storage = options.narrow_type, function.storage
    if narrow is None or options.activation_scale:  # a scaled model's projections may not fit f16
        return
    keeping_their_type, fixed = function.ports() | function.exact, function.fixed_tensors()
    readers = (job for job in function.jobs if isinstance(job.computation, Map | RowReduction))
    feeds_an_operand = {source for job in readers if storage[job.result] is narrow for source in job.sources}
    for job in function.jobs:
        gemm = job.computation
        if isinstance(gemm, Contraction) and job.result in feeds_an_operand and job.result not in keeping_their_type:
            epilogues = (store.value for part in gemm.ranges for store in part.stores)
            reads_only_weights = all(load.detail in fixed for value in epilogues for load in value.find("load"))
            if reads_only_weights and gemm.operand_type is narrow and storage[job.result] is DType.F32:
                storage[job.result] = narrow
