"""The record of a model's state: how each call updates it, and how it lies in memory.

A cache that grows in place has its positions outermost, as [position, row, …]. An append is then a write behind the old
data, and the positions in which two beams differ are one block. A window also skips the positions that it has dropped:

    [ dropped | kept | appended in this call | spare room ]
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np

from ov_mlir_ext.program import quantised_cache
from ov_mlir_ext.program.dtypes import DType, numpy_type
from ov_mlir_ext.program.symbolic import Expr, size
from ov_mlir_ext.program.tensor_type import Dims, TensorType

BLOCK_SIZE = 32  # the slots in a block of a pool, as openvino-genai's scheduler counts them


class Update(StrEnum):
    REPLACE = "replace"  # each call writes a whole new value to another buffer
    APPEND = "append"  # each call writes new positions behind the old ones
    WINDOW = "window"  # as APPEND, and then the call keeps only a slice of the positions
    PAGED = "paged"  # a pool of slots, of which each call writes those that its tables name


def dropped_of(argument: int) -> Expr:
    """The run-time size that says how many dropped positions a window's buffer starts with."""
    return size(f"dropped{argument}")


@dataclass(frozen=True)
class State:
    """A tensor that stays on the device between calls.

    - A cache has the `axis` of its positions. Before each call, the model's input number `beams` reorders its rows.
    - `argument` and `result` are its ports in the function that each call runs, if that reads and writes it.
    - The compiler decides `update` and `stored_as`. A float cache that is stored as integers is quantised,
      and keeps so many `outliers` of each head.
    """

    name: str
    type: TensorType
    axis: int | None = None
    beams: int | None = None
    argument: int | None = None
    result: int | None = None
    update: Update = Update.REPLACE
    stored_as: DType | None = None
    outliers: int = 0

    @cached_property
    def is_in_place(self) -> bool:
        return self.update is not Update.REPLACE

    @cached_property
    def dtype(self) -> DType:
        """The type of the elements in memory."""
        return self.stored_as or self.type.dtype

    @cached_property
    def is_quantised(self) -> bool:
        return self.type.dtype.is_float and not self.dtype.is_float

    def with_length(self, shape: Dims, positions: int) -> Dims:
        axis = self.axis or 0
        return (*shape[:axis], positions, *shape[axis + 1 :])

    def bytes_for(self, shape: Dims) -> int:
        if self.is_quantised and shape:
            return math.prod(shape[:-1]) * quantised_cache.words_for(shape[-1], self.outliers) * quantised_cache.WORD
        return self.dtype.bytes_for(math.prod(shape))

    def encoded(self, numbers: np.ndarray) -> np.ndarray:
        """The bytes in memory for a value in the model's order of axes."""
        ordered = self._in_stored_order(numbers)
        if self.is_quantised:
            return quantised_cache.quantised(np.ascontiguousarray(ordered, np.float32), self.outliers).reshape(-1)
        return np.ascontiguousarray(ordered, numpy_type(self.dtype, self.type.unsigned)).reshape(-1).view(np.uint8)

    def decoded(self, stored: np.ndarray, shape: Dims) -> np.ndarray:
        """The value that these bytes hold, in the model's type and order of axes."""
        numbers = np.empty(shape, self.type.numpy_type)
        target = self._in_stored_order(numbers)
        if self.is_quantised:
            target[...] = quantised_cache.dequantised(stored.reshape(*target.shape[:-1], -1), self.outliers)
        else:
            target[...] = stored.view(numpy_type(self.dtype, self.type.unsigned)).reshape(target.shape)
        return numbers

    def _in_stored_order(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, self.axis or 0, 0) if self.is_in_place else array
