"""Element types, named as MLIR names them."""

from __future__ import annotations

from enum import Enum


class DType(Enum):
    """Integers are signless, as in MLIR: the operation says how to read them."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    BOOL = "i1"
    I4 = "i4"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    INDEX = "index"

    @property
    def is_float(self) -> bool:
        return self in (DType.F32, DType.F16, DType.BF16)

    @property
    def bits(self) -> int:
        """The width in memory, where a boolean takes a byte."""
        if self is DType.INDEX:
            return 64
        return 8 if self is DType.BOOL else int(self.value.lstrip("bfi"))

    def bytes_for(self, elements: int) -> int:
        return (elements * self.bits + 7) // 8
