"""Ops that round activations to a few levels, as NNCF inserts them."""

from __future__ import annotations

import math

from openvino import Node

from ov_mlir_ext.converters.arithmetic.codes import MINIFLOATS
from ov_mlir_ext.converters.arithmetic.elementwise import broadcasting
from ov_mlir_ext.converters.elements import ELEMENTS, F32
from ov_mlir_ext.converters.registry import FLOAT, attribute, converts
from ov_mlir_ext.converters.writing.linalg import elementwise
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value


@converts(
    "FakeQuantize", types=FLOAT, limits="Ties round to the even level. With up to 256 levels, NaN gives the first."
)
def fake_quantize(node: Node, x: Value, *limits: Value) -> Value:
    """Converts FakeQuantize.

    The levels are a tensor of their own, which the compiler may store and multiply as bytes.
    """
    steps: int = attribute(node, "levels") - 1
    low, high, least, most = map(_only, limits)
    element = ELEMENTS["u8"] if steps < 256 else F32

    def level(*numbers: Number) -> Number:
        v, first, last = (number.to(F32) for number in numbers)
        if low < high and element is not F32:
            nearest = ((v - low) * (steps / (high - low))).apply("math.roundeven")
            return nearest.apply("arith.maxnumf", 0).apply("arith.minnumf", steps).to(element)
        inside = ((v - first) / (last - first) * steps).apply("math.roundeven")
        upper = v.like(steps).where(v.compare("gt", first.maximum(last)), inside)
        return v.like(0).where(v.compare("le", first.minimum(last)), upper).to(element)

    def value(level: Number, first: Number, last: Number) -> Number:
        step = (last.to(F32) - first.to(F32)) / steps if math.isnan(most - least) else (most - least) / steps
        return (level.to(F32) * step + (first.to(F32) if math.isnan(least) else least)).to(x.element, rounds=False)

    return broadcasting(node, value, elementwise(level, x, *limits[:2], element=element), *limits[2:])


def _only(limit: Value) -> float:
    """The limit's value if that is one known number, and otherwise NaN."""
    return float(limit.known.item()) if limit.known is not None and limit.known.size == 1 else math.nan


@converts("FakeConvert", types=FLOAT, limits="NaN stays NaN.")
def fake_convert(node: Node, x: Value, *factors: Value) -> Value:
    """Converts FakeConvert. The codes are a tensor of their own, like FakeQuantize's levels."""
    kind = MINIFLOATS[attribute(node, "destination_type")]

    def code(v: Number, scale: Number, shift: Number | None = None) -> Number:
        return kind.encoded(v.to(F32) * scale.to(F32) - (shift.to(F32) if shift else 0))

    def value(code: Number, scale: Number, shift: Number | None = None) -> Number:
        return ((kind.decoded(code) + (shift.to(F32) if shift else 0)) / scale.to(F32)).to(x.element, rounds=False)

    return elementwise(value, elementwise(code, x, *factors, element=ELEMENTS["u8"]), *factors, element=x.element)
