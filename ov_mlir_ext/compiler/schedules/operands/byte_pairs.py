"""Shows an int8 or fp8 GEMM to the tiled schedule as one of half the depth, whose 16-bit elements are pairs of bytes.

Matrix units lay out 32 bytes of depth just as they lay out 16 halves. So only the instruction differs.
"""

from __future__ import annotations

from dataclasses import replace

from ov_mlir_ext.compiler.ir.kernels import Argument, Contraction
from ov_mlir_ext.compiler.ir.scalar import Scalar, choose, constant, node
from ov_mlir_ext.compiler.ir.scalar_ops import BYTE_TYPES
from ov_mlir_ext.compiler.ir.views import as_bytes, guarded_load
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import variable


def in_byte_pairs(b: KernelBuilder, kernel: Contraction) -> tuple[Contraction, str]:
    """The GEMM over pairs of bytes, and the name of its left operand's type, such as "u8"."""
    depth = variable("pair", kernel.depth.extent // 2)

    def paired(operand: Scalar) -> tuple[Scalar, str]:
        found = as_bytes(at(operand, [kernel.depth], [2 * depth]))
        assert found is not None
        guard, load = guarded_load(found[0]) or (depth, found[0])
        halves = Argument(b.view_input(load.detail.position, DType.F16), DType.F16)
        pair = node("load", DType.F16, indices=[load.indices[0] // 2], detail=halves)
        return choose(guard, pair, constant(0, DType.F16)), found[1]

    (left, conversion), rights = paired(kernel.left), tuple(paired(right)[0] for right in kernel.rights)
    return replace(kernel, depth=depth, left=left, rights=rights), BYTE_TYPES[conversion]
