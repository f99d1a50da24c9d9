"""Ops that reduce along axes, and the normalisations built from them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from openvino import Node

from ov_mlir_ext.converters.elements import F32, I64, Element, element_of
from ov_mlir_ext.converters.linalg import Body, elementwise, empty, reduce, reshape, retyped
from ov_mlir_ext.converters.numbers import Number
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import BOOLEAN, FLOAT, NUMERIC, attribute, converts
from ov_mlir_ext.converters.values import Value
from ov_mlir_ext.program.symbolic import ONE, product

_CONSTANT_AXES = "The axes are constant."


def _keeping_dims(reduced: Value, source: Value, axes: Sequence[int]) -> Value:
    return reshape(reduced, [ONE if axis in axes else extent for axis, extent in enumerate(source.shape)])


def _finished(node: Node, reduced: Value, source: Value, axes: Sequence[int]) -> Value:
    result = retyped(reduced, source.element)
    return _keeping_dims(result, source, axes) if attribute(node, "keep_dims") else result


def _reduction(name: str, combine: Body, start: Callable[[Element], float], types: tuple[str, ...] = NUMERIC) -> None:
    @converts(name, types=types, limits=_CONSTANT_AXES)
    def convert(node: Node, x: Value, axes: Value) -> Value:
        return _finished(node, reduce(x, axes.axes(x.rank), combine, start(x.element)), x, axes.axes(x.rank))


_reduction("ReduceSum", operator.add, lambda _: 0)
_reduction("ReduceProd", operator.mul, lambda _: 1)
_reduction("ReduceMax", Number.maximum, lambda element: -math.inf if element.is_float else element.limits[0])
_reduction("ReduceMin", Number.minimum, lambda element: math.inf if element.is_float else element.limits[1])
_reduction("ReduceLogicalAnd", operator.and_, lambda _: 1, BOOLEAN)
_reduction("ReduceLogicalOr", operator.or_, lambda _: 0, BOOLEAN)


def _mean(x: Value, axes: Sequence[int]) -> Value:
    """Integers are summed in 64 bits, where the sum of a narrow type doesn't wrap."""
    count = product(extent for axis, extent in enumerate(x.shape) if axis in axes)
    sums = reduce(x if x.element.is_float or x.element.dtype.bits == 64 else retyped(x, I64), axes, operator.add, 0)
    return elementwise(lambda total: total / Number.of_size(x.writer, count, total.element), sums)


def _mean_keeping_dims(x: Value, axes: Sequence[int]) -> Value:
    return _keeping_dims(_mean(x, axes), x, axes)


@converts("ReduceMean", types=NUMERIC, limits=_CONSTANT_AXES)
def reduce_mean(node: Node, x: Value, axes: Value) -> Value:
    return _finished(node, _mean(x, axes.axes(x.rank)), x, axes.axes(x.rank))


@converts("Softmax", types=FLOAT)
def softmax(node: Node, x: Value) -> Value:
    if not x.rank:
        raise Refusal("its input is a scalar")
    source, result = x.name, empty(x.writer, x.shape, x.element)
    operands = f"ins({source} : {x.type}) outs({result.name} : {x.type}) -> {x.type}"
    name = x.writer.op(f"linalg.softmax dimension({attribute(node, 'axis') % x.rank}) {operands}")
    return Value.named(x.writer, name, x.element, x.shape)


@converts("MVN", types=FLOAT, limits=_CONSTANT_AXES)
def mean_variance_normalisation(node: Node, x: Value, axes: Value | None = None) -> Value:
    if axes is None:  # the first version has its axes as attributes
        first = 1 if attribute(node, "across_channels") else 2
        reduced = list(attribute(node, "reduction_axes") or range(first, x.rank))
    else:
        reduced = axes.axes(x.rank)
    centred = elementwise(lambda v, mean: v.to(F32) - mean, x, _mean_keeping_dims(x, reduced))
    if not attribute(node, "normalize_variance"):
        return retyped(centred, x.element)
    epsilon, is_outside = float(attribute(node, "eps")), str(attribute(node, "eps_mode", "")).lower() == "outside_sqrt"
    variance = _mean_keeping_dims(elementwise(lambda v: v * v, centred), reduced)
    inverse = elementwise(
        lambda v: 1 / (v.apply("math.sqrt") + epsilon if is_outside else (v + epsilon).apply("math.sqrt")), variance
    )
    return elementwise(lambda v, scale: (v * scale).to(x.element, rounds=False), centred, inverse, element=x.element)


@converts(
    "RMS",
    types=FLOAT,
    limits="OpenVINO's internal op, along the last axis. The decomposed form fuses into the same kernel.",
)
def root_mean_square(node: Node, x: Value, gamma: Value | None = None) -> Value:
    epsilon = float(attribute(node, "epsilon"))
    if attribute(node, "axis", -1) not in (-1, x.rank - 1):
        raise Refusal("it normalises along another axis than the last")
    mean = _mean_keeping_dims(elementwise(lambda v: v.to(F32) * v.to(F32), x, element=F32), [x.rank - 1])
    result = elementwise(lambda v, m: v.to(F32) * (m + epsilon).apply("math.rsqrt"), x, mean)
    if gamma is not None:
        result = elementwise(lambda g, v: v * g.to(F32), gamma, result)
    return retyped(result, element_of(node.get_output_element_type(0)))
