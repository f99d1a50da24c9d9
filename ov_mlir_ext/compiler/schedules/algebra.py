"""Cheaper formulas for patterns that appear only after fusion."""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.scalar import Scalar, arithmetic, constant, node
from ov_mlir_ext.program.dtypes import DType

_FLOAT_LESS = 4  # arith.cmpf's predicate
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
    return value


def _one_plus_erf(x: Scalar) -> Scalar:
    """GELU's factor. Adding 1 hides erf's error near 0, so one polynomial will do where erf needs two branches."""
    size = arithmetic("math.absf", x)
    exponent, *lower = (constant(k, DType.F32) for k in reversed(_ERFC_EXPONENT))
    for coefficient in lower:
        exponent = arithmetic("multiply_add", exponent, size, coefficient)
    tail = arithmetic("math.exp2", arithmetic("arith.mulf", size, exponent))
    is_negative = node("arith.cmpf", DType.BOOL, [x, constant(0, DType.F32)], detail=_FLOAT_LESS)
    return arithmetic("arith.select", is_negative, tail, arithmetic("arith.subf", constant(2, DType.F32), tail))
