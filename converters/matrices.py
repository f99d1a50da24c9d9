"""MatMul, Einsum and Convolution: each is one sum of products."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from openvino import Node

from ov_mlir_ext.converters.linalg import (
    Indexed,
    broadcast_shape,
    empty,
    filled,
    generic,
    loop_names,
    require_shape,
    retyped,
    stretched,
    summed_as,
)
from ov_mlir_ext.converters.numbers import Number
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import FLOAT, NUMERIC, attribute, converts
from ov_mlir_ext.converters.values import Value
from ov_mlir_ext.converters.windows import padded, padding_of
from ov_mlir_ext.program.symbolic import ZERO, Expr, broadcast, less


def _contract(factors: Sequence[Indexed], shape: Sequence[Expr], loops: int) -> Value:
    """The first loops are the result's axes."""
    first = factors[0][0]
    element = summed_as(first.element)

    def add_product(*numbers: Number) -> Number:
        return numbers[-1] + reduce(operator.mul, [number.to(element) for number in numbers[:-1]])

    zeros = filled(shape, Number.constant(first.writer, 0, element))
    return retyped(generic(factors, (zeros, loop_names(len(shape))), loops, add_product), first.element)


def _common_size(a: Expr, b: Expr) -> Expr:
    return b if a.constant is None and b.constant is not None else a


@converts("MatMul", types=NUMERIC, limits="Integer types run without tiles.")
def matmul(node: Node, a: Value, b: Value) -> Value:
    # A vector has only the summed axis, and ignores its transpose flag.
    a_depth = -2 if a.rank > 1 and attribute(node, "transpose_a") else -1
    b_depth = -2 if b.rank > 1 and not attribute(node, "transpose_b") else -1
    batch, depth = broadcast_shape(a.shape[:-2], b.shape[:-2]), _common_size(a.shape[a_depth], b.shape[b_depth])
    shape = [*batch, *(x.shape[-3 - axis] for x, axis in ((a, a_depth), (b, b_depth)) if x.rank > 1)]
    loops = loop_names(len(shape) + 1)

    def operand(x: Value, depth_axis: int, outer_loop: str) -> Indexed:
        sizes = list(x.shape)
        sizes[depth_axis] = depth
        x = require_shape(x, sizes, "the inputs of a MatMul differ in the summed dimension")
        last = [loops[-1]] if x.rank == 1 else [outer_loop, loops[-1]] if depth_axis == -1 else [loops[-1], outer_loop]
        return stretched(x, [*batch, *sizes[-2:]], [*loops[: len(batch)], *last])

    return _contract(
        [operand(a, a_depth, loops[len(batch)]), operand(b, b_depth, loops[len(shape) - 1])], shape, len(loops)
    )


@converts("Einsum", types=NUMERIC, limits="One or two operands, an explicit result, and no ellipsis.")
def einsum(node: Node, *operands: Value) -> Value:
    inputs, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    if len(operands) > 2 or not arrow or "." in inputs:
        raise Refusal("it has more than two operands, an ellipsis or an implicit result")
    subscripts, letters = inputs.split(","), list(dict.fromkeys(result + inputs.replace(",", "")))
    labelled = [
        pair for labels, x in zip(subscripts, operands, strict=True) for pair in zip(labels, x.shape, strict=True)
    ]
    extents = {letter: broadcast(*(extent for labels, extent in labelled if labels == letter)) for letter in letters}
    loops = dict(zip(letters, loop_names(len(letters)), strict=True))
    indexed = [
        stretched(x, [extents[c] for c in labels], [loops[c] for c in labels])
        for labels, x in zip(subscripts, operands, strict=True)
    ]
    shape = [extents[letter] for letter in result]
    if len(letters) > len(result):
        return _contract(indexed, shape, len(letters))
    blank = empty(operands[0].writer, shape, operands[0].element)
    return generic(indexed, (blank, loop_names(len(shape))), len(shape), lambda *x: reduce(operator.mul, x[:-1]))


@converts("Convolution", types=FLOAT, limits="The kernel's shape is static, and padding isn't negative.")
def convolution(node: Node, x: Value, weights: Value) -> Value:
    window = [extent.constant for extent in weights.shape[2:] if extent.constant]
    if len(window) != x.rank - 2:
        raise Refusal("the shape of its kernel is dynamic or empty")
    strides, dilations = attribute(node, "strides"), attribute(node, "dilations")
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    padding = padding_of(node, x.shape[2:], spans, strides)
    if any(amount.bounds[0] < 0 and amount.constant is not None for pair in padding for amount in pair):
        raise Refusal("its padding is negative")
    x = require_shape(
        x, [x.shape[0], weights.shape[1], *x.shape[2:]], "a Convolution's input has the wrong number of channels"
    )
    x = padded(x, [(ZERO, ZERO)] * 2 + padding)
    for extent, span in zip(x.shape[2:], spans, strict=True):
        x.writer.require(less(span - 1, extent), "a Convolution's input is smaller than its kernel")
    shape = [
        x.shape[0],
        weights.shape[0],
        *((n - k) // s + 1 for n, k, s in zip(x.shape[2:], spans, strides, strict=True)),
    ]
    loops = loop_names(2 * x.rank - 1)
    (image, feature, *places), (channel, *taps) = loops[: x.rank], loops[x.rank :]
    reads = [f"{p} * {s} + {t} * {d}" for p, s, t, d in zip(places, strides, taps, dilations, strict=True)]
    return _contract([(x, [image, channel, *reads]), (weights, [feature, channel, *taps])], shape, len(loops))
