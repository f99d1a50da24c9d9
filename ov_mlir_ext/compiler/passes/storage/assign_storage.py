"""Chooses the type in which each tensor lies in memory. Later passes may narrow it.

Ports have the types that the host gives them. Other tensors keep their declared type, except that a narrow float is
stored as f32 if it is a bare sum, which could overflow, or if the options ask for f32's precision or range.
A state that matrix products read, such as a KV cache, is stored in the caches' type.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.flow import matrix_operands
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.kernels import RowReduction, Window
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType


def assign_storage(function: Function, options: Options) -> None:
    fixed, needs_f32 = function.fixed_tensors(), options.precision == "f32" or options.activation_scale is not None
    storage = {tensor: tensor.dtype for tensor in [*function.inputs, *function.constants]}
    for job in function.jobs:
        tensor = job.result
        is_reduction = tensor.body is not None and tensor.body.op == "reduce"
        keeps_f32 = (is_reduction and isinstance(job.computation, RowReduction | Window)) or (
            needs_f32 and tensor not in fixed
        )
        storage[tensor] = DType.F32 if tensor.dtype.is_float and keeps_f32 else tensor.dtype
    storage = {tensor: DType.I64 if dtype is DType.INDEX else dtype for tensor, dtype in storage.items()}
    storage |= {job.result: DType.I32 for job in function.jobs if job.result.dtype is DType.I4}
    storage |= zip(function.inputs, options.input_types or [t.dtype for t in function.inputs], strict=True)
    storage |= zip(function.outputs, options.output_types or [t.dtype for t in function.outputs], strict=True)
    function.storage = storage
    usual = None if needs_f32 else options.narrow_type
    if cache_type := options.cache_type if options.cache_type and options.cache_type.is_float else usual:
        _narrow_states(function, options, cache_type)


def _narrow_states(function: Function, options: Options, narrow: DType) -> None:
    """Narrows the states that products read, except those that each call replaces, where rounding would build up."""
    operands = (operand for job in function.jobs for operand in matrix_operands(job))
    multiplied = {operand.unwidened.detail for operand in operands if operand.unwidened.op == "load"}
    for state in options.states:
        if state.argument is None or (state.result is not None and state.argument not in function.appends):
            continue
        tensors = [function.inputs[state.argument], *([] if state.result is None else [function.outputs[state.result]])]
        if tensors[0].dtype is DType.F32 and not multiplied.isdisjoint(tensors) and function.exact.isdisjoint(tensors):
            function.storage |= dict.fromkeys(tensors, narrow)
