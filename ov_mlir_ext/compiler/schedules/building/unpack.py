"""Dequantises vectors of 4-bit and 8-bit weights with one logic op each, in place of an int-to-float conversion.

GPUs convert integers at an eighth of their arithmetic rate, which would bound a compressed GEMV. But writing an integer
n into the mantissa of a suitable power of two p gives the float p + n. The subtraction of p then folds into that of the
zero point.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ov_mlir_ext.compiler.ir.runs import lane_of
from ov_mlir_ext.compiler.ir.scalar import Scalar, signed_nibble
from ov_mlir_ext.compiler.schedules.building.builder import Builder
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.program.dtypes import DType

_MANTISSA_BITS, _EXPONENT_BIAS, _HALF_WORD = 23, 127, 16


@dataclass(frozen=True)
class Fields:
    """A vector of packed integers of `bits` each. `source` gives their bytes, or for 4 bits the word that
    holds each.
    """

    source: Scalar
    bits: int
    is_signed: bool


def is_small_integer(value: Scalar) -> bool:
    if value.op not in ("arith.sitofp", "arith.uitofp"):
        return False
    return value.operands[0].dtype is DType.I8 or _nibble_in(value.operands[0]) is not None


def _nibble_in(integer: Scalar) -> Scalar | None:
    return next((nibble for nibble in integer.find("nibble") if integer in (nibble, signed_nibble(nibble))), None)


def fields_of(value: Scalar, width: int) -> Fields | None:
    """The packed integers, if `value` converts a vector of them that fills whole words in order."""
    if not is_small_integer(value) or not value.depends_on(lane_of(width)):
        return None
    (integer,) = value.operands
    if (nibble := _nibble_in(integer)) is None:
        return Fields(integer, 8, value.op == "arith.sitofp") if width >= 4 else None
    field = nibble.operands[0]
    is_in_order = field.op == "field" and field.indices[0] is lane_of(width) % 8
    return Fields(field.operands[0], 4, integer is not nibble) if is_in_order else None


def biased(b: Builder, fields: Fields, width: int, evaluate: Callable[[Scalar, int], Val]) -> tuple[Val, Val]:
    """Two runs of floats whose difference is the integers."""
    words, bits = evaluate(fields.source, width), fields.bits
    if bits == 8:
        packed = b.in_words(words)
        words = b.vector([packed[lane // 4] for lane in range(width)])

    def numbers(values: list[int], dtype: DType = DType.I32) -> Val:
        return b.vector([b.number(value, dtype) for value in values])

    places, sign = [lane * bits % _HALF_WORD for lane in range(width)], fields.is_signed << bits - 1
    halves = b.arithmetic("arith.shrui", words, numbers([lane * bits & _HALF_WORD for lane in range(width)]))
    masks = numbers([2**bits - 1 << place for place in places])
    powers = numbers([_EXPONENT_BIAS + _MANTISSA_BITS - place << _MANTISSA_BITS | sign << place for place in places])
    if b.target.has_three_way_logic:
        patterns = b.vector([b.primitive("and_xor", [halves[n], masks[n], powers[n]], DType.I32) for n in range(width)])
    else:
        patterns = b.arithmetic("arith.xori", b.arithmetic("arith.andi", halves, masks), powers)
    floats = b.arithmetic("arith.bitcast", patterns, dtype=DType.F32)
    return floats, numbers([2 ** (_MANTISSA_BITS - place) + sign for place in places], DType.F32)
