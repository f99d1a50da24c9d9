"""What kernels report about the values that they round to f16, and what the host concludes from it.

Each place in a launch that rounds one tensor has a note of `NOTE_BYTES` flags, which start as zeros. A thread sets the
flag for the largest finite magnitude that it met there, unless that was 0.
"""

from __future__ import annotations

from enum import IntEnum, StrEnum

import numpy as np

NOTE_BYTES = 4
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


def first_out_of_range(notes: np.ndarray) -> int | None:
    """The number of the first note whose tensor overflowed, or was subnormal as a whole."""
    flags = notes.reshape(-1, NOTE_BYTES)
    is_out = flags[:, Flag.OVERFLOW] | (flags[:, Flag.SUBNORMAL] > flags[:, Flag.NORMAL])
    return int(is_out.argmax()) if is_out.any() else None


def fits_f16(values: np.ndarray) -> bool:
    """The kernels' test, for a tensor on the host."""
    peak = float(np.abs(values).max(initial=0, where=np.isfinite(values)))
    return peak == 0 or LEAST_NORMAL <= peak < LEAST_INFINITE
