"""The host's side of 8-bit KV caches. `compiler/passes/quantise_caches.py` defines their layout."""

from __future__ import annotations

import numpy as np

from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.resident.description import State

STATISTICS_BYTES = 8  # behind each head's levels


def is_quantised(state: State, storage: DType) -> bool:
    return state.type.element.is_float and not storage.is_float


def quantised(values: np.ndarray) -> np.ndarray:
    least = values.min(-1, keepdims=True).astype(np.float32)
    scale = (values.max(-1, keepdims=True) - least) / 255
    levels = np.rint((values - least) / np.where(scale == 0, 1, scale))
    return np.concatenate([levels.astype(np.uint8), np.concatenate([scale, least], -1).view(np.uint8)], -1)


def dequantised(stored: np.ndarray) -> np.ndarray:
    statistics = np.ascontiguousarray(stored[..., -STATISTICS_BYTES:]).view(np.float32)
    return np.asarray(stored[..., :-STATISTICS_BYTES] * statistics[..., :1] + statistics[..., 1:])
