"""Activation functions. Those with several steps are computed in f32."""

from __future__ import annotations

import math

from openvino import Node

from ov_mlir_ext.converters.registry import FLOAT, NUMERIC, attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import Body, elementwise, in_f32, reshape
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.symbolic import ONE, equal, select


def sigmoid(x: Number) -> Number:
    return 1 / ((-x).apply("math.exp") + 1)


def relu(x: Number) -> Number:
    return x.like(0).where(x.compare("lt", 0), x)


def _hard_sigmoid(x: Number) -> Number:
    return (x + 3).maximum(0).minimum(6) * (1 / 6)


def _soft_plus(x: Number) -> Number:
    """log(1 + exp(x)), in a form that doesn't overflow."""
    return x.maximum(0) + (-abs(x)).apply("math.exp").apply("math.log1p")


def _elu(x: Number, alpha: Number | float) -> Number:
    return x.where(x.compare("gt", 0), x.apply("math.expm1") * alpha)


def _activation(name: str, body: Body, types: tuple[str, ...] = FLOAT) -> None:
    converts(name, types=types)(lambda _, x, *others: elementwise(body, x, *others, element=x.element))


_activation("Relu", relu, NUMERIC)
_activation("Sigmoid", sigmoid)
_activation("HSigmoid", in_f32(_hard_sigmoid))
_activation("HSwish", in_f32(lambda x: x * _hard_sigmoid(x)))
_activation("HardSigmoid", in_f32(lambda x, alpha, beta: (x * alpha + beta).maximum(0).minimum(1)))
_activation("SoftPlus", in_f32(_soft_plus))
_activation("SoftSign", in_f32(lambda x: x / (abs(x) + 1)))
_activation("Mish", in_f32(lambda x: x * _soft_plus(x).apply("math.tanh")))
_activation("Swish", lambda x, *beta: x * sigmoid(x * beta[0] if beta else x))


@converts("Elu", types=FLOAT)
def elu(node: Node, x: Value) -> Value:
    return elementwise(in_f32(lambda v: _elu(v, float(attribute(node, "alpha")))), x)


@converts("Selu", types=FLOAT)
def selu(node: Node, x: Value, alpha: Value, scale: Value) -> Value:
    return elementwise(in_f32(lambda v, a, s: _elu(v, a) * s), x, reshape(alpha, []), reshape(scale, []))


@converts(
    "PRelu", types=NUMERIC, limits="A slope of one dimension goes with the channels if it is as long as they are."
)
def parametric_relu(node: Node, x: Value, slope: Value) -> Value:
    if slope.rank == 1 and x.rank > 2:
        (length,) = slope.shape
        by_channel = equal(length, x.shape[1])
        slope = reshape(slope, [select(by_channel, length, 1), *[ONE] * (x.rank - 3), select(by_channel, 1, length)])
    return elementwise(lambda v, s: (v * s).where(v.compare("lt", 0), v), x, slope, shape=x.shape)


@converts("Gelu", types=FLOAT)
def gelu(node: Node, x: Value) -> Value:
    if mode_of(node, "approximation_mode") == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and doesn't cancel for negative u.
        return elementwise(in_f32(lambda v: v * sigmoid(v * (v * v * 0.044715 + 1) * math.sqrt(8 / math.pi))), x)
    return elementwise(in_f32(lambda v: v * 0.5 * ((v * math.sqrt(0.5)).apply("math.erf") + 1)), x)
