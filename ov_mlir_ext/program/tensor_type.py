"""The type of a model's input, output or state, as its caller sees it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ov_mlir_ext.program.dtypes import DType, numpy_type, type_name_of

Dims = tuple[int, ...]  # a shape whose sizes are known


@dataclass(frozen=True)
class TensorType:
    """An element type, and each dimension's least and largest size. A largest size of -1 is no limit."""

    dtype: DType
    unsigned: bool
    limits: tuple[tuple[int, int], ...]

    @cached_property
    def numpy_type(self) -> np.dtype[Any]:
        return numpy_type(self.dtype, self.unsigned)

    @cached_property
    def name(self) -> str:
        return type_name_of(self.dtype, self.unsigned)

    @cached_property
    def is_static(self) -> bool:
        return all(least == most for least, most in self.limits)

    @property
    def first_shape(self) -> Dims:
        """The shape of a tensor that nobody has set, in which dynamic dimensions are 0."""
        return tuple(least if least == most else 0 for least, most in self.limits)

    @property
    def shape_text(self) -> str:
        """The shape as OpenVINO prints it, such as [?,3,1..512]."""

        def text(least: int, most: int) -> str:
            if least == most:
                return str(least)
            return "?" if (least, most) == (0, -1) else f"{least or ''}..{most if most >= 0 else ''}"

        return f"[{','.join(text(*limit) for limit in self.limits)}]"

    def allows(self, shape: Dims) -> bool:
        pairs = zip(shape, self.limits, strict=False)
        return len(shape) == len(self.limits) and all(low <= n and (high < 0 or n <= high) for n, (low, high) in pairs)
