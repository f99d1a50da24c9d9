"""Clamps i64 results that leave through an i32 port, which is all that OpenVINO's plugins offer.

The plugins clamp wide constants and converted floats to i32, and let integer arithmetic wrap. Models rely on both:
INT64_MAX must stay "no limit", and a product may overflow before it is masked. So only a result that may hold such a
constant or float is clamped here. The store truncates the others.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.scalar import Scalar, arithmetic, constant
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType

_LEAST, _MOST = -(2**31), 2**31 - 1


def saturate_outputs(function: Function, options: Options) -> None:
    if not (output_types := options.output_types):
        return
    ports = function.interface
    wide = {tensor for tensor, port in zip(function.inputs, ports.inputs, strict=True) if port.packed}
    for tensor in graph.in_order(function.outputs):
        if tensor.dtype is not DType.I64:
            wide.discard(tensor)
        elif tensor.body and (any(map(_may_be_wide, tensor.body.walk())) or not wide.isdisjoint(tensor.sources)):
            wide.add(tensor)
    for n, (tensor, port, stored) in enumerate(zip(function.outputs, ports.outputs, output_types, strict=True)):
        if tensor in wide and stored is DType.I32:
            value = tensor.load(tensor.axes)
            if not port.unsigned:
                value = arithmetic("arith.maxsi", value, constant(_LEAST, DType.I64))
            value = arithmetic("arith.minui" if port.unsigned else "arith.minsi", value, constant(_MOST, DType.I64))
            function.outputs[n] = Tensor(tensor.shape, tensor.dtype, value, tensor.origin)


def _may_be_wide(value: Scalar) -> bool:
    is_converted_float = value.op in ("arith.fptosi", "arith.fptoui")
    return value.dtype is DType.I64 and (is_converted_float or not _LEAST <= (value.number or 0) <= _MOST)
