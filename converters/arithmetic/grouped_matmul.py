"""GroupedMatMul: runs of rows that each multiply a matrix of their own, as sorted tokens do their expert's.

It becomes a batched GEMM that looks its weights up. While there are no more rows than groups, each row is a batch.
With more, each group's rows are cut into blocks. If their number is dynamic, one way is empty.
"""

from __future__ import annotations

import operator
from functools import partial

from openvino import Node

from ov_mlir_ext.converters.elements import I32
from ov_mlir_ext.converters.registry import FLOAT, converts
from ov_mlir_ext.converters.writing.linalg import (
    contract,
    generate,
    joined,
    loop_names,
    reduce_generated,
    require_shape,
    reshape,
    retyped,
)
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, expr, less, maximum, minimum

BLOCK_ROWS = 64


@converts("GroupedMatMul", types=FLOAT, limits="Rows behind the last offset count to the last group.")
def grouped_matmul(node: Node, rows: Value, weights: Value, ends: Value | None = None) -> Value:
    groups, _, depth = weights.shape
    wanted = [*([groups] if ends is None else []), rows.shape[-2], depth]
    rows = require_shape(
        rows, wanted, "the inputs of a GroupedMatMul differ in their groups or in the summed dimension"
    )
    if ends is None:
        return batched(rows, weights)
    ends = retyped(require_shape(ends, [groups], "a GroupedMatMul needs one offset for each group"), I32)
    are_many = less(groups, rows.shape[0])
    ways = [] if are_many is ONE else [_row_by_row(rows, weights, ends, (1 - are_many) * rows.shape[0])]
    ways += [] if are_many is ZERO else [_in_blocks(rows, weights, ends, are_many)]
    return reshape(joined(ways, 0), [rows.shape[0], weights.shape[1]])


def chosen_matrices(weights: Value, choices: Value) -> Value:
    """For each batch, the matrix that it chooses from a stack."""
    shape = [choices.shape[0], *weights.shape[1:]]
    return generate([weights, choices], shape, weights.element, lambda at: weights.at(choices.at(at[0]), *at[1:]))


def batched(rows: Value, weights: Value) -> Value:
    batch, row, column, depth = loop_names(4)
    factors = [(rows, [batch, row, depth]), (weights, [batch, column, depth])]
    return contract(factors, [*rows.shape[:2], weights.shape[1]], 4)


def _groups_of(count: Expr, ends: Value, groups: Expr) -> Value:
    """The group of each of so many rows or blocks, given where each group ends."""
    number = partial(Number.of_size, ends.writer, element=I32)

    def has_ended(at: Indices, group: Indices) -> Number:
        return ends.at(*group).compare("le", number(at[0])).to(I32)

    return reduce_generated([ends], [count], [maximum(groups - 1, 0)], I32, has_ended, operator.add, 0)


def _row_by_row(rows: Value, weights: Value, ends: Value, count: Expr) -> Value:
    inputs = generate([rows], [count, ONE, rows.shape[1]], rows.element, lambda at: rows.at(at[0], at[2]))
    chosen = chosen_matrices(weights, _groups_of(count, ends, ends.shape[0]))
    return reshape(batched(inputs, chosen), [count, weights.shape[1]])


def _in_blocks(rows: Value, weights: Value, ends: Value, is_used: Expr) -> Value:
    """Every size is 0 unless this way `is_used`, so that none of its kernels is launched then."""
    count, groups, number = is_used * rows.shape[0], ends.shape[0], partial(Number.of_size, ends.writer, element=I32)
    blocks = minimum(count, count // BLOCK_ROWS + groups)

    def before(table: Value, group: Number) -> Number:
        return table.at(group - 1).where(group.compare("gt", 0), 0)

    def blocks_up_to(at: Indices, other: Indices) -> Number:
        own = number(other[0])
        end = ends.at(*other).where(own.compare("lt", number(groups - 1)), number(count))
        needed = (end - before(ends, own) + (BLOCK_ROWS - 1)) // BLOCK_ROWS
        return needed.where(own.compare("le", number(at[0])), 0)

    block_ends = reduce_generated([ends], [is_used * groups], [groups], I32, blocks_up_to, operator.add, 0)
    of_blocks, of_rows = _groups_of(blocks, block_ends, groups), _groups_of(count, ends, groups)

    def shift(group: Number) -> Number:
        """From a group's rows to their places in the blocks."""
        return before(block_ends, group) * BLOCK_ROWS - before(ends, group)

    def element(at: Indices) -> Number:
        return rows.at(number(at[0] * BLOCK_ROWS + at[1]) - shift(of_blocks.at(at[0])), at[2])

    shape = [blocks, expr(BLOCK_ROWS), rows.shape[1]]
    inputs = generate([rows, ends, block_ends, of_blocks], shape, rows.element, element)
    products = reshape(batched(inputs, chosen_matrices(weights, of_blocks)), [blocks * BLOCK_ROWS, weights.shape[1]])

    def result(at: Indices) -> Number:
        return products.at(number(at[0]) + shift(of_rows.at(at[0])), at[1])

    return generate([products, ends, block_ends, of_rows], [count, weights.shape[1]], products.element, result)
