"""Chooses the type that each GEMM and attention multiplies in, and gets its operands stored in that type.

    %1: f32 = gelu(…)                 %1: f32, stored as f16 = gelu(…)
    %2 = %1 @ %0             becomes  %3: f32, stored as f16 = copy of the input %0
                                      %2 = %1 @ %3, with f16 operands

Matrix units take 16-bit operands, and the fastest way into shared memory is an asynchronous copy, which can't convert.
So a tensor that one of our kernels writes is simply written narrow. A port's type can't change, so it gets a copy if
that pays, and so does an exact tensor. Masks and residual streams are no operands, and keep their range.
"""

from __future__ import annotations

import dataclasses
from functools import partial

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import (
    MOST_GEMV_ROWS,
    Attention,
    Choice,
    Computation,
    Contraction,
    Job,
    plain_map,
)
from ov_mlir_ext.compiler.ir.recurrences import Recurrence
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.ir.views import guarded_load
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.targets import Tiling
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ONE, Expr

# With fewer rows than this, a kernel reads its other operand about once, so converting it first only adds a pass.
_FEWEST_ROWS_WORTH_A_COPY = 256


def narrow_operands(function: Function, options: Options) -> None:
    narrowing = _Narrowing(function, options)
    for job in function.jobs:
        is_exact = job.result in function.exact_products
        computation = job.computation if is_exact else narrowing.visit(job.computation, job, job.only_if)
        narrowing.jobs.append(dataclasses.replace(job, computation=computation))
    function.jobs = narrowing.jobs


class _Narrowing:
    """Collects the new list of jobs, with each copy right before its first reader."""

    def __init__(self, function: Function, options: Options) -> None:
        self.jobs: list[Job] = []
        self._options, self._storage = options, function.storage
        self._keeping_their_type, self._fixed = function.ports() | function.exact, function.fixed_tensors()
        self._shared_weights = function.shared_weights(options.shared)
        self._copies: dict[tuple[Tensor, DType, Expr], Tensor] = {}

    def visit(self, kernel: Computation, job: Job, only_if: Expr) -> Computation:
        """Gives a kernel's operands the type that it multiplies in.

        `only_if` is the condition on the sizes under which `kernel` runs.
        """
        narrow, tilings = partial(self._narrowed, job=job, only_if=only_if), self._options.target.matrix_tilings
        if isinstance(kernel, Choice):
            return dataclasses.replace(kernel, then=self.visit(kernel.then, job, only_if * kernel.condition))
        if isinstance(kernel, Recurrence):
            return dataclasses.replace(kernel, may_round=self._options.narrow_type is not None)
        if isinstance(kernel, Contraction) and kernel.operand_type is not DType.I8:
            dtype = self._operand_type(kernel, tilings.contraction)
            if dtype is not DType.F32:
                rows, columns = kernel.row.extent.bounds[1], kernel.column.extent.bounds[1]
                left = narrow(kernel.left, dtype, columns if rows > MOST_GEMV_ROWS else 0)
                rights = tuple(narrow(right, dtype, rows) for right in kernel.rights)
                return dataclasses.replace(kernel, left=left, rights=rights, operand_type=dtype)
        elif isinstance(kernel, Attention):
            dtype = self._operand_type(kernel, tilings.attention)
            if dtype is not DType.F32:
                reuse = 0 if kernel.split or kernel.sequences else kernel.row.extent.bounds[1]
                key, value = (narrow(operand, dtype, reuse) for operand in (kernel.key, kernel.value))
                # Each query is read once, so it never gets a copy.
                is_ours = (
                    kernel.query.unwidened.op == "load"
                    and kernel.query.unwidened.detail not in self._keeping_their_type
                )
                query = narrow(kernel.query, dtype, 1) if is_ours else kernel.query
                return dataclasses.replace(kernel, query=query, key=key, value=value, operand_type=dtype)
        return kernel

    def _narrowed(self, operand: Scalar, dtype: DType, reuse: float, job: Job, only_if: Expr) -> Scalar:
        """The operand, read from memory of this type where that pays.

        `reuse` is how many products an element of the operand may take part in.
        """
        (_, load), storage = guarded_load(operand) or (ONE, None), self._storage
        if load is None or storage[load.detail] is dtype:
            return operand
        source: Tensor = load.detail
        if source not in self._keeping_their_type and storage[source] is DType.F32:
            storage[source] = dtype
            return operand
        is_weight = source in self._fixed  # its copy is made once, at load time
        if source in self._shared_weights or (not is_weight and reuse < _FEWEST_ROWS_WORTH_A_COPY):
            return operand
        condition = ONE if is_weight else only_if
        if (key := (source, dtype, condition)) not in self._copies:
            copy = self._copies[key] = source.copy()
            storage[copy] = dtype
            self.jobs.append(Job(plain_map(copy), copy, job.origins[:1], only_if=condition))
        copied = self._copies[key].load(load.indices)
        return copied if operand.unwidened is load else operand.replace(load, copied)

    def _operand_type(self, kernel: Contraction | Attention, tilings: tuple[Tiling, ...]) -> DType:
        """The type that the kernel multiplies in. f32 means that the kernel doesn't use a matrix unit."""
        declared, supported = {x.unwidened.dtype for x in kernel.operands}, self._options.target.matrix_types
        if self._options.precision == "f32" or not tilings:
            return DType.F32
        if len(declared) == 1 and declared <= set(supported):
            return declared.pop()
        allowed = None if isinstance(kernel, Contraction) and kernel.is_shallow else self._options.narrow_type
        return allowed if allowed and allowed in supported else DType.F32
