"""MatMul and Einsum."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from openvino import Node

from ov_mlir_ext.converters.registry import NUMERIC, attribute, converts
from ov_mlir_ext.converters.writing.linalg import (
    Indexed,
    broadcast_shape,
    contract,
    empty,
    generic,
    loop_names,
    require_shape,
    stretched,
)
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.symbolic import Expr, broadcast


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

    return contract(
        [operand(a, a_depth, loops[len(batch)]), operand(b, b_depth, loops[len(shape) - 1])], shape, len(loops)
    )


def _labels(subscript: str, rank: int) -> list[str]:
    """An Einsum operand's label for each axis.

    The axes of an ellipsis are numbered from its end, since that is where they broadcast from.
    """
    before, _, after = subscript.partition("...")
    return [*before, *map(str, reversed(range(rank - len(before) - len(after)))), *after]


def _einsum(operands: Sequence[tuple[Value, list[str]]], result: Sequence[str]) -> Value:
    labelled = [pair for x, labels in operands for pair in zip(labels, x.shape, strict=True)]
    letters = list(dict.fromkeys([*result, *(label for label, _ in labelled)]))
    extents = {letter: broadcast(*(extent for label, extent in labelled if label == letter)) for letter in letters}
    loops = dict(zip(letters, loop_names(len(letters)), strict=True))
    indexed = [stretched(x, [extents[c] for c in labels], [loops[c] for c in labels]) for x, labels in operands]
    shape, first = [extents[letter] for letter in result], operands[0][0]
    if len(letters) > len(result):
        return contract(indexed, shape, len(letters))
    blank = empty(first.writer, shape, first.element)
    return generic(indexed, (blank, loop_names(len(shape))), len(shape), lambda *x: reduce(operator.mul, x[:-1]))


@converts("Einsum", types=NUMERIC, limits="More than two operands are multiplied from left to right.")
def einsum(node: Node, *given: Value) -> Value:
    inputs, arrow, written = attribute(node, "equation").replace(" ", "").partition("->")
    operands = [(x, _labels(subscript, x.rank)) for x, subscript in zip(given, inputs.split(","), strict=True)]
    implicit = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    result = _labels(written if arrow else implicit, node.get_output_partial_shape(0).rank.get_length())
    while len(operands) > 2:
        needed = {*result, *(label for _, labels in operands[2:] for label in labels)}
        kept = [label for label in dict.fromkeys(operands[0][1] + operands[1][1]) if label in needed]
        operands[:2] = [(_einsum(operands[:2], kept), kept)]
    return _einsum(operands, result)
