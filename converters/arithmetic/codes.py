"""Decodes the 4-bit and 8-bit floats that compressed weights come in. To MLIR they are unsigned integers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ov_mlir_ext.converters.elements import ELEMENTS, F32, I32, Element
from ov_mlir_ext.converters.writing.linalg import elementwise
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.converters.writing.writer import tensor_type
from ov_mlir_ext.program.symbolic import expr

F32_MANTISSA, F32_BIAS = 23, 127
_FP8_NAN = 0x7F
# The quantiles of a normal distribution, from "QLoRA: Efficient Finetuning of Quantized LLMs", appendix E.
_NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]


@dataclass(frozen=True)
class Minifloat:
    """A small float format: a sign, and then so many bits of exponent and of mantissa."""

    exponent: int
    mantissa: int
    largest: float
    mlir_type: str

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    def decoded(self, code: Number) -> Number:
        if self.exponent + self.mantissa == 7:
            writer = code.writer
            narrow = writer.op(f"arith.bitcast {code.name} : i8 to {self.mlir_type}")
            return Number(writer, writer.op(f"arith.extf {narrow} : {self.mlir_type} to f32"), F32)
        # Subnormals are converted as integers, since a device may flush f32's to zero.
        code, width, shift = code.to(I32), self.exponent + self.mantissa, F32_MANTISSA - self.mantissa
        size, rebias = code & (1 << width) - 1, F32_BIAS - self.bias << F32_MANTISSA
        subnormal = size.to(F32) * 2.0 ** (1 - self.bias - self.mantissa)
        value = subnormal.where(size.compare("lt", 1 << self.mantissa), ((size << shift) + rebias).bits(F32))
        return (value.bits(I32) | (code >> width) << 31).bits(F32)

    def encoded(self, x: Number) -> Number:
        """The byte of the nearest 8-bit float, by way of f16 as in OpenVINO. It saturates.

        Adding a large power of two rounds, and leaves the number of steps in the sum's last bits.
        """
        x = x.maximum(-self.largest).minimum(self.largest).to(ELEMENTS["f16"]).to(F32)
        least, shift = F32_BIAS + 1 - self.bias << F32_MANTISSA, F32_MANTISSA - self.mantissa
        power = (x.bits(I32) & 255 << F32_MANTISSA).maximum(least)
        large = power + (shift << F32_MANTISSA)
        size = (abs(x) + large.bits(F32)).bits(I32) - large + (power - least >> shift)
        return (size.where(x.compare("eq", x), _FP8_NAN) | x.bits(I32) >> 24 & 128).to(ELEMENTS["u8"])


MINIFLOATS = {
    "f4e2m1": Minifloat(2, 1, 6, "f4E2M1FN"),
    "f8e4m3": Minifloat(4, 3, 448, "f8E4M3FN"),
    "f8e5m2": Minifloat(5, 2, 57344, "f8E5M2"),
}


def _power_of_two(code: Number) -> Number:
    """Decodes f8e8m0, the scale of the MX formats. Its least value is subnormal in f32."""
    code = code.to(I32)
    return (code << F32_MANTISSA).maximum(1 << F32_MANTISSA - 1).bits(F32).where(code.compare("ne", 255), math.nan)


def decoded(codes: Value, element: Element) -> Value:
    name, writer = codes.element.name, codes.writer
    if name == "nf4":
        listed = f"arith.constant dense<{_NF4}> : {tensor_type([expr(len(_NF4))], F32)}"
        decode = Value.named(writer, writer.op(listed), F32, [expr(len(_NF4))]).at
        return elementwise(lambda code: decode(code.to(I32)).to(element), codes, element=element)
    formula = MINIFLOATS[name].decoded if name in MINIFLOATS else _power_of_two
    return elementwise(lambda code: formula(code).to(element), codes, element=element)
