"""Puts bf16 wherever f16 was our choice, for a model whose values have left f16's range.

    %1: f32, stored as f16 = relu(…)     becomes    %1: f32, stored as bf16 = relu(…)
    %2 = %1 @ %0, in f16                            %2 = %1 @ %0, in bf16, and the weights %0 are bf16 too

It runs last, so the program keeps its buffers. A loaded model then only has to convert its weights and states.
"""

from __future__ import annotations

import dataclasses
from functools import partial

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Attention, Choice, Computation, Contraction, HorizontalFusion, products_in
from ov_mlir_ext.compiler.ir.views import guarded_load
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.f16_range import F16Range


def widen_range(function: Function, options: Options) -> None:
    if options.f16_range is not F16Range.WIDENED:
        return
    storage, widened = function.storage, set(filter(function.is_rounded_to_f16, function.storage))
    weights = function.fixed_tensors() - function.shared_weights(options.shared)
    weights |= {job.result for job in function.jobs if job.is_repeated}
    for kernel in (kernel for job in function.jobs for kernel in products_in(job.computation) if _is_ours(kernel)):
        loaded: list[Tensor] = [found[1].detail for found in map(guarded_load, kernel.operands) if found]
        widened.update(tensor for tensor in loaded if tensor in weights and storage[tensor] is DType.F16)
    storage |= dict.fromkeys(widened, DType.BF16)
    function.jobs = [dataclasses.replace(job, computation=_in_bf16(job.computation)) for job in function.jobs]


def _is_ours(kernel: Contraction | Attention) -> bool:
    """Whether it multiplies in f16, though the model doesn't declare that."""
    return kernel.operand_type is DType.F16 and any(x.unwidened.dtype is not DType.F16 for x in kernel.operands)


def _in_bf16(kernel: Computation) -> Computation:
    if isinstance(kernel, Choice):
        return Choice(kernel.condition, _in_bf16(kernel.then), _in_bf16(kernel.otherwise))
    if isinstance(kernel, HorizontalFusion) and any(map(_is_ours, products_in(kernel))):
        as_bf16 = partial(dataclasses.replace, operand_type=DType.BF16)
        return HorizontalFusion(tuple(as_bf16(x) if isinstance(x, Contraction) else x for x in kernel.parts))
    if isinstance(kernel, Contraction | Attention) and _is_ours(kernel):
        return dataclasses.replace(kernel, operand_type=DType.BF16)
    return kernel
