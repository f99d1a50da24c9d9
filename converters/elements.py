"""OpenVINO's element types in MLIR's terms."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import openvino as ov

from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.program.dtypes import DType, numpy_type


@dataclass(frozen=True)
class Element:
    """An element type. MLIR's integers have no sign, so we carry it beside them."""

    name: str
    dtype: DType
    unsigned: bool = False

    def __str__(self) -> str:
        return self.dtype.value

    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    @property
    def is_only_for_weights(self) -> bool:
        """Whether only a Convert may read this type, and only from a constant."""
        return self.dtype is DType.I4 or self.name in CODES

    @property
    def ov_type(self) -> ov.Type:
        found: ov.Type = getattr(ov.Type, self.name)
        return found

    @property
    def numpy_type(self) -> np.dtype[np.generic]:
        return numpy_type(self.dtype, self.unsigned)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the largest value of an integer type."""
        bits = self.dtype.bits
        return (0, 2**bits - 1) if self.unsigned else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


ELEMENTS = {
    element.name: element
    for element in [
        *(Element(name, DType(name)) for name in ("f32", "f16", "bf16", "i4", "i8", "i16", "i32", "i64")),
        *(Element(f"u{bits}", DType(f"i{bits}"), unsigned=True) for bits in (4, 8, 16, 32, 64)),
        Element("boolean", DType.BOOL, unsigned=True),
    ]
}
CODES = {
    name: Element(name, DType.I8 if name.startswith("f8") else DType.I4, unsigned=True)
    for name in ("nf4", "f4e2m1", "f8e4m3", "f8e5m2", "f8e8m0")
}
F32, I32, I64, BOOL = (ELEMENTS[name] for name in ("f32", "i32", "i64", "boolean"))
INDEX = Element("index", DType.INDEX)


def type_name(ov_type: ov.Type) -> str:
    return "boolean" if ov_type == ov.Type.boolean else str(ov_type.get_type_name())


def element_of(ov_type: ov.Type) -> Element:
    if (element := ELEMENTS.get(name := type_name(ov_type)) or CODES.get(name)) is None:
        raise Refusal(f"the type {name} isn't supported")
    return element


def raw_bytes(constant: ov.op.Constant) -> np.ndarray:
    return np.ascontiguousarray(constant.get_data()).reshape(-1).view(np.uint8)


def numbers_in(data: np.ndarray, element: Element) -> np.ndarray:
    """The data in a type that NumPy can compute with. OpenVINO hands out bf16 bits labelled as float16."""
    if element.dtype is DType.BF16:
        return np.asarray(data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data
