"""The filters that resampling weighs an image's elements with, as functions of their distance."""

from __future__ import annotations

from ov_mlir_ext.converters.elements import I64
from ov_mlir_ext.converters.writing.numbers import Number


def floor_of(x: Number) -> tuple[Number, Number]:
    """The integer at or below x, and x's distance from it."""
    below = x.apply("math.floor")
    return below.to(I64), x - below


def triangle(distance: Number) -> Number:
    return (-abs(distance) + 1).maximum(0)


def cubic(distance: Number, a: float) -> Number:
    """Keys's cubic convolution."""
    x = abs(distance)
    near, far = (x * (a + 2) - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return near.where(x.compare("lt", 1), far.where(x.compare("lt", 2), 0))
