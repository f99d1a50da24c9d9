"""Ops that reduce along axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from openvino import Node

from ov_mlir_ext.converters.elements import F32, I64, Element
from ov_mlir_ext.converters.registry import BOOLEAN, CONSTANT_AXES, NUMERIC, attribute, converts
from ov_mlir_ext.converters.writing.linalg import Body, elementwise, reduce, reshape, retyped
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.symbolic import ONE, product


def keeping_dims(reduced: Value, source: Value, axes: Sequence[int]) -> Value:
    return reshape(reduced, [ONE if axis in axes else extent for axis, extent in enumerate(source.shape)])


def _finished(node: Node, reduced: Value, source: Value, axes: Sequence[int]) -> Value:
    result = retyped(reduced, source.element)
    return keeping_dims(result, source, axes) if attribute(node, "keep_dims") else result


def _reduction(name: str, combine: Body, start: Callable[[Element], float], types: tuple[str, ...] = NUMERIC) -> None:
    @converts(name, types=types, limits=CONSTANT_AXES)
    def convert(node: Node, x: Value, axes: Value) -> Value:
        return _finished(node, reduce(x, axes.axes(x.rank), combine, start(x.element)), x, axes.axes(x.rank))


_reduction("ReduceSum", operator.add, lambda _: 0)
_reduction("ReduceProd", operator.mul, lambda _: 1)
_reduction("ReduceMax", Number.maximum, lambda element: -math.inf if element.is_float else element.limits[0])
_reduction("ReduceMin", Number.minimum, lambda element: math.inf if element.is_float else element.limits[1])
_reduction("ReduceLogicalAnd", operator.and_, lambda _: 1, BOOLEAN)
_reduction("ReduceLogicalOr", operator.or_, lambda _: 0, BOOLEAN)


def mean(x: Value, axes: Sequence[int]) -> Value:
    """The mean along these axes. Integers are summed in 64 bits, where the sum of a narrow type doesn't wrap."""
    count = product(extent for axis, extent in enumerate(x.shape) if axis in axes)
    sums = reduce(x if x.element.is_float or x.element.dtype.bits == 64 else retyped(x, I64), axes, operator.add, 0)
    return elementwise(lambda total: total / Number.of_size(x.writer, count, total.element), sums)


@converts("ReduceMean", types=NUMERIC, limits=CONSTANT_AXES)
def reduce_mean(node: Node, x: Value, axes: Value) -> Value:
    return _finished(node, mean(x, axes.axes(x.rank)), x, axes.axes(x.rank))


def squares(x: Value) -> Value:
    def square(v: Number) -> Number:
        wide = v.to(F32)
        return wide * wide

    return elementwise(square, x, element=F32)


@converts("ReduceL1", types=NUMERIC, limits=CONSTANT_AXES)
def reduce_l1(node: Node, x: Value, axes: Value) -> Value:
    return _finished(
        node, reduce(elementwise(Number.__abs__, x), axes.axes(x.rank), operator.add, 0), x, axes.axes(x.rank)
    )


@converts("ReduceL2", types=NUMERIC, limits=f"{CONSTANT_AXES} Integers are squared and summed in f32.")
def reduce_l2(node: Node, x: Value, axes: Value) -> Value:
    roots = elementwise(lambda v: v.apply("math.sqrt"), reduce(squares(x), axes.axes(x.rank), operator.add, 0))
    rounded = roots if x.element.is_float else elementwise(lambda v: v.apply("math.round").to(I64), roots, element=I64)
    return _finished(node, rounded, x, axes.axes(x.rank))
