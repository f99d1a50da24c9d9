"""Finds the index variable along which an address is contiguous. Vector loads and stores need one.

A run is a few elements that are neighbours along such a variable, and so can be one vector.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import ZERO, Expr, variable

WIDEST_RUN = 8
_MOST_SHARERS = 128


def lane_of(width: int) -> Expr:
    """The variable that counts the elements of a run."""
    return variable("lane", width)


def run_width(extent: Expr, widest: int = WIDEST_RUN) -> int:
    """The longest run that always divides `extent`."""
    return math.gcd(extent.factor, widest)


def is_run(offset: Expr, lane: Expr) -> bool:
    return not (offset - lane).depends_on(lane)


def in_runs(along: Expr, width: int) -> Expr:
    """`along`, split into whole runs and `lane_of(width)`."""
    return variable("run", (along.extent + width - 1) // width) * width + lane_of(width)


def shared_by(along: Expr, values: Sequence[Scalar]) -> int:
    """How many neighbours along the variable always have the same values, as grouped heads have the same keys."""

    def share(count: int) -> bool:
        split = binding([along], [in_runs(along, count)])
        return not any(value.substitute(split).depends_on(lane_of(count)) for value in values)

    return next(count for count in range(_MOST_SHARERS, 0, -1) if along.extent.factor % count == 0 and share(count))


def is_aligned_along(offset: Expr, along: Expr, width: int) -> bool:
    """Whether every `width` neighbours along the variable are one aligned vector in memory."""
    if along is ZERO or along.extent.factor % width:
        return False
    start = offset.substitute({along.symbol: in_runs(along, width)}) - lane_of(width)
    return not start.depends_on(lane_of(width)) and start.factor % width == 0


def advances_along(offset: Expr, along: Expr) -> bool:
    """Whether neighbours along the variable are neighbours in memory, in pairs at least."""
    if along is ZERO or not offset.depends_on(along):
        return False
    return is_run(offset.substitute({along.symbol: in_runs(along, 2)}), lane_of(2))
