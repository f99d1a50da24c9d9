"""Cheaper formulas for patterns that appear only after fusion."""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.scalar import Scalar, arithmetic, constant, node
from ov_mlir_ext.program.dtypes import DType

_FLOAT_LESS = 4  # arith.cmpf's predicate
_ROUNDER = 2.0**23  # from here on, floats are whole numbers
# A minimax fit of log2(erfc(t)) / t, lowest power first. It gives erfc within 2e-8, and falls for every t above 0.
_ERFC_EXPONENT = (
    -1.62790859,
    -0.918416367,
    -0.14848174,
    0.0282539546,
    -7.74938231e-4,
    -1.4892576e-3,
    4.45452994e-4,
    -4.5352292e-5,
)


def cheaper(value: Scalar) -> Scalar:
    if value.op == "arith.addf":
        for term, other in (value.operands, value.operands[::-1]):
            if term.op == "math.erf" and other.unwidened.number == 1:
                return _one_plus_erf(term.operands[0])
    if value.op == "arith.fptoui" and value.dtype is DType.I8 and (level := _rounded_level(value.operands[0])):
        return node("arith.trunci", DType.I8, [node("arith.bitcast", DType.I32, [level])])
    if value.op == "arith.uitofp" and value.dtype is DType.F32 and value.operands[0].op == "arith.trunci":
        bits, large = value.operands[0].operands[0], constant(_ROUNDER, DType.F32)
        if bits.op == "arith.bitcast" and _is_level(bits.operands[0]):
            return arithmetic("arith.subf", bits.operands[0], large)
    return value


def _limited(value: Scalar) -> Scalar | None:
    """The value inside a clamp, if the limits are whole numbers that fit a byte."""
    if value.op != "arith.minnumf" or value.operands[0].op != "arith.maxnumf":
        return None
    raised, high = value.operands
    return raised.operands[0] if raised.operands[1].number == 0 and high.number in range(256) else None


def _rounded_level(value: Scalar) -> Scalar | None:
    """FakeQuantize's level, in the last bits of a float. GPUs round and convert at an eighth of the rate of a sum."""
    rounded = _limited(value)
    if rounded is None or rounded.op != "math.roundeven" or value.dtype is not DType.F32:
        return None
    raised, high = value.operands
    clamped = value.with_parts([raised.with_parts([rounded.operands[0], raised.operands[1]]), high])
    return arithmetic("arith.addf", clamped, constant(_ROUNDER, DType.F32))


def _is_level(value: Scalar) -> bool:
    return value.op == "arith.addf" and value.operands[1].number == _ROUNDER and _limited(value.operands[0]) is not None


def _one_plus_erf(x: Scalar) -> Scalar:
    """1 + erf(x), as GELU has it.

    Adding 1 hides erf's error near 0, so one polynomial will do where erf needs two branches.
    """
    size = arithmetic("math.absf", x)
    exponent, *lower = (constant(k, DType.F32) for k in reversed(_ERFC_EXPONENT))
    for coefficient in lower:
        exponent = arithmetic("multiply_add", exponent, size, coefficient)
    tail = arithmetic("math.exp2", arithmetic("arith.mulf", size, exponent))
    is_negative = node("arith.cmpf", DType.BOOL, [x, constant(0, DType.F32)], detail=_FLOAT_LESS)
    return arithmetic("arith.select", is_negative, tail, arithmetic("arith.subf", constant(2, DType.F32), tail))
