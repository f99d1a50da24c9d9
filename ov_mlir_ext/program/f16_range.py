"""What kernels report about the values that they round to f16, and what the host concludes from it.

Each place in a launch that rounds one tensor has a note of `NOTE_BYTES` flags, which start as zeros. A thread sets the
flag for the largest finite magnitude that it met there, unless that was 0. Nearly all threads meet normal values, and
their stores to one flag would queue up. So only a sample of the warps sets that flag, and a tensor that seems to have
no normal value is looked at again with a larger sample.
"""

from __future__ import annotations

from enum import IntEnum, StrEnum

import numpy as np

NOTE_BYTES = 4
SAMPLES = FEW_WARPS, _, ALL_WARPS = 32, 1024, 2**32 - 1
LEAST_NORMAL, LEAST_INFINITE = 2.0**-14, 65520.0  # the least magnitudes that round to a normal f16, and to infinity


class F16Range(StrEnum):
    """Who answers for the range of the f32 values that a program rounds to f16."""

    TRUSTED = "trusted"  # the user, who asked for f16
    WATCHED = "watched"  # we do, so the kernels take notes
    WIDENED = "widened"  # a watched program left the range, and bf16 has taken f16's place in the same buffers


class Flag(IntEnum):
    SUBNORMAL = 0
    NORMAL = 1
    OVERFLOW = 2


def overflowed(notes: np.ndarray) -> list[int]:
    """The numbers of the notes whose tensor had a finite value that became infinite."""
    return np.flatnonzero(notes[Flag.OVERFLOW :: NOTE_BYTES]).tolist()


def without_normal_values(notes: np.ndarray) -> list[int]:
    """The numbers of the notes whose tensor had subnormal values, and no normal one in the sample."""
    return np.flatnonzero(notes[Flag.SUBNORMAL :: NOTE_BYTES] > notes[Flag.NORMAL :: NOTE_BYTES]).tolist()


def has_subnormal_values(notes: np.ndarray) -> bool:
    return bool(notes[Flag.SUBNORMAL :: NOTE_BYTES].any())


def fits_f16(values: np.ndarray) -> bool:
    """Whether a tensor on the host would pass the kernels' test of f16's range."""
    peak = float(np.abs(values).max(initial=0, where=np.isfinite(values)))
    return peak == 0 or LEAST_NORMAL <= peak < LEAST_INFINITE
