"""Marks the tensors that 16 bits would spoil, so that later passes leave them in f32.

    %1 = convolution(…) + pixel positions      %1 is exact
    %2 = image[floor(%1)]

f16 has 11 bits, so from 1024 on it rounds a coordinate or a count to whole numbers. A tensor is exact if it becomes an
index, an angle or a side of a comparison, or if it is a running sum, comes from a recurrence or has positions added
to it. So is the factor by which a state decays, whose error would grow with each step.

A logarithm shows values that f16 rounds to 0, such as the quiet part of a mel spectrogram. So what leads up to one is
exact too, as far back as the operands of the last GEMM, which multiplies in f32.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

from ov_mlir_ext.compiler.ir.flow import floats_in, matrix_operands, other_formulas
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Contraction, Job, Lines, Map
from ov_mlir_ext.compiler.ir.recurrences import Recurrence
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.options import Options

_AMPLIFYING = {"arith.remf", *(f"math.{name}" for name in ("floor", "ceil", "trunc", "sin", "cos", "tan"))}
_BYTE = 8  # bits. Quantising to so few hides f16's rounding.
_LOGARITHMS = {"math.log", "math.log2", "math.log10"}
_KEEPING_SMALL = {"math.absf", "math.sqrt", "arith.mulf", "arith.extf", "retype", "choose", "reduce", "arith.minimumf"}
_RAISING = {"arith.addf", "arith.maximumf", "arith.maxnumf", "arith.select"}
_LEAST_FLOOR = 2**-14  # f16's least normal value. A floor above it hides the smaller ones.


def keep_digits(function: Function, options: Options) -> None:
    fixed, exact = function.fixed_tensors(), function.exact
    for job in function.jobs:
        if _holds_positions(job, fixed, exact):
            exact.add(job.result)
        if isinstance(job.computation, Recurrence):
            exact.update(_decays(job.computation) - fixed)
    amplified: set[Tensor] = set()
    for job in reversed(function.jobs):
        formulas = other_formulas(job)
        if job.result not in amplified and not isinstance(job.computation, Lines):
            formulas = [part for value in formulas for part in value.walk() if _amplifies(part, fixed)]
        amplified.update(floats_in(formulas))
    exact |= (amplified | _before_logarithms(function)) - function.constants


def _before_logarithms(function: Function) -> set[Tensor]:
    """The tensors whose small values reach a logarithm. This also finds the GEMMs that must multiply in f32."""
    found, operands = set[Tensor](), set[Tensor]()
    for job in reversed(function.jobs):
        formulas = other_formulas(job)
        arguments = [x.operands[0] for value in formulas for x in value.walk() if x.op in _LOGARITHMS]
        parts = [*_small_with(arguments + formulas * (job.result in found))]
        found.update(x.detail for x in parts if x.op == "load" and x.dtype.is_float)
        if isinstance(job.computation, Contraction) and any(x.op == "product" for x in parts):
            function.exact_products.add(job.result)
            operands.update(floats_in(matrix_operands(job)))
    return found | operands


def _small_with(values: Iterable[Scalar]) -> Iterator[Scalar]:
    """The parts that these values vanish with."""
    stack = [*values]
    seen = {*stack}
    while stack:
        yield (part := stack.pop())
        has_floor = any((x.unwidened.number or 0) >= _LEAST_FLOOR for x in part.operands)
        if part.op in _KEEPING_SMALL or (part.op in _RAISING and not has_floor):
            inner = part.operands
        else:
            inner = part.operands[:1] if part.op == "arith.divf" else ()
        stack += (operand for operand in inner if operand not in seen)
        seen.update(inner)


def _amplifies(value: Scalar, fixed: Container[Tensor]) -> bool:
    """Whether a small change in its operands can make a large one in its result."""
    if value.op == "arith.cmpf":  # activations compare with constants, and are continuous there
        return value.operands[0] is not value.operands[1] and all(_varies(x, fixed) for x in value.operands)
    is_integer = not value.dtype.is_float and value.dtype.bits > _BYTE
    return value.op in _AMPLIFYING or (is_integer and value.op in ("arith.fptosi", "arith.fptoui", "reduce"))


def _varies(value: Scalar, fixed: Container[Tensor]) -> bool:
    return any(x.op in ("index", "product") or (x.op == "load" and x.detail not in fixed) for x in value.walk())


def _holds_positions(job: Job, fixed: Container[Tensor], exact: Container[Tensor]) -> bool:
    kernel = job.computation
    if isinstance(kernel, Contraction):
        terms = (term for part in kernel.ranges for store in part.stores for term in _terms(store.value))
        return any(
            x.op == "load" and x.detail in fixed and x.depends_on(kernel.row) and job.result.is_image for x in terms
        )
    if isinstance(kernel, Map):
        return any(_is_count(x) or (x.op == "load" and x.detail in exact) for x in _terms(kernel.store.value))
    is_a_sum = isinstance(kernel, Lines) and kernel.op == "scan" and job.result.dtype.is_float
    return is_a_sum or isinstance(kernel, Recurrence)


def _decays(kernel: Recurrence) -> set[Tensor]:
    """The tensors that a state is multiplied by in each step, so that their rounding would build up."""
    new = kernel.stages[-len(kernel.states) :]
    products = (x.operands for part in new for x in part.value.find("arith.mulf"))
    factors = (x.unwidened for pair in products if any(x.op == "slot" for x in pair) for x in pair)
    return {factor.detail for factor in factors if factor.op == "load"}


def _is_count(value: Scalar) -> bool:
    source = value.operands[0] if value.op in ("arith.sitofp", "arith.uitofp") else None
    return source is not None and source.dtype.bits >= 32 and source.op in ("load", "arith.index_cast")


def _terms(value: Scalar) -> Iterator[Scalar]:
    """The parts that the value is a sum of, up to constant factors."""
    seen, stack = {value}, [value]
    while stack:
        part = stack.pop()
        is_scaled = part.op in ("arith.mulf", "arith.divf") and any(x.op == "constant" for x in part.operands)
        if is_scaled or part.op in ("arith.addf", "arith.subf", "arith.extf", "retype", "choose"):
            stack += (operand for operand in part.operands if operand not in seen)
            seen.update(part.operands)
        else:
            yield part
