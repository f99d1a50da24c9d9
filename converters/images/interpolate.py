"""Interpolate. Every mode's filter is separable, so the axes are resized one after the other."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce

import numpy as np
from openvino import Node

from ov_mlir_ext.converters.elements import F32, I64, Element
from ov_mlir_ext.converters.images.filters import cubic, floor_of, triangle
from ov_mlir_ext.converters.indexing.padding import NONE, given_padding, padded
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import FLOAT, FROM_SHAPES, attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import elementwise, generate, reduce_generated, retyped
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.converters.writing.writer import Writer
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide, equal, expr, less, maximum

HAS_ITS_SIZES = "ov_mlir_ext.has_its_sizes"  # marks an Interpolate-4 by scales, whose unused sizes we have filled in
SCALE_SLACK = 1e-6  # OpenVINO adds this to a scale before it computes a size
_PILLOWS_COEFFICIENT = -0.5  # also the CPU plugin's. Front ends leave `cube_coeff` at another default.
# Enlarging by a whole factor just repeats each element, with these coordinates and roundings.
_REPEATS = {
    *(
        (coordinates, rounding)
        for coordinates in ("asymmetric", "tf_half_pixel_for_nn")
        for rounding in ("floor", "simple")
    ),
    *((f"{kind}half_pixel", f"round_prefer_{side}") for kind in ("", "pytorch_") for side in ("floor", "ceil")),
}


@dataclass(frozen=True)
class _Axis:
    """One axis that is resized, from `extent` to `size` elements. Without a `given_scale`, their ratio is the scale.

    A scale that the host doesn't know is a tensor, and its place in that.
    """

    writer: Writer
    number: int
    extent: Expr
    size: Expr
    given_scale: float | tuple[Value, int] | None
    coordinates: str

    def real(self, value: Expr) -> Number:
        return Number.of_size(self.writer, value, F32)

    @property
    def scale(self) -> Number:
        if isinstance(self.given_scale, tuple):
            return self.given_scale[0].at(expr(self.given_scale[1])).to(F32)
        if self.given_scale is not None:
            return Number.constant(self.writer, self.given_scale, F32)
        return self.real(self.size) / self.real(self.extent)

    @property
    def shrinks(self) -> Expr:
        return expr(int(self.given_scale < 1)) if isinstance(self.given_scale, float) else less(self.size, self.extent)

    @property
    def shrinking(self) -> Expr:
        """An upper bound of the number of inputs for each result."""
        least = math.ceil(1 / self.given_scale) if isinstance(self.given_scale, float) else 1
        return maximum(ceil_divide(self.extent, self.size), least)

    def source(self, index: Expr) -> Number:
        """Where the result's element lies in the input."""
        x = self.real(index)
        if self.coordinates == "align_corners":
            found = x * self.real(self.extent - 1) / self.real(maximum(self.size - 1, 1))
        elif self.coordinates == "asymmetric":
            found = x / self.scale
        else:
            found = (x + 0.5) / self.scale - 0.5 * (self.coordinates != "tf_half_pixel_for_nn")
        if self.coordinates == "pytorch_half_pixel":
            found = found.where(Number.truth(self.writer, less(1, self.size)), 0)
        return x.where(Number.truth(self.writer, equal(self.size, self.extent)), found)

    def shape(self, x: Value) -> list[Expr]:
        return [*x.shape[: self.number], self.size, *x.shape[self.number + 1 :]]

    def read(self, x: Value, at: Indices, index: Number | Expr) -> Number:
        """The input at this index along the axis, or beyond the edges the nearest element."""
        if isinstance(index, Number):
            index = index.maximum(0).minimum(Number.of_size(self.writer, self.extent - 1, I64))
        return x.at(*at[: self.number], index, *at[self.number + 1 :])


def _nearest(x: Value, axis: _Axis, rounding: str) -> Value:
    factor = (axis.size // axis.extent).constant
    repeats = factor and axis.extent * factor is axis.size and axis.given_scale in (None, factor)

    def element(at: Indices) -> Number:
        if factor and repeats and (axis.coordinates, rounding) in _REPEATS:
            return axis.read(x, at, at[axis.number] // factor)
        source = axis.source(at[axis.number])
        below, above = source.apply("math.floor"), source.apply("math.ceil")
        rules: dict[str, Callable[[], Number]] = {
            "round_prefer_floor": lambda: (source - below).compare("gt", 0.5),
            "round_prefer_ceil": lambda: (source - below).compare("ge", 0.5),
            "simple": lambda: Number.truth(x.writer, axis.shrinks),
        }
        goes_up = rules.get(rounding, lambda: Number.truth(x.writer, expr(int(rounding == "ceil"))))
        return axis.read(x, at, above.where(goes_up(), below).to(I64))

    return generate([x], axis.shape(x), x.element, element)


def _from_neighbours(x: Value, axis: _Axis, weight: Callable[[Number], Number], reach: int) -> Value:
    def element(at: Indices) -> Number:
        source = axis.source(at[axis.number])
        if reach == 1:
            source = source.maximum(0).minimum(axis.real(axis.extent - 1))
        below, fraction = floor_of(source)
        return reduce(
            operator.add, (axis.read(x, at, below + n) * weight(fraction - n) for n in range(1 - reach, 1 + reach))
        )

    return generate([x], axis.shape(x), F32, element)


def _filtered(
    x: Value,
    axis: _Axis,
    weight: Callable[[Number], Number],
    reach: Expr,
    lens: Callable[[Expr], tuple[Number, Number]],
) -> Value:
    """Resizes one axis with a filter that widens as the image shrinks.

    `lens` gives its centre, and the inverse of its width.

    Elements beyond the edges get no weight, and the others' weights are scaled to a sum of 1.
    """

    def tap_of(index: Expr, tap: Expr) -> tuple[Number, Number]:
        centre, narrowing = lens(index)
        place = floor_of(centre)[0] + Number.of_size(x.writer, tap + 1 - reach, I64)
        is_inside = place.compare("ge", 0) & place.compare("lt", Number.of_size(x.writer, axis.extent, I64))
        return place, weight((place.to(F32) - centre) * narrowing).where(is_inside, 0)

    def term(at: Indices, taps: Indices) -> Number:
        place, share = tap_of(at[axis.number], *taps)
        return (axis.read(x, at, place) * share).where(share.compare("ne", 0), 0)

    sums = reduce_generated([x], axis.shape(x), [2 * reach], F32, term, operator.add, 0)
    shares = reduce_generated(
        [x], [axis.size], [2 * reach], F32, lambda at, taps: tap_of(*at, *taps)[1], operator.add, 0
    )

    def element(at: Indices) -> Number:
        share = shares.at(at[axis.number])
        return (sums.at(*at) / share).where(share.compare("ne", 0), 0)

    return generate([sums, shares], sums.shape, F32, element)


def _pillow_lens(axis: _Axis, index: Expr) -> tuple[Number, Number]:
    step = axis.real(axis.extent) / axis.real(axis.size)
    return (axis.real(index) + 0.5) * step - 0.5, 1 / step.maximum(1)


def _antialiasing_lens(axis: _Axis, any_shrinks: Expr, index: Expr) -> tuple[Number, Number]:
    return axis.source(index), axis.scale.where(Number.truth(axis.writer, any_shrinks), 1)


def _rounded(x: Value, element: Element) -> Value:
    low, high = element.limits
    below_high = float(np.nextafter(np.float32(high + 1), np.float32(0)))
    return elementwise(lambda v: v.apply("math.round").maximum(low).minimum(below_high).apply("math.trunc"), x)


def _scaled(writer: Writer, extent: Expr, scale: float) -> Expr:
    """The size that OpenVINO computes in floating point, as a formula of integers."""
    if extent.constant is not None:
        return expr(int(np.float32(extent.constant) * (np.float32(scale) + np.float32(SCALE_SLACK))))
    ratio = Fraction(scale).limit_denominator(100)
    if abs(ratio - scale) > SCALE_SLACK / 4:
        raise Refusal("it scales a dynamic dimension by a number that is no simple fraction")
    longest = int(0.5 / (ratio.denominator * SCALE_SLACK * max(scale, 1)))
    writer.require(less(extent, longest), f"an Interpolate scales a dynamic dimension of {longest} or more")
    return extent * ratio.numerator // ratio.denominator


def _first_version_coordinates(node: Node, rank: int) -> str:
    """The coordinate transformation for Interpolate-1, which has no such attribute.

    It is what the plugins choose when they turn the op into Interpolate-4.
    """
    if attribute(node, "align_corners"):
        return "align_corners"
    is_padded = any(pair != NONE for pair in given_padding(node, rank))
    is_an_image = rank == 4 and sorted(attribute(node, "axes")) == [2, 3]
    return "half_pixel" if "linear" in mode_of(node, "mode") and not (is_padded or is_an_image) else "asymmetric"


def _sized_axes(x: Value, *given: Value, coordinates: str) -> list[_Axis]:
    sizes, scales, numbers = given
    known = None if scales.known is None or scales.known.dtype == object else scales.known.tolist()
    scales = Value.named(x.writer, scales.name, scales.element, scales.shape) if known is None else scales
    return [
        _Axis(x.writer, n, x.shape[n], size, known[place] if known else (scales, place), coordinates)
        for place, (n, size) in enumerate(zip(numbers.axes(x.rank), sizes.sizes("output shape"), strict=True))
    ]


def _axes(node: Node, x: Value, given: Sequence[Value]) -> list[_Axis]:
    version, by_scales = node.get_type_info().version_id, mode_of(node, "shape_calculation_mode") == "scales"
    coordinates = mode_of(node, "coordinate_transformation_mode")
    if HAS_ITS_SIZES in node.get_rt_info():
        return _sized_axes(x, *given, coordinates=coordinates)
    if version == "opset1":
        numbers, coordinates = sorted(attribute(node, "axes")), _first_version_coordinates(node, x.rank)
    else:
        given = [given[by_scales], *given[2:]] if version == "opset4" else given
        numbers = given[1].axes(x.rank) if len(given) > 1 else list(range(x.rank))
    if not by_scales:
        pairs = zip(numbers, given[0].sizes("output shape"), strict=False)
        return [_Axis(x.writer, n, x.shape[n], size, None, coordinates) for n, size in pairs]
    if given[0].known is None or given[0].known.dtype == object or not (given[0].known > 0).all():
        raise Refusal("its scales aren't positive constants")
    scales = zip(numbers, given[0].known.ravel().tolist(), strict=True)
    return [
        _Axis(x.writer, n, x.shape[n], _scaled(x.writer, x.shape[n], scale), scale, coordinates) for n, scale in scales
    ]


@converts(
    "Interpolate",
    types=(*FLOAT, "i8", "u8", "i32", "i64"),
    limits=f"Axes and scales are constant, and each size {FROM_SHAPES} Only `nearest` keeps integers beyond 24 bits. "
    "As in the CPU plugin, `bicubic_pillow` ignores `cube_coeff`.",
)
def interpolate(node: Node, x: Value, *given: Value) -> Value:
    mode, element = mode_of(node, "mode"), x.element
    if mode == "area":
        raise Refusal("OpenVINO doesn't define its mode, area")
    x = padded(x, given_padding(node, x.rank))
    axes = [axis for axis in _axes(node, x, given) if axis.size is not axis.extent]
    if mode == "nearest":
        return reduce(partial(_nearest, rounding=mode_of(node, "nearest_mode") or "simple"), axes, x)
    any_shrinks = reduce(maximum, (axis.shrinks for axis in axes), ZERO)
    coefficient = _PILLOWS_COEFFICIENT if mode == "bicubic_pillow" else float(attribute(node, "cube_coeff", -0.75))
    weight, reach = (partial(cubic, a=coefficient), 2) if "cubic" in mode else (triangle, 1)
    # Below rank 5, the plugins run a linear Interpolate-1 as linear_onnx, which has no antialiasing.
    antialiases = attribute(node, "antialias") and (node.get_type_info().version_id != "opset1" or x.rank >= 5)
    x = retyped(x, F32)
    for axis in sorted(axes, key=lambda axis: -axis.number):
        if mode.endswith("pillow"):
            x = _filtered(x, axis, weight, reach * axis.shrinking + 1, partial(_pillow_lens, axis))
            x = x if element.is_float else _rounded(x, element)
        elif mode == "linear" and antialiases and any_shrinks is not ZERO:
            x = _filtered(x, axis, weight, axis.shrinking + 1, partial(_antialiasing_lens, axis, any_shrinks))
        else:
            x = _from_neighbours(x, axis, weight, reach)
    return retyped(x if element.is_float else _rounded(x, element), element)
