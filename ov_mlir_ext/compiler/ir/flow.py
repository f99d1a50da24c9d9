"""Follows values from kernel to kernel along elementwise work and reductions, up to the matrix products."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Contraction, Job, products_in, scalars_of
from ov_mlir_ext.compiler.ir.scalar import Scalar


def matrix_operands(job: Job) -> list[Scalar]:
    """The formulas that a matrix unit may multiply in 16 bits."""
    deep = (x for x in products_in(job.computation) if not (isinstance(x, Contraction) and x.is_shallow))
    return [operand for kernel in deep for operand in kernel.operands]


def other_formulas(job: Job) -> list[Scalar]:
    """The formulas that are computed in f32, whatever the precision."""
    operands = matrix_operands(job)
    return [value for value in scalars_of(job.computation) if value not in operands]


def floats_in(values: Iterable[Scalar]) -> Iterator[Tensor]:
    """The float tensors that these formulas load."""
    return (load.detail for value in values for load in value.find("load") if load.dtype.is_float)


def bound_for_products(jobs: list[Job]) -> set[Tensor]:
    """The matrix operands, and the tensors that those are computed from with no matrix product in between."""
    found: set[Tensor] = set()
    for job in reversed(jobs):
        found.update(floats_in(matrix_operands(job)))
        if job.result in found or not job.result.dtype.is_float:  # quantised levels are operands too
            found.update(floats_in(other_formulas(job)))
    return found
