"""Copies a GEMM's operands into lines of whole vectors, where an odd or dynamic length leaves them unaligned.

    %1 = x[row, depth < 1001] @ w[column, depth]    becomes    %2[row, depth < 1008] = x, and then zeros
                                                               %3[column, depth < 1008] = w, and then zeros, once
                                                               %1 = %2 @ %3

Each element is then loaded singly just once, by the copy, and every tile that needs it takes it in a vector.
"""

from __future__ import annotations

import dataclasses

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Contraction, Job, plain_map
from ov_mlir_ext.compiler.ir.runs import WIDEST_RUN, is_aligned_along
from ov_mlir_ext.compiler.ir.scalar import Scalar, choose, constant, node
from ov_mlir_ext.compiler.ir.views import offset_of
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.shapes import axes, binding
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, less, product, variable

_LEAST_REUSE = 256  # products that an element takes part in. With fewer, about one tile reads it.
_SHALLOWEST = 64


def pad_operands(function: Function, options: Options) -> None:
    if options.target.is_serial:
        return
    padding = _Padding(function, options)
    for job in function.jobs:
        padding.visit(job)
    function.jobs = padding.jobs


def _in_vectors(operand: Scalar, along: Expr) -> bool:
    return operand.unwidened.op == "load" and is_aligned_along(offset_of(operand.unwidened), along, WIDEST_RUN)


class _Padding:
    """Collects the new list of jobs, with each copy right before its first reader."""

    def __init__(self, function: Function, options: Options) -> None:
        self.jobs: list[Job] = []
        self._function, self._options, self._fixed = function, options, function.fixed_tensors()
        self._shared = function.shared_weights(options.shared)
        self._copies: dict[tuple[Scalar, Expr], Tensor] = {}

    def visit(self, job: Job) -> None:
        gemm = job.computation
        if isinstance(gemm, Contraction) and job.result not in self._fixed and not gemm.left.find("reduce"):
            job = dataclasses.replace(job, computation=self._padded(gemm, job))
        self.jobs.append(job)

    def _padded(self, gemm: Contraction, job: Job) -> Contraction:
        sides = [(gemm.left, gemm.row, gemm.column), *((right, gemm.column, gemm.row) for right in gemm.rights)]
        copied = [self._deserves_a_copy(gemm, *side) for side in sides]
        if not any(copied) or gemm.depth.extent.bounds[1] < _SHALLOWEST:
            return gemm
        depth, operands = variable("depth", ceil_divide(gemm.depth.extent, WIDEST_RUN) * WIDEST_RUN), []
        for (operand, outer, _), is_copied in zip(sides, copied, strict=True):
            element = operand.unwidened.substitute(binding([gemm.depth], [depth]))
            element = choose(less(depth, gemm.depth.extent), element, constant(0, element.dtype))
            if is_copied:
                element = self._copy(
                    element, [gemm.batch if operand.depends_on(gemm.batch) else ZERO, outer, depth], job
                )
            operands.append(element if element.dtype is operand.dtype else node("arith.extf", operand.dtype, [element]))
        return dataclasses.replace(gemm, depth=depth, left=operands[0], rights=tuple(operands[1:]))

    def _deserves_a_copy(self, gemm: Contraction, operand: Scalar, outer: Expr, other: Expr) -> bool:
        """Whether padding the operand pays.

        It doesn't for a convolution's windows, whose copy would be several times as large as their image.
        """
        load = operand.unwidened
        if (
            load.op != "load"
            or load.detail in self._shared
            or _in_vectors(load, gemm.depth)
            or _in_vectors(load, outer)
        ):
            return False
        elements = product(v.extent for v in (gemm.batch, outer, gemm.depth) if load.depends_on(v))
        if less(elements, load.detail.elements + 1) is not ONE:
            return False
        return load.detail in self._fixed or (not gemm.is_gemv and other.extent.bounds[1] >= _LEAST_REUSE)

    def _copy(self, element: Scalar, variables: list[Expr], job: Job) -> Scalar:
        shape, (load,) = tuple(v.extent for v in variables), element.find("load")
        body = element.substitute(binding(variables, axes(shape)))
        only_if = ONE if load.detail in self._fixed else job.only_if
        if (body, only_if) not in self._copies:
            copy = self._copies[body, only_if] = Tensor(shape, body.dtype, body, job.origins[0])
            self._function.storage[copy] = self._function.storage[load.detail]
            self.jobs.append(Job(plain_map(copy), copy, job.origins[:1], only_if))
        return self._copies[body, only_if].load(variables)
