"""Expands the scalar ops that OpenCL lacks, or leaves undefined, into ones that it has."""

from __future__ import annotations

from collections.abc import Sequence

from ov_mlir_ext.compiler.ir.scalar import NOT_EQUAL, Scalar, arithmetic, constant, node, resize, signed_nibble
from ov_mlir_ext.compiler.ir.scalar_ops import MLIR_OPS
from ov_mlir_ext.program.dtypes import DType

WIDENINGS = {"arith.extui", "arith.extsi", "arith.uitofp", "arith.sitofp"}
SUPPORTED = {*MLIR_OPS, "arith.floordivsi", "arith.ceildivsi"}
_FINE_ON_BOOLEANS = {"arith.andi", "arith.ori", "arith.xori", "arith.select", "arith.index_cast", *WIDENINGS}
_EQUAL, _LESS = 0, 2


def _compare(predicate: int, value: Scalar, number: int) -> Scalar:
    return node("arith.cmpi", DType.BOOL, [value, constant(number, value.dtype)], detail=predicate)


def expand(op: str, dtype: DType, operands: Sequence[Scalar], predicate: int | None = None) -> Scalar:
    first = operands[0]
    if first.dtype is DType.I4:
        wide = node("nibble", DType.I32, [first])
        wide = signed_nibble(wide) if op in ("arith.extsi", "arith.sitofp") else wide
        return node("arith.sitofp", dtype, [wide]) if dtype.is_float else resize(wide, dtype)
    if first.dtype is DType.BOOL and op not in _FINE_ON_BOOLEANS:
        wide_operands = [node("arith.extsi", DType.I8, [operand]) for operand in operands]
        if predicate is not None:
            return node(op, dtype, wide_operands, detail=predicate)
        return expand("arith.trunci", dtype, [expand(op, DType.I8, wide_operands)])
    if dtype is DType.BOOL and op in ("arith.trunci", "arith.index_cast"):
        return _compare(NOT_EQUAL, arithmetic("arith.andi", first, constant(1, first.dtype)), 0)
    if op in ("arith.floordivsi", "arith.ceildivsi"):
        return _rounded_quotient(*operands, down=op == "arith.floordivsi")
    if op in ("arith.divsi", "arith.remsi", "arith.divui", "arith.remui"):
        return arithmetic(op, first, _safe_divisor(*operands, signed=op.endswith("si")))
    if op == "math.powf" and operands[1].number == 2:
        return arithmetic("arith.mulf", first, first)
    return node(op, dtype, operands, detail=predicate)


def _safe_divisor(a: Scalar, b: Scalar, *, signed: bool) -> Scalar:
    """The divisor, or 1 where the division would overflow or be by zero.

    A CPU device would stop the whole process on those.
    """
    if b.number not in (None, 0, -1):
        return b
    traps = _compare(_EQUAL, b, 0)
    if signed:
        overflows = arithmetic("arith.andi", _compare(_EQUAL, b, -1), _compare(_EQUAL, a, -(2 ** (a.dtype.bits - 1))))
        traps = arithmetic("arith.ori", traps, overflows)
    return arithmetic("arith.select", traps, constant(1, b.dtype), b)


def _rounded_quotient(a: Scalar, b: Scalar, *, down: bool) -> Scalar:
    quotient, remainder = (expand(op, a.dtype, [a, b]) for op in ("arith.divsi", "arith.remsi"))
    is_negative = _compare(_LESS, arithmetic("arith.xori", a, b), 0)
    steps = [constant(step, a.dtype) for step in ((-1, 0) if down else (0, 1))]
    stepped = arithmetic("arith.addi", quotient, arithmetic("arith.select", is_negative, *steps))
    return arithmetic("arith.select", _compare(_EQUAL, remainder, 0), quotient, stepped)
