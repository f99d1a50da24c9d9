"""The layout of an 8-bit KV cache, which the compiler and the host share.

Each head of each position has its own range, and is stored as

    [ a level for each channel, u8 | scale, f32 | least, f32 ]    where value = level * scale + least
"""

from __future__ import annotations

import numpy as np

TOP_LEVEL = 255
WORD = 4  # bytes. Kernels read and write the cache as i32 words.
STATISTICS = ("scale", "least")  # the words behind a head's levels, in order


def words_for(channels: int) -> int:
    return channels // WORD + len(STATISTICS)


def quantised(values: np.ndarray) -> np.ndarray:
    """The stored bytes for f32 values whose last axis is the channels."""
    least = values.min(-1, keepdims=True)
    scale = (values.max(-1, keepdims=True) - least) / TOP_LEVEL
    levels = np.rint((values - least) / np.where(scale == 0, 1, scale)).astype(np.uint8)
    statistics = {"scale": scale, "least": least}
    return np.concatenate([levels, *(statistics[name].view(np.uint8) for name in STATISTICS)], -1)


def dequantised(stored: np.ndarray) -> np.ndarray:
    levels, behind = np.split(stored, [-WORD * len(STATISTICS)], -1)
    words = np.split(np.ascontiguousarray(behind).view(np.float32), len(STATISTICS), -1)
    statistics = dict(zip(STATISTICS, words, strict=True))
    return np.asarray(levels * statistics["scale"] + statistics["least"])
