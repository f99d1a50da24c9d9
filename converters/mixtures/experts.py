"""Converts a mixture of experts so that a token reads only the experts that it chose.

A pair is a token with one of its choices. The experts run on blocks of pairs, and each block looks its weights up.
With few tokens, as in decoding, each pair is a block. With many, the pairs are sorted by expert into blocks of rows,
which makes a grouped GEMM. If the number of tokens is dynamic, both ways are there, and one of them is empty.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ov_mlir_ext.converters.arithmetic.grouped_matmul import BLOCK_ROWS, batched, chosen_matrices
from ov_mlir_ext.converters.elements import F32, I32, I64
from ov_mlir_ext.converters.indexing.scattering import flat_target
from ov_mlir_ext.converters.mixtures.graph import FEW_CHOICES, Mixture
from ov_mlir_ext.converters.registry import REGISTRY
from ov_mlir_ext.converters.survey import PortKey, Survey
from ov_mlir_ext.converters.writing.linalg import (
    filled,
    generate,
    joined,
    reduce,
    reduce_generated,
    require_shape,
    reshape,
    retyped,
    sum_generated,
)
from ov_mlir_ext.converters.writing.lines import scan, scatter
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, expr, less, minimum


@dataclass(frozen=True)
class _Blocks:
    """Tokens in blocks that each have one expert.

    `inputs` is [block, row, channel]. `rows` tells where each pair lies among all rows, by token and choice.
    """

    inputs: Value
    experts: Value
    rows: Value


def summed_experts(survey: Survey, mixture: Mixture, value_of: Callable[[PortKey], Value]) -> Value:
    """The weighted sum of each token's chosen experts, as [token, channel]."""
    tokens, experts, weights = value_of(mixture.tokens), mixture.experts, value_of(mixture.weights)
    count, each = tokens.shape[0], survey.values[mixture.choices].shape[1]
    message = "a mixture of experts has another number of gates than tokens"
    choices = require_shape(value_of(mixture.choices), [count, each], message)
    weights = require_shape(weights, [count * each, ONE] if mixture.is_grouped else choices.shape, message)
    weights = reshape(weights, choices.shape)
    if not mixture.are_plain:
        choices, weights = _as_scattered(choices, weights, experts)
    are_many = less(experts, count * each)
    ways = [] if are_many is ONE else [_in_pairs(tokens, choices, (1 - are_many) * count)]
    ways += [] if are_many is ZERO else [_by_expert(tokens, choices, are_many, experts)]
    run = _run_grouped if mixture.is_grouped else _run_tiled
    parts = [(run(survey, mixture, value_of, blocks), blocks.rows) for blocks in ways]
    if each.bounds[1] <= FEW_CHOICES:
        return joined([_weighted_sum(*part, weights) for part in parts], 0)
    outputs, rows = (joined(own, 0) for own in zip(*parts, strict=True))  # no reduction can run inside a Concat
    return _weighted_sum(outputs, rows, weights)


def _weighted_sum(outputs: Value, rows: Value, weights: Value) -> Value:
    """A sum of a few terms is spelled out. As elementwise work it can join an epilogue, such as a shared expert's."""
    count, each = rows.shape

    def term(at: Indices, choice: Indices) -> Number:
        return weights.at(at[0], *choice).to(F32) * outputs.at(rows.at(at[0], *choice), at[1]).to(F32)

    total = sum_generated([outputs, rows, weights], [count, outputs.shape[1]], each, term, FEW_CHOICES)
    return retyped(total, outputs.element)


def _as_scattered(choices: Value, weights: Value, experts: Expr) -> tuple[Value, Value]:
    """Choices that are in range, and weights that are 0 where a scatter would drop them or write over them."""
    number = partial(Number.of_size, choices.writer, element=I64)

    def wanted(token: Expr, choice: Expr) -> Number:
        return flat_target([choices.at(token, choice)], [experts], number(ZERO))

    def weight(at: Indices) -> Number:
        own = wanted(*at)
        counts = own.compare("ge", 0)
        for other in map(expr, range(1, choices.shape[1].constant or 0)):
            counts &= number(other).compare("le", number(at[1])) | wanted(at[0], other).compare("ne", own)
        return weights.at(*at).where(counts, 0)

    return (
        generate([choices], choices.shape, I32, lambda at: wanted(*at).maximum(0).to(I32)),
        generate([choices, weights], weights.shape, weights.element, weight),
    )


def _in_pairs(tokens: Value, choices: Value, count: Expr) -> _Blocks:
    each, number = choices.shape[1], partial(Number.of_size, tokens.writer, element=I32)
    shape = [count * each, ONE, tokens.shape[1]]
    return _Blocks(
        generate([tokens], shape, tokens.element, lambda at: tokens.at(at[0] // each, at[2])),
        generate([choices], shape[:1], choices.element, lambda at: choices.at(at[0] // each, at[0] % each)),
        generate([choices], [count, each], I32, lambda at: number(at[0] * each + at[1])),
    )


def _by_expert(tokens: Value, choices: Value, is_used: Expr, expert_count: Expr) -> _Blocks:
    """Sorts the tokens into blocks by expert, with a counting sort.

    Every size is 0 unless this way `is_used`, so that none of its kernels is launched then.
    """
    (count, each), number = choices.shape, partial(Number.of_size, tokens.writer, element=I32)
    pairs, experts = is_used * count * each, is_used * expert_count
    blocks = minimum(pairs, pairs // BLOCK_ROWS + expert_count)

    def expert_of(pair: Expr) -> Number:
        return choices.at(pair // each, pair % each).to(I32)

    hits = generate([choices], [experts, pairs], I32, lambda at: expert_of(at[1]).compare("eq", number(at[0])).to(I32))
    ranks, totals = scan(hits), reduce(hits, [1], operator.add, 0)

    def blocks_before(at: Indices, other: Indices) -> Number:
        needed = (totals.at(*other) + (BLOCK_ROWS - 1)) // BLOCK_ROWS
        return needed.where(number(other[0]).compare("lt", number(at[0])), 0)

    starts = reduce_generated([totals], [experts + is_used], [experts], I32, blocks_before, operator.add, 0)

    def row_of(at: Indices) -> Number:
        expert = expert_of(pair := at[0] * each + at[1])
        return starts.at(expert) * BLOCK_ROWS + ranks.at(expert, pair) - 1

    def has_ended(at: Indices, expert: Indices) -> Number:
        """1 if this expert's blocks end before the block `at`.

        Blocks that are left over take the first pair's expert, so no unchosen one is read.
        """
        block, own = number(at[0]), number(expert[0])
        is_spare = starts.at(experts).compare("le", block)
        return own.compare("lt", expert_of(ZERO)).where(is_spare, starts.at(expert[0] + 1).compare("le", block)).to(I32)

    rows = generate([choices, starts, ranks], [is_used * count, each], I32, row_of)
    targets = generate([rows], [is_used, pairs], I64, lambda at: rows.at(at[1] // each, at[1] % each).to(I64))
    owners = generate([rows], [is_used, pairs], I32, lambda at: number(at[1] // each))
    sources = scatter(targets, owners, filled([is_used, blocks * BLOCK_ROWS], number(ZERO)), "maxsi")

    def element(at: Indices) -> Number:
        return tokens.at(sources.at(ZERO, at[0] * BLOCK_ROWS + at[1]), at[2])

    inputs = generate([tokens, sources], [blocks, expr(BLOCK_ROWS), tokens.shape[1]], tokens.element, element)
    return _Blocks(
        inputs, reduce_generated([starts, choices], [blocks], [experts], I32, has_ended, operator.add, 0), rows
    )


def _run_tiled(survey: Survey, mixture: Mixture, value_of: Callable[[PortKey], Value], blocks: _Blocks) -> Value:
    """Converts the experts' nodes again, on the blocks. The result is [row, channel]."""
    values = {mixture.copies: blocks.inputs}
    for position in mixture.body:
        inputs = [values.get(port) or _chosen(value_of(port), blocks.experts) for port in survey.sources[position]]
        values |= _converted(survey, position, inputs)
    return _flat(values[mixture.result])


def _run_grouped(survey: Survey, mixture: Mixture, value_of: Callable[[PortKey], Value], blocks: _Blocks) -> Value:
    """As `_run_tiled`, for nodes that work on matrices. Those that read the sorted choices take the blocks' instead."""
    values, leading = {mixture.copies: _flat(blocks.inputs)}, blocks.inputs.shape[:2]
    for position in mixture.body:
        type_, ports = survey.nodes[position].get_type_name(), survey.sources[position]
        if type_ == "GroupedMatMul":
            rows = reshape(values[ports[0]], [*leading, values[ports[0]].shape[1]])
            values[position, 0] = _flat(batched(rows, chosen_matrices(value_of(ports[1]), blocks.experts)))
        elif type_ == "Gather":
            values[position, 0] = _flat(_biases(value_of(ports[0]), blocks))
        else:
            values |= _converted(survey, position, [values.get(port) or value_of(port) for port in ports])
    return values[mixture.result]


def _converted(survey: Survey, position: int, inputs: list[Value]) -> dict[PortKey, Value]:
    results = REGISTRY[survey.nodes[position].get_type_name()].convert(survey.nodes[position], *inputs)
    return {(position, n): x for n, x in enumerate(results if isinstance(results, list) else [results])}


def _flat(blocks: Value) -> Value:
    return reshape(blocks, [blocks.shape[0] * blocks.shape[1], blocks.shape[2]])


def _biases(table: Value, blocks: _Blocks) -> Value:
    shape, experts = [*blocks.inputs.shape[:2], table.shape[1]], blocks.experts
    return generate([table, experts], shape, table.element, lambda at: table.at(experts.at(at[0]), at[2]))


def _chosen(weights: Value, experts: Value) -> Value:
    """The weights of each block's expert, or the one matrix that all experts share."""
    return weights if weights.rank < 3 or weights.shape[0] is ONE else chosen_matrices(weights, experts)
