"""The layout of an 8-bit KV cache, which the compiler and the host share.

Each head of each position has its own range, and is stored as

    [ a level for each channel, u8 | scale, f32 | least, f32 | outliers, f32 ]    where value = level * scale + least

Keys often have a few channels far from zero, which would stretch that range. So their values of the largest magnitude
are stored whole, as outliers, and the highest levels stand for those.
"""

from __future__ import annotations

import numpy as np

LEVELS = 256
WORD = 4  # bytes. Kernels read and write the cache as i32 words.
STATISTICS = 2  # the scale and the least
KEY_OUTLIERS = 4


def words_for(channels: int, outliers: int) -> int:
    return channels // WORD + STATISTICS + outliers


def quantised(values: np.ndarray, outliers: int) -> np.ndarray:
    """The stored bytes for f32 values whose last axis is the channels."""
    places, top = np.argsort(-np.abs(values), -1)[..., :outliers], LEVELS - outliers - 1
    is_ordinary = np.ones(values.shape, bool)
    np.put_along_axis(is_ordinary, places, False, -1)
    least = values.min(-1, keepdims=True, where=is_ordinary, initial=np.inf)
    scale = (values.max(-1, keepdims=True, where=is_ordinary, initial=-np.inf) - least) / top
    steps = np.divide(values - least, scale, np.zeros_like(values), where=is_ordinary & (scale > 0))
    levels = np.rint(steps).astype(np.uint8)
    np.put_along_axis(levels, places, top + 1 + np.arange(outliers), -1)
    behind = np.concatenate([scale, least, np.take_along_axis(values, places, -1)], -1)
    return np.concatenate([levels, behind.view(np.uint8)], -1)


def dequantised(stored: np.ndarray, outliers: int) -> np.ndarray:
    levels, behind = np.split(stored, [-WORD * (STATISTICS + outliers)], -1)
    scale, least, whole = np.split(np.ascontiguousarray(behind).view(np.float32), [1, STATISTICS], -1)
    with np.errstate(invalid="ignore"):  # a head of outliers alone has no range
        values: np.ndarray = levels * scale + least
    for n in range(outliers):
        values = np.where(levels == LEVELS - outliers + n, whole[..., n : n + 1], values)
    return values
