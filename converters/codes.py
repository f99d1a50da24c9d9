"""Decodes the 4-bit and 8-bit floats that compressed weights come in. To MLIR they are unsigned integers."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ov_mlir_ext.converters.elements import F32, I32, Element
from ov_mlir_ext.converters.linalg import elementwise
from ov_mlir_ext.converters.numbers import Number
from ov_mlir_ext.converters.values import Value
from ov_mlir_ext.converters.writer import tensor_type
from ov_mlir_ext.program.symbolic import expr

F32_MANTISSA, F32_BIAS = 23, 127
# The quantiles of a normal distribution, from "QLoRA: Efficient Finetuning of Quantized LLMs", appendix E.
_NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]


@dataclass(frozen=True)
class Minifloat:
    """A sign, and then these many bits. The codes above that of the `largest` number are NaN, bar one for infinity."""

    exponent: int
    mantissa: int
    largest: float
    has_infinity: bool = False

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    def decoded(self, code: Number) -> Number:
        """Subnormals are converted as integers, since a device may flush f32's to zero."""
        width, shift = self.exponent + self.mantissa, F32_MANTISSA - self.mantissa
        size, rebias = code & (1 << width) - 1, F32_BIAS - self.bias << F32_MANTISSA
        subnormal = size.to(F32) * 2.0 ** (1 - self.bias - self.mantissa)
        value = subnormal.where(size.compare("lt", 1 << self.mantissa), ((size << shift) + rebias).bits(F32))
        last = int(np.float32(self.largest).view(np.int32)) - rebias >> shift
        if last + 1 < 1 << width:
            value = value.where(size.compare("le", last), math.nan)
        if self.has_infinity:
            value = value.where(size.compare("ne", last + 1), math.inf)
        return (value.bits(I32) | (code >> width) << 31).bits(F32)


MINIFLOATS = {
    "f4e2m1": Minifloat(2, 1, 6),
    "f8e4m3": Minifloat(4, 3, 448),
    "f8e5m2": Minifloat(5, 2, 57344, has_infinity=True),
}


def _power_of_two(code: Number) -> Number:
    """f8e8m0, the scale of the MX formats. Its least value is subnormal in f32."""
    return (code << F32_MANTISSA).maximum(1 << F32_MANTISSA - 1).bits(F32).where(code.compare("ne", 255), math.nan)


def decoded(codes: Value, element: Element) -> Value:
    name, writer = codes.element.name, codes.writer
    if name == "nf4":
        listed = f"arith.constant dense<{_NF4}> : {tensor_type([expr(len(_NF4))], F32)}"
        decode = Value.named(writer, writer.op(listed), F32, [expr(len(_NF4))]).at
        return elementwise(lambda code: decode(code.to(I32)).to(element), codes, element=element)
    formula = MINIFLOATS[name].decoded if name in MINIFLOATS else _power_of_two
    return elementwise(lambda code: formula(code.to(I32)).to(element), codes, element=element)
