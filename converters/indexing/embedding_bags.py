"""The EmbeddingBag family: sums of an embedding's rows. Bags of one size are a reduction, and others a scatter."""

from __future__ import annotations

import operator
from collections.abc import Callable

from openvino import Node

from ov_mlir_ext.converters.elements import I32, I64
from ov_mlir_ext.converters.indexing.searching import count_before
from ov_mlir_ext.converters.registry import FROM_SHAPES, NUMERIC, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import (
    elementwise,
    filled,
    generate,
    reduce_generated,
    require_shape,
    reshape,
    retyped,
)
from ov_mlir_ext.converters.writing.lines import scatter, widened
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, maximum, product

_OUT_OF_RANGE = "An index out of range adds 0."


def _row_at(table: Value, index: Number, column: Expr) -> Number:
    index, rows = index.to(I64), Number.of_size(table.writer, table.shape[0], I64)
    is_inside = index.compare("ge", 0) & index.compare("lt", rows)
    return table.at(index, column).to(widened(table.element)).where(is_inside, 0)


def _terms(
    table: Value, indices: Value, weights: Value | None
) -> tuple[list[Value], Callable[[Indices, Expr], Number]]:
    """The tensors that the sums read, and the term for a place among the indices and a column."""
    flat = reshape(table, [table.shape[0], product(table.shape[1:])])
    factors = weights and require_shape(weights, indices.shape, "a bag's weights don't fit its indices")

    def term(place: Indices, column: Expr) -> Number:
        value = _row_at(flat, indices.at(*place), column)
        return value * factors.at(*place).to(value.element) if factors else value

    return [flat, indices, *filter(None, [factors])], term


@converts("EmbeddingBagPacked", "EmbeddingBagPackedSum", types=NUMERIC, limits=_OUT_OF_RANGE)
def packed_bags(node: Node, table: Value, indices: Value, weights: Value | None = None) -> Value:
    (sources, term), (bags, each), wide = _terms(table, indices, weights), indices.shape, widened(table.element)
    shape = [bags, product(table.shape[1:])]
    sums = reduce_generated(sources, shape, [each], wide, lambda at, n: term((at[0], *n), at[1]), operator.add, 0)
    if mode_of(node, "reduction") == "mean":
        sums = elementwise(lambda v: v / Number.of_size(table.writer, maximum(each, 1), wide), sums)
    return reshape(retyped(sums, table.element), [bags, *table.shape[1:]])


def _in_bags(
    node: Node, table: Value, indices: Value, owners: Value, bags: Expr, default: Value | None, weights: Value | None
) -> Value:
    """`owners` has the bag of each index. An empty bag gets the default row, or else zeros."""
    (sources, term), (count,), wide = _terms(table, indices, weights), indices.shape, widened(table.element)
    flat = sources[0]

    def summed(values: Value) -> Value:
        targets = generate([owners], values.shape, I64, lambda at: owners.at(at[1]).to(I64))
        zeros = filled([values.shape[0], bags], Number.constant(table.writer, 0, values.element))
        return scatter(targets, values, zeros, "addf" if values.element.is_float else "addi")

    sums = summed(generate(sources, [flat.shape[1], count], wide, lambda at: term(at[1:], at[0])))
    sizes = summed(filled([ONE, count], Number.constant(table.writer, 1, I32)))

    def element(at: Indices) -> Number:
        total, size = sums.at(at[1], at[0]), sizes.at(ZERO, at[0])
        total = total / size.maximum(1).to(wide) if mode_of(node, "reduction") == "mean" else total
        return total.where(size.compare("gt", 0), _row_at(flat, default.scalar(), at[1])) if default else total

    result = generate([sums, sizes, flat, *filter(None, [default])], [bags, flat.shape[1]], wide, element)
    return reshape(retyped(result, table.element), [bags, *table.shape[1:]])


@converts("EmbeddingBagOffsets", "EmbeddingBagOffsetsSum", types=NUMERIC, limits=_OUT_OF_RANGE)
def bags_by_offsets(
    node: Node, table: Value, indices: Value, offsets: Value, default: Value | None = None, weights: Value | None = None
) -> Value:
    def owner(at: Indices) -> Number:
        place = Number.of_size(table.writer, at[0], offsets.element)
        return count_before(place, offsets.shape[0], offsets.at, counts_equal=True) - 1

    owners = generate([offsets], indices.shape, I32, owner)
    return _in_bags(node, table, indices, owners, offsets.shape[0], default, weights)


@converts("EmbeddingSegmentsSum", types=NUMERIC, limits=f"The number of segments {FROM_SHAPES} {_OUT_OF_RANGE}")
def bags_by_segments(node: Node, table: Value, indices: Value, segments: Value, count: Value, *others: Value) -> Value:
    owners = require_shape(segments, indices.shape, "an EmbeddingSegmentsSum needs a segment for each index")
    (bags,), (default, weights, *_) = count.sizes("number of segments"), (*others, None, None)
    return _in_bags(node, table, indices, owners, bags, default, weights)
