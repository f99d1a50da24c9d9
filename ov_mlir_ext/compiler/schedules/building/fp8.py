"""Decodes 8-bit floats. Their bits, moved up, are an f16's, which has their subnormals too."""

from __future__ import annotations

from ov_mlir_ext.compiler.schedules.building.builder import Builder
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.program.dtypes import DType

_SIGN, _SIZE = 0x80, 0x7F
_E4M3_REBIAS = 2.0 ** (15 - 7)


def decoded(b: Builder, op: str, codes: Val) -> Val:
    def apply(name: str, value: Val, other: Val | int) -> Val:
        return b.arithmetic(f"arith.{name}", value, b.number(other, DType.I32) if isinstance(other, int) else other)

    def as_f16(bits: Val) -> Val:
        narrow = b.arithmetic("arith.trunci", bits, dtype=DType.I16)
        return b.convert_float(b.arithmetic("arith.bitcast", narrow, dtype=DType.F16), DType.F32)

    wide = b.arithmetic("arith.extui", codes, dtype=DType.I32)
    if op == "from_e5m2":
        return as_f16(apply("shli", wide, 8))
    size = apply("andi", wide, _SIZE)
    is_nan = apply("andi", apply("addi", size, 1), _SIGN)  # only all ones carry, into f16's fifth exponent bit
    sign = apply("shli", apply("andi", wide, _SIGN), 8)
    return as_f16(apply("ori", sign, apply("shli", apply("ori", size, is_nan), 7))) * _E4M3_REBIAS
