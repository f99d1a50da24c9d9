"""One row for each behaviour of each op: how to build it, and what NumPy says it gives."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import openvino as ov
import openvino.opset15 as ops
import openvino.opset16
import openvino.opset17

from ov_mlir_ext.conformance import image_cases, index_cases, recurrent_cases, signal_cases
from ov_mlir_ext.conformance.case import Array, Case, integers, like


def _computed(x: ov.Node) -> ov.Node:
    """A node that computes the same values.

    A Convert to floats stays native if it reads a 64-bit input of the model directly.
    """
    return ops.maximum(x, x) if x.get_element_type().bitwidth == 64 else x


def _size(x: ov.Node, axis: int) -> ov.Node:
    return ops.gather(ops.shape_of(x), integers(axis), 0)


_erf = np.vectorize(math.erf, otypes=[np.float64])


def _softmax(x: Array, axis: int) -> Array:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(weights / weights.sum(axis, keepdims=True))


def _grouped(rows: Array, weights: Array, ends: Array) -> Array:
    return np.concatenate([run @ own.T for run, own in zip(np.split(rows, ends[:-1]), weights, strict=True)])


def _divide(a: Array, b: Array) -> Array:
    return np.asarray(a / b if a.dtype.kind == "f" else a // b)


def _mean(x: Array, axis: int) -> Array:
    return np.asarray(x.mean(axis) if x.dtype.kind == "f" else np.trunc(x.mean(axis)))


def _length(x: Array, axis: int) -> Array:
    length = np.sqrt((x * x).sum(axis, keepdims=True))
    return np.asarray(length if x.dtype.kind == "f" else length.round())


def _centred(x: Array, axis: int | tuple[int, ...]) -> Array:
    return np.asarray(x - x.mean(axis, keepdims=True))


def _take(x: Array, indices: Array, axis: int) -> Array:
    inside = (-x.shape[axis] <= indices) & (indices < x.shape[axis])
    return np.asarray(x.take(indices * inside, axis) * inside.reshape(inside.shape + (1,) * (x.ndim - axis - 1)))


_RMS_IR = """<net name="rms" version="11"><layers>
<layer id="0" name="x" type="Parameter" version="opset1"><data shape="1" element_type="{type}"/>
<output><port id="0" precision="FP32"><dim>1</dim></port></output></layer>
<layer id="1" name="rms" type="RMS" version="ie_internal_opset"><data epsilon="0.001" output_type="{type}"/>
<input><port id="0"/><port id="1"/></input><output><port id="2" precision="FP32"><dim>1</dim></port></output></layer>
<layer id="2" name="y" type="Result" version="opset1"><input><port id="0"/></input></layer></layers><edges>
<edge from-layer="0" from-port="0" to-layer="1" to-port="0"/>
<edge from-layer="0" from-port="0" to-layer="1" to-port="1"/>
<edge from-layer="1" from-port="2" to-layer="2" to-port="0"/></edges></net>"""


@cache
def _core_with_internal_ops() -> ov.Core:
    """A Core that can read OpenVINO's internal ops.

    The plugins register those ops, and hold their code, so this Core must outlive every such node.
    """
    core = ov.Core()
    core.get_available_devices()
    return core


def _rms(x: ov.Node, gamma: ov.Node) -> ov.Node:
    """An RMS node, by way of IR. Python has no builder for the internal op, but IR files can hold it."""
    model = _core_with_internal_ops().read_model(_RMS_IR.format(type=x.get_element_type().get_type_name()).encode())
    node = model.get_ordered_ops()[1]
    node.set_arguments([x, gamma])
    node.validate_and_infer_types()
    return node


_PAIR = ((2, 1, 12), (3, 12))
_UNARY: dict[str, tuple[Any, Any]] = {
    "Abs": (ops.abs, np.abs),
    "Ceiling": (ops.ceiling, np.ceil),
    "Floor": (ops.floor, np.floor),
    "Negative": (ops.negative, np.negative),
    "Relu": (ops.relu, lambda x: np.maximum(x, 0)),
    "Exp": (ops.exp, np.exp),
    "Tanh": (ops.tanh, np.tanh),
    "Erf": (ops.erf, _erf),
    "Sin": (ops.sin, np.sin),
    "Cos": (ops.cos, np.cos),
    "Sigmoid": (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "Sign": (ops.sign, np.sign),
    "Round": (ops.round, np.round),
    "Tan": (lambda x: ops.tan(ops.tanh(x)), lambda x: np.tan(np.tanh(x))),
    "Sinh": (ops.sinh, np.sinh),
    "Cosh": (ops.cosh, np.cosh),
    "Asin": (lambda x: ops.asin(ops.softsign(x)), lambda x: np.arcsin(x / (1 + abs(x)))),
    "Acos": (lambda x: ops.acos(ops.softsign(x)), lambda x: np.arccos(x / (1 + abs(x)))),
    "Atan": (ops.atan, np.arctan),
    "Asinh": (ops.asinh, np.arcsinh),
    "Acosh": (lambda x: ops.acosh(ops.add(ops.abs(x), like(x, 2))), lambda x: np.arccosh(abs(x) + 2)),
    "Atanh": (lambda x: ops.atanh(ops.softsign(x)), lambda x: np.arctanh(x / (1 + abs(x)))),
    "IsNaN": (lambda x: ops.is_nan(ops.sqrt(x)), lambda x: x < 0),
    "IsInf": (lambda x: ops.is_inf(ops.log(ops.relu(x))), lambda x: x <= 0),
    "IsFinite": (lambda x: ops.is_finite(ops.log(x)), lambda x: x > 0),
    "Identity": (ov.opset16.identity, lambda x: x),
    "SoftSign": (ops.softsign, lambda x: x / (1 + abs(x))),
    "SoftPlus": (ops.softplus, lambda x: np.logaddexp(x, 0)),
    "Mish": (ops.mish, lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "HSigmoid": (ops.hsigmoid, lambda x: (x + 3).clip(0, 6) / 6),
    "HSwish": (ops.hswish, lambda x: x * (x + 3).clip(0, 6) / 6),
    "HardSigmoid": (lambda x: ops.hard_sigmoid(x, like(x, 0.75), like(x, 0.5)), lambda x: (x * 0.75 + 0.5).clip(0, 1)),
    "Elu": (lambda x: ops.elu(x, 0.5), lambda x: np.maximum(x, 0) + 0.5 * np.expm1(np.minimum(x, 0))),
    "Selu": (
        lambda x: ops.selu(x, like(x, [1.5]), like(x, [2])),
        lambda x: 2 * (np.maximum(x, 0) + 1.5 * np.expm1(np.minimum(x, 0))),
    ),
    "LogicalNot": (ops.logical_not, np.logical_not),
    "BitwiseNot": (ops.bitwise_not, np.invert),
}
_BINARY: dict[str, tuple[Any, Any]] = {
    "Add": (ops.add, np.add),
    "Subtract": (ops.subtract, np.subtract),
    "Multiply": (ops.multiply, np.multiply),
    "SquaredDifference": (ops.squared_difference, lambda a, b: (a - b) ** 2),
    "Maximum": (ops.maximum, np.maximum),
    "Minimum": (ops.minimum, np.minimum),
    "Equal": (ops.equal, np.equal),
    "NotEqual": (ops.not_equal, np.not_equal),
    "Less": (ops.less, np.less),
    "LessEqual": (ops.less_equal, np.less_equal),
    "Greater": (ops.greater, np.greater),
    "GreaterEqual": (ops.greater_equal, np.greater_equal),
    "LogicalAnd": (ops.logical_and, np.logical_and),
    "LogicalOr": (ops.logical_or, np.logical_or),
    "LogicalXor": (ops.logical_xor, np.logical_xor),
    "BitwiseAnd": (ops.bitwise_and, np.bitwise_and),
    "BitwiseOr": (ops.bitwise_or, np.bitwise_or),
    "BitwiseXor": (ops.bitwise_xor, np.bitwise_xor),
}
_CUBE = ((4, 6, 10),)
_INDICES = np.array([[0, -1, 5], [-6, 6, -7]])
_CHOICES = np.arange(36).reshape(3, 12) % 5 < 2

CASES = [
    *(Case(op, *pair) for op, pair in _UNARY.items()),
    *(Case(op, *pair, shapes=_PAIR) for op, pair in _BINARY.items()),
    Case("Log", ops.log, np.log, values="positive"),
    Case("Sqrt", ops.sqrt, np.sqrt, values="positive"),
    Case("Divide", ops.divide, _divide, _PAIR, "nonzero"),
    Case("Mod", ops.mod, np.fmod, _PAIR, "nonzero"),
    Case("FloorMod", ops.floor_mod, np.mod, _PAIR, "nonzero"),
    Case("Power", ops.power, np.power, _PAIR, "positive"),
    Case("Power", lambda x: ops.power(x, like(x, 3)), lambda x: x**3),
    Case("BitwiseLeftShift", ops.bitwise_left_shift, np.left_shift, _PAIR, "positive"),
    Case("BitwiseRightShift", lambda x: ops.bitwise_right_shift(x, like(x, 1)), lambda x: x >> 1),
    Case("Swish", lambda x: ops.swish(x, like(x, 1.5)), lambda x: x / (1 + np.exp(-1.5 * x))),
    Case("Gelu", lambda x: ops.gelu(x, "erf"), lambda x: x / 2 * (1 + _erf(x / 2**0.5))),
    Case(
        "Gelu",
        lambda x: ops.gelu(x, "tanh"),
        lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ),
    Case("Clamp", lambda x: ops.clamp(x, 1, 3), lambda x: x.clip(1, 3)),
    Case("Select", lambda a, b, c: ops.select(c, a, b), lambda a, b, c: np.where(c, a, b), _PAIR, extra=[_CHOICES]),
    Case(
        "Convert",
        lambda x: [ops.convert(_computed(x), t) for t in ("f16", "i32", "boolean")],
        lambda x: [x.astype(np.float16), np.trunc(x * 1), x != 0],
    ),
    Case(
        "FakeQuantize",
        lambda x: ops.fake_quantize(x, *(like(x, limit) for limit in (-1, 1, 3, 11)), 17),
        lambda x: np.rint(np.clip(x, -1, 1) * 8 + 8) / 2 + 3,
    ),
    Case(
        "FakeConvert",
        lambda x: ops.fake_convert(x, like(x, 4), like(x, 0), "f8e4m3"),
        lambda x: (4 * x).astype(np.float16).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) / 4,
    ),
    Case("ConvertLike", ops.convert_like, lambda x, _: np.trunc(x * 1), extra=[np.zeros(1, np.int32)]),
    Case(
        "ReduceSum", lambda x: ops.reduce_sum(x, integers(0, -1), True), lambda x: x.sum((0, 2), keepdims=True), _CUBE
    ),
    Case("ReduceProd", lambda x: ops.reduce_prod(x, integers(0)), lambda x: x.prod(0), _CUBE),
    Case("ReduceMax", lambda x: ops.reduce_max(x, integers(1)), lambda x: x.max(1), _CUBE),
    Case("ReduceMin", lambda x: ops.reduce_min(x, integers(0, 1, 2)), np.min, _CUBE),
    Case("ReduceMean", lambda x: ops.reduce_mean(x, integers(-1)), lambda x: _mean(x, -1), ((3, 300),)),
    Case("ReduceL1", lambda x: ops.reduce_l1(x, integers(1)), lambda x: abs(x).sum(1), _CUBE),
    Case("ReduceL2", lambda x: ops.reduce_l2(x, integers(-1), True), lambda x: _length(x, -1), _CUBE),
    Case("LogSoftmax", lambda x: ops.log_softmax(x, 1), lambda x: np.log(_softmax(x, 1)), _CUBE),
    Case(
        "NormalizeL2",
        lambda x: ops.normalize_l2(x, integers(1), 0.25, "add"),
        lambda x: x / np.sqrt((x * x).sum(1, keepdims=True) + 0.25),
        _CUBE,
    ),
    Case(
        "Einsum",
        lambda a, b, c: ops.einsum([a, b, c], "...ij,jk,k"),
        lambda a, b, c: np.einsum("...ij,jk,k", a, b, c),
        ((2, 3, 4), (4, 5), (5,)),
    ),
    Case("ReduceLogicalAnd", lambda x: ops.reduce_logical_and(x, integers(0)), lambda x: x.all(0)),
    Case("ReduceLogicalOr", lambda x: ops.reduce_logical_or(x, integers(1)), lambda x: x.any(1), ((20, 3),)),
    Case("Softmax", lambda x: ops.softmax(x, -1), lambda x: _softmax(x, -1), ((5, 333),)),
    Case("Softmax", lambda x: ops.softmax(x, 1), lambda x: _softmax(x, 1), _CUBE),
    Case(
        "MVN",
        lambda x: ops.mvn(x, integers(-1), True, 0.01, "inside_sqrt"),
        lambda x: _centred(x, -1) / np.sqrt(x.var(-1, keepdims=True) + 0.01),
        ((7, 384),),
    ),
    Case(
        "MVN",
        lambda x: ops.mvn(x, integers(0, 2), True, 0.5, "outside_sqrt"),
        lambda x: _centred(x, (0, 2)) / (x.std((0, 2), keepdims=True) + 0.5),
        _CUBE,
    ),
    Case("RMS", _rms, lambda x, g: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * g, ((5, 96), (96,))),
    Case(
        "MatMul", lambda a, b: ops.matmul(a, b, False, True), lambda a, b: a @ b.T, ((2, 70, 136), (72, 136)), static=1
    ),
    Case("MatMul", lambda a, b: ops.matmul(a, b, True, False), lambda a, b: a.mT @ b, ((2, 1, 9, 17), (3, 9, 24))),
    Case("MatMul", lambda a, b: ops.matmul(a, b, True, False), np.matmul, ((9,), (3, 9, 5))),
    Case("GroupedMatMul", openvino.opset17.grouped_matmul, lambda a, b: a @ b.mT, ((3, 9, 16), (3, 8, 16)), static=1),
    *(
        Case("GroupedMatMul", openvino.opset17.grouped_matmul, _grouped, ((ends[-1], 16), (4, 8, 16)), "any", 1, [ends])
        for ends in (integers(0, 2, 2, 3), np.array([70, 70, 73, 81], np.int32))
    ),
    Case(
        "ScaledDotProductAttention",
        ops.scaled_dot_product_attention,
        lambda q, k, v: _softmax(q @ k.mT / 8, -1) @ v,
        ((2, 70, 64), (2, 90, 64), (1, 90, 24)),
        static=1,
    ),
    Case("Reshape", lambda x: ops.reshape(x, integers(0, -1, 5), True), lambda x: x.reshape(4, -1, 5), _CUBE),
    Case("Transpose", lambda x: ops.transpose(x, integers(2, 0, 1)), lambda x: x.transpose(2, 0, 1), ((2, 70, 24),)),
    Case("Squeeze", lambda x: ops.squeeze(x, integers(-2)), lambda x: x[:, 0], ((3, 1, 4),)),
    Case("Unsqueeze", lambda x: ops.unsqueeze(x, integers(-1, 0)), lambda x: x[None, ..., None]),
    Case("Concat", lambda *xs: ops.concat(list(xs), -1), lambda *xs: np.concatenate(xs, -1), ((3, 8), (3, 0), (3, 5))),
    Case(
        "Slice",
        lambda x: ops.slice(x, integers(-1, 1), integers(-(2**63), 2**63 - 1), integers(-3, 2), integers(-1, 0)),
        lambda x: x[1::2, :, ::-3],
        _CUBE,
    ),
    Case(
        "StridedSlice",
        lambda x: ops.strided_slice(
            x,
            integers(-1, 0, 0, 0),
            integers(0, 0, 0, -2),
            integers(1, 1, 1, 3),
            [0, 0, 0, 1],
            [0] * 4,
            [0, 1, 0, 0],
            [1, 0, 0, 0],
            [0, 0, 1, 0],
        ),
        lambda x: x[-1, None, ..., :-2:3],
        _CUBE,
    ),
    Case("Split", lambda x: ops.split(x, 1, 3).outputs(), lambda x: np.split(x, 3, 1), _CUBE),
    Case(
        "VariadicSplit",
        lambda x: ops.variadic_split(x, -1, integers(3, -1, 2)).outputs(),
        lambda x: np.split(x, [3, 8], -1),
        _CUBE,
    ),
    Case(
        "Broadcast",
        lambda x: ops.broadcast(x, integers(2, 1, 4), broadcast_spec="BIDIRECTIONAL"),
        lambda x: np.broadcast_to(x, (2, 3, 4)),
        ((3, 1),),
    ),
    Case(
        "Broadcast",
        lambda x: ops.broadcast(x, integers(3, 2, 20), integers(0, 2), "EXPLICIT"),
        lambda x: x[:, None].repeat(2, 1),
    ),
    Case("Tile", lambda x: ops.tile(x, integers(2, 1, 3)), lambda x: np.tile(x, (2, 1, 3))),
    Case("Gather", lambda x, i: ops.gather(x, i, 1), lambda x, i: _take(x, i, 1), _CUBE, extra=[_INDICES]),
    Case(
        "Gather",
        lambda x, i: ops.gather(x, i, -1, 1),
        lambda x, i: np.take_along_axis(x, i, -1),
        ((2, 7),),
        extra=[_INDICES.astype(np.int32)],
    ),
    Case(
        "GatherElements",
        lambda x, i: ops.gather_elements(x, i, 1),
        lambda x, i: np.take_along_axis(x, i, 1),
        ((2, 7),),
        extra=[_INDICES],
    ),
    Case(
        "Einsum",
        lambda a, b: ops.einsum([a, b], "bik,kj->jbi"),
        lambda a, b: np.einsum("bik,kj->jbi", a, b),
        ((2, 5, 7), (7, 9)),
    ),
    Case("Einsum", lambda x: ops.einsum([x], "abc->cab"), lambda x: x.transpose(2, 0, 1), _CUBE),
    Case(
        "Range",
        lambda x: ops.add(x, ops.range(1, ops.squeeze(ops.add(_size(x, 1), _size(x, 1))), 2, x.get_element_type())),
        lambda x: x + np.arange(1, 40, 2),
    ),
    Case(
        "ShapeOf",
        lambda x: ops.reshape(x, ops.concat([_size(x, 1), _size(x, 0)], 0), False),
        lambda x: x.reshape(20, 3),
    ),
    *image_cases.CASES,
    *index_cases.CASES,
    *recurrent_cases.CASES,
    *signal_cases.CASES,
]
