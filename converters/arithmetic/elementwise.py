"""Elementwise ops."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from openvino import Node

from ov_mlir_ext.converters.arithmetic.codes import decoded
from ov_mlir_ext.converters.elements import CODES, F32, Element, element_of
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import ANY, BOOLEAN, FLOAT, INTEGER, NUMERIC, attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import Body, elementwise, in_f32
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.dtypes import DType


def broadcasting(node: Node, body: Body, *operands: Value) -> Value:
    if str(attribute(node, "auto_broadcast", "numpy")).lower() not in ("numpy", "none", "explicit"):
        raise Refusal("it broadcasts by PaddlePaddle's rules")
    return elementwise(body, *operands, element=element_of(node.get_output_element_type(0)))


def _formula(name: str, body: Body, types: tuple[str, ...] = NUMERIC) -> None:
    converts(name, types=types)(lambda node, *operands: broadcasting(node, body, *operands))


def _math(op: str) -> Callable[[Number], Number]:
    """A body that applies this math op.

    On integers, the result is rounded to the nearest, as OpenVINO's specifications ask.
    """
    return lambda x: x.apply(op) if x.element.is_float else x.to(F32).apply(op).apply("math.round").to(x.element)


def _comparison(relation: str) -> Body:
    return lambda a, b: a.compare(relation, b)


def _floor_mod(a: Number, b: Number) -> Number:
    left = a.remainder(b)
    return (left + b).where(left.compare("ne", 0) & (left.compare("lt", 0) ^ b.compare("lt", 0)), left)


for _name, _op in {
    "Exp": "exp",
    "Log": "log",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
    "Erf": "erf",
    "Sin": "sin",
    "Cos": "cos",
    **{name: name.lower() for name in ("Tan", "Sinh", "Cosh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
}.items():
    _formula(_name, _math(f"math.{_op}"), FLOAT)
for _name, _relation in {
    "Equal": "eq",
    "NotEqual": "ne",
    "Less": "lt",
    "LessEqual": "le",
    "Greater": "gt",
    "GreaterEqual": "ge",
}.items():
    _formula(_name, _comparison(_relation), ANY)
_LOGIC: dict[str, Body] = {"And": operator.and_, "Or": operator.or_, "Xor": operator.xor, "Not": operator.invert}
for _name, _operator in _LOGIC.items():
    _formula(f"Logical{_name}", _operator, BOOLEAN)
    _formula(f"Bitwise{_name}", _operator, INTEGER + BOOLEAN)
_formula("BitwiseLeftShift", operator.lshift, INTEGER)
_formula("BitwiseRightShift", operator.rshift, INTEGER)
_formula("Add", operator.add)
_formula("Subtract", operator.sub)
_formula("Multiply", operator.mul)
_formula("SquaredDifference", lambda a, b: (a - b) * (a - b))
_formula("Maximum", Number.maximum)
_formula("Minimum", Number.minimum)
_formula("Mod", Number.remainder)
_formula("FloorMod", _floor_mod)
_formula("Negative", operator.neg)
_formula("Abs", abs)
_formula("Ceiling", lambda x: x.apply("math.ceil") if x.element.is_float else x)
_formula("Floor", lambda x: x.apply("math.floor") if x.element.is_float else x)
_formula("Sign", lambda x: x.like(1).where(x.compare("gt", 0), x.like(-1).where(x.compare("lt", 0), x)))
_formula("IsNaN", lambda x: x.compare("ne", x), FLOAT)
_formula("IsFinite", lambda x: abs(x).compare("lt", math.inf), FLOAT)
_formula("Identity", lambda x: x, ANY)
_formula("Select", lambda condition, a, b: a.where(condition, b), ANY)


@converts("Divide", types=NUMERIC, limits="An integer divided by 0 is left as it is.")
def divide(node: Node, a: Value, b: Value) -> Value:
    floors = not a.element.is_float and attribute(node, "m_pythondiv")
    return broadcasting(node, operator.floordiv if floors else operator.truediv, a, b)


_FIXED_POWERS: dict[float, Callable[[Number], Number]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    0.5: lambda x: x.apply("math.sqrt"),
    -0.5: lambda x: x.apply("math.rsqrt"),
}


def _integer_power(base: Number, exponent: Number) -> Number:
    """An integer power, by squaring.

    Any base but 0, 1 and -1 overflows long before the exponent's six lowest bits run out.
    """
    result, square = base.like(1), base
    for bit in range(6):
        result, square = (result * square).where((exponent & (1 << bit)).compare("ne", 0), result), square * square
    is_small = (exponent >> 6).compare("eq", 0)
    return result.where(is_small | abs(base).compare("eq", 1), 0)


@converts("Power", types=NUMERIC)
def power(node: Node, base: Value, exponent: Value) -> Value:
    if not base.element.is_float:
        return broadcasting(node, _integer_power, base, exponent)
    fixed = (
        _FIXED_POWERS.get(exponent.known.item()) if exponent.known is not None and exponent.known.size == 1 else None
    )
    return broadcasting(node, lambda x, y: fixed(x) if fixed else x.apply("math.powf", y), base, exponent)


@converts("IsInf", types=FLOAT)
def is_infinite(node: Node, x: Value) -> Value:
    def detects(v: Number, side: str, infinity: float) -> Number:
        return v.compare("eq", infinity if attribute(node, f"detect_{side}") else math.nan)

    return broadcasting(node, lambda v: detects(v, "negative", -math.inf) | detects(v, "positive", math.inf), x)


@converts("Round", types=NUMERIC)
def round_op(node: Node, x: Value) -> Value:
    op = "math.roundeven" if mode_of(node, "mode") == "half_to_even" else "math.round"
    return elementwise(lambda v: v.apply(op) if x.element.is_float else v, x)


@converts("Clamp", types=NUMERIC)
def clamp(node: Node, x: Value) -> Value:
    low, high = float(attribute(node, "min")), float(attribute(node, "max"))
    if x.element.is_float:
        low, high = (math.copysign(math.inf, v) if abs(v) > 3.4028234e38 else v for v in (low, high))
        return elementwise(in_f32(lambda v: v.maximum(low).minimum(high)), x)
    least, most = x.element.limits
    low, high = math.ceil(min(max(low, least), most)), math.floor(min(max(high, least), most))
    return elementwise(lambda v: v.maximum(low).minimum(high), x)


def _refuse_wide_inputs(node: Node, x: Value, element: Element) -> None:
    """Leaves a Convert of a model's 64-bit input native.

    Plugins cut a model's i64 input to 32 bits for every reader but a native Convert.
    """
    is_input = node.input_value(0).get_node().get_type_name() == "Parameter"
    if is_input and not x.writer.has_wide_inputs and x.element.dtype is DType.I64 and element.is_float:
        raise Refusal("it turns a 64-bit input of the model into floats, and the plugin would give us only 32 bits")


_NARROW_INPUTS = f"From constants also u4, i4, {', '.join(CODES)}."
_WIDE_INPUTS = "From a 64-bit input of the model to floats it converts only in a resident model."


@converts("Convert", types=(*ANY, "u4", "i4", *CODES), limits=f"{_NARROW_INPUTS} {_WIDE_INPUTS}")
def convert(node: Node, x: Value) -> Value:
    element = element_of(node.get_output_element_type(0))
    if element.is_only_for_weights:
        raise Refusal(f"it converts to {element.name}")
    if x.element.name in CODES:
        return decoded(x, element)
    _refuse_wide_inputs(node, x, element)
    return elementwise(lambda v: v.to(element), x, element=element)


@converts("ConvertLike", limits=_WIDE_INPUTS)
def convert_like(node: Node, x: Value, like: Value) -> Value:
    _refuse_wide_inputs(node, x, like.element)
    return elementwise(lambda v: v.to(like.element), x, element=like.element)
