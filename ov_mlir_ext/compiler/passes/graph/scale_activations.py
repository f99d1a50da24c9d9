"""Keeps large activations within f16's range, for models that come with an ACTIVATIONS_SCALE_FACTOR.

    y = x @ weights    becomes    y = ((x / scale) @ weights) * scale

Only `x / scale` is then stored as f16. The division fuses into the kernel that computes x, and the multiplication
into the GEMM's epilogue, so neither costs a launch.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.products import as_product
from ov_mlir_ext.compiler.ir.scalar import Scalar, constant, node
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType


def scale_activations(function: Function, options: Options) -> None:
    if not (scale := options.activation_scale):
        return
    fixed, scaled = set(function.constants), dict[Tensor, Tensor]()
    for tensor in graph.in_order(function.outputs):
        if tensor.body is None:
            continue
        if fixed.issuperset(tensor.sources):
            fixed.add(tensor)
        elif product := as_product(tensor.body, tensor.axes):
            loads = (operand.unwidened for operand in (product.left, product.right))
            load = next((load for load in loads if load.op == "load" and load.detail not in fixed), None)
            if load is None or not (product.rows or product.columns):
                continue
            source = load.detail
            if source not in scaled:
                divided = _times(source.load(source.axes), 1 / scale)
                scaled[source] = Tensor(source.shape, DType.F32, divided, tensor.origin)
            body = tensor.body.replace(load, scaled[source].load(load.indices))
            sums = Tensor(tensor.shape, tensor.dtype, body, tensor.origin)
            tensor.redefine(_times(sums.load(sums.axes), scale))


def _times(value: Scalar, factor: float) -> Scalar:
    return node("arith.mulf", DType.F32, [value, constant(factor, DType.F32)])
