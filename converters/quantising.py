"""Ops that round activations to a few levels, as NNCF inserts them."""

from __future__ import annotations

from openvino import Node

from ov_mlir_ext.converters.codes import F32_MANTISSA, MINIFLOATS, Minifloat
from ov_mlir_ext.converters.elements import ELEMENTS, F32, I32
from ov_mlir_ext.converters.elementwise import broadcasting
from ov_mlir_ext.converters.linalg import elementwise, in_f32
from ov_mlir_ext.converters.numbers import Number
from ov_mlir_ext.converters.registry import FLOAT, attribute, converts
from ov_mlir_ext.converters.values import Value


@converts("FakeQuantize", types=FLOAT, limits="Ties round to the even level.")
def fake_quantize(node: Node, *operands: Value) -> Value:
    steps = attribute(node, "levels") - 1

    def body(x: Number, low: Number, high: Number, first: Number, last: Number) -> Number:
        level = ((x - low) / (high - low) * steps).apply("math.roundeven")
        inside = level * ((last - first) / steps) + first
        return first.where(x.compare("le", low.minimum(high)), last.where(x.compare("gt", low.maximum(high)), inside))

    return broadcasting(node, in_f32(body), *operands)


def _rounded(x: Number, kind: Minifloat) -> Number:
    """To the nearest, by way of f16 as in OpenVINO. It saturates."""
    x = x.maximum(-kind.largest).minimum(kind.largest).to(ELEMENTS["f16"]).to(F32)
    power = (x.bits(I32) & 255 << F32_MANTISSA).bits(F32).maximum(2.0 ** (1 - kind.bias))
    spacing = power * 2.0**-kind.mantissa
    return (x / spacing).apply("math.roundeven") * spacing


@converts("FakeConvert", types=FLOAT, limits="NaN stays NaN.")
def fake_convert(node: Node, *operands: Value) -> Value:
    kind = MINIFLOATS[attribute(node, "destination_type")]

    def body(x: Number, scale: Number, shift: Number | float = 0) -> Number:
        return (_rounded(x * scale - shift, kind) + shift) / scale

    return elementwise(in_f32(body), *operands)
