"""Finds the results that may leave f16's range when they are stored."""

from __future__ import annotations

import math

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Attention, Job, Map, RowReduction, Window
from ov_mlir_ext.compiler.ir.scalar import PRODUCT, Scalar
from ov_mlir_ext.program.dtypes import DType

_EXTREMES = {f"arith.{name}f" for name in ("maximum", "minimum", "maxnum", "minnum")}


def results_to_watch(function: Function) -> set[Tensor]:
    """The jobs' results that are f16 by our choice, unless they only pick or average values that are f16 already."""
    rounded = {result for job in function.jobs for result in job.results if function.is_rounded_to_f16(result)}
    return rounded - {job.result for job in function.jobs if job.result in rounded and _stays_in_range(job, function)}


def _stays_in_range(job: Job, function: Function) -> bool:
    kernel = job.computation
    if isinstance(kernel, Attention):
        is_a_mean = kernel.store.value is PRODUCT and kernel.sink.number == -math.inf
        return is_a_mean and kernel.operand_type is DType.F16
    if isinstance(kernel, Map | RowReduction | Window):
        return all(_only_picks(part, function) for part in kernel.store.value.walk())
    return False


def _only_picks(part: Scalar, function: Function) -> bool:
    if part.op == "load":
        return function.storage[part.detail] is DType.F16
    if part.op == "constant":
        return part.number in (0, math.inf, -math.inf)
    return part.op in ("choose", "arith.extf", *_EXTREMES) or (part.op == "reduce" and part.detail in _EXTREMES)
