"""GridSample."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce

from openvino import Node

from ov_mlir_ext.converters.elements import F32, I32, I64
from ov_mlir_ext.converters.images.filters import cubic, floor_of, triangle
from ov_mlir_ext.converters.registry import FLOAT, attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import generate, require_shape, retyped
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import Expr, expr, maximum

_FARTHEST = 2**30  # a coordinate must fit an integer
_FILTERS: dict[str, tuple[Callable[[Number], Number], int]] = {
    "bilinear": (triangle, 1),
    "bicubic": (partial(cubic, a=-0.75), 2),
}


def _taps(node: Node, coordinate: Number, extent: Expr) -> list[tuple[Number, Number]]:
    """Along one axis, the index and the weight of each element that a sample is made of."""
    size, aligns = Number.of_size(coordinate.writer, extent, F32), attribute(node, "align_corners")
    place = (coordinate + 1) / 2 * (size - 1) if aligns else ((coordinate + 1) * size - 1) / 2
    place = place.maximum(-_FARTHEST).minimum(_FARTHEST)
    if mode_of(node, "mode") == "nearest":
        taps = [(place.apply("math.roundeven").to(I64), place.like(1))]
    else:
        (weight, reach), (below, fraction) = _FILTERS[mode_of(node, "mode")], floor_of(place)
        taps = [(below + n, weight(fraction - n)) for n in range(1 - reach, 1 + reach)]
    return [_inside(node, index.to(I32), share, extent) for index, share in taps]


def _inside(node: Node, index: Number, weight: Number, extent: Expr) -> tuple[Number, Number]:
    size, padding = Number.of_size(index.writer, extent, I32), mode_of(node, "padding_mode")
    if padding == "reflection":
        repeats_edge = int(not attribute(node, "align_corners"))
        period = Number.of_size(index.writer, maximum(2 * (extent - 1 + repeats_edge), 1), I32)
        folded = index.maximum(-index - repeats_edge).remainder(period)
        return folded.minimum(period - repeats_edge - folded), weight
    clamped = index.maximum(0).minimum(size - 1)
    return clamped, weight.where(clamped.compare("eq", index), 0) if padding == "zeros" else weight


@converts("GridSample", types=FLOAT)
def grid_sample(node: Node, x: Value, grid: Value) -> Value:
    grid = require_shape(grid, [x.shape[0], *grid.shape[1:3], expr(2)], "a GridSample's grid doesn't fit its images")

    def element(at: Indices) -> Number:
        image, channel, *place = at
        columns, rows = (_taps(node, grid.at(image, *place, expr(n)).to(F32), x.shape[3 - n]) for n in range(2))

        def weighed(value: Number, weight: Number) -> Number:
            return (value * weight).where(weight.compare("ne", 0), 0)

        def line(row: Number) -> Number:
            return reduce(operator.add, (weighed(x.at(image, channel, row, n).to(F32), w) for n, w in columns))

        return reduce(operator.add, (weighed(line(row), weight) for row, weight in rows))

    return retyped(generate([x, grid], [*x.shape[:2], *grid.shape[1:3]], F32, element), x.element)
