"""Repacks a GEMM's weights at load time, into the order in which the target reads them.

    weights[column, depth]    becomes    packed[column // width, depth, column % width]

The CPU target has such panels along the columns, and the Intel targets along the depth. NVIDIA's need none.
"""

from __future__ import annotations

import dataclasses

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Contraction, Job, plain_map
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import axes, binding
from ov_mlir_ext.program.symbolic import ONE, ZERO, expr


def pack_weights(function: Function, options: Options) -> None:
    target, storage = options.target, function.storage
    if target.weight_panels is None:
        return
    fixed, shared = function.fixed_tensors(), function.shared_weights(options.shared)
    direction, width = target.weight_panels
    packed: dict[Scalar, Tensor] = {}
    result: list[Job] = []

    def in_panels(right: Scalar, gemm: Contraction, origins: tuple[str, ...]) -> Scalar:
        load, (along, across) = right.unwidened, (gemm.depth, gemm.column)[:: 1 if direction == "depth" else -1]
        is_weight = load.op == "load" and load.detail in fixed and load.detail not in shared
        is_static = all(s.extent and s.extent.constant for s in load.symbols | along.symbols | across.symbols)
        if not (is_weight and is_static) or along.extent % width is not ZERO:
            return right
        if load not in packed:
            shape = (along.extent // width, across.extent, expr(width))
            panel, line, position = axes(shape)
            body = load.substitute(binding([along, across], [panel * width + position, line]))
            packed[load] = Tensor(shape, load.dtype, body, origins[0])
            storage[packed[load]] = storage[load.detail]
            result.append(Job(plain_map(packed[load]), packed[load], origins[:1]))
        return packed[load].load([along // width, across, along % width])

    for job in function.jobs:
        gemm = job.computation
        if (
            isinstance(gemm, Contraction)
            and gemm.batch.extent is ONE
            and (gemm.operand_type is DType.F32) == target.is_serial
        ):
            gemm = dataclasses.replace(gemm, rights=tuple(in_panels(right, gemm, job.origins) for right in gemm.rights))
        result.append(dataclasses.replace(job, computation=gemm))
    function.jobs = result
