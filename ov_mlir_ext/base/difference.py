"""How far a result is from a reference."""

from __future__ import annotations

import math

import numpy as np


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The relative error in the L2 norm.

    It is infinite if the shapes differ, or the places and kinds of what isn't finite.
    """
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    wanted = expected[finite].astype(np.float64)
    difference, norm = float(np.linalg.norm(actual[finite] - wanted)), float(np.linalg.norm(wanted))
    return 0.0 if difference == 0 else difference / norm if norm and math.isfinite(difference) else math.inf
