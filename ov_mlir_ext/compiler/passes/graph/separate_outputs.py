"""Gives each output a buffer that no other port has, by copying an input or a tensor that is returned twice.

return %0, %1, %1    becomes    return copy(%0), %1, copy(%1)
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.options import Options


def separate_outputs(function: Function, options: Options) -> None:
    for n, tensor in enumerate(function.outputs):
        if tensor.body is None or tensor in function.outputs[:n]:
            function.outputs[n] = _duplicate(tensor)


def _duplicate(tensor: Tensor) -> Tensor:
    """A constant is filled in again, so that the zeros of a model's states don't wait for one another."""
    is_constant = tensor.body is not None and tensor.body.op == "constant"
    return Tensor(tensor.shape, tensor.dtype, tensor.body, tensor.origin) if is_constant else tensor.copy()
