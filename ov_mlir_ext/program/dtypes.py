"""Element types, named as MLIR names them."""

from __future__ import annotations

from enum import Enum
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np


class DType(Enum):
    """An element type. Integers are signless, as in MLIR: the operation says how to read them."""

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

    @cached_property
    def bits(self) -> int:
        """The width in memory, where a boolean takes a byte."""
        if self is DType.INDEX:
            return 64
        return 8 if self is DType.BOOL else int(self.value.lstrip("bfi"))

    def bytes_for(self, elements: int) -> int:
        return (elements * self.bits + 7) // 8


_NUMPY_TYPES = {DType.F32: np.float32, DType.F16: np.float16, DType.BF16: ml_dtypes.bfloat16, DType.BOOL: np.bool_}


def numpy_type(dtype: DType, unsigned: bool = False) -> np.dtype[Any]:
    return np.dtype(_NUMPY_TYPES.get(dtype) or f"{'u' if unsigned else 'i'}{max(dtype.bits // 8, 1)}")


def type_name_of(dtype: DType, unsigned: bool) -> str:
    """The type as OpenVINO and its users spell it, such as u8 or boolean."""
    return "boolean" if dtype is DType.BOOL else f"u{dtype.bits}" if unsigned and not dtype.is_float else dtype.value
