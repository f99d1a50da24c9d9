"""PagedAttentionExtension becomes two writes into its pools, and one op that reads them.

The node changes its caches in place. Here their new values are two more results, behind the node's own.
"""

from __future__ import annotations

from openvino import Node

from ov_mlir_ext.converters.elements import F32, I32
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import FLOAT, attribute, converts
from ov_mlir_ext.converters.states import PAGED_ATTENTION
from ov_mlir_ext.converters.writing.linalg import empty, generate, reduce_generated, reshape, retyped
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.converters.writing.writer import tensor_type
from ov_mlir_ext.program.shapes import LARGEST_HEAD, Indices
from ov_mlir_ext.program.states import BLOCK_SIZE
from ov_mlir_ext.program.symbolic import ZERO, Expr, equal, expr, product

_SINKS = 20
# The inputs that are empty unless a feature is in use, by their numbers.
_FEATURES = {
    14: "rotates cached keys",
    17: "skips blocks of keys (XAttention)",
    22: "scores blocks for eviction",
    25: "lets some tokens see later ones",
    26: "has a mask between its queries",
}
_MOST_INPUTS = 28


@converts(
    PAGED_ATTENTION,
    types=FLOAT,
    limits="Only in openvino-genai's pipelines. No eviction, sparse attention, shared caches or two-way image tokens.",
    has_pools=True,
)
def paged_attention(node: Node, *inputs: Value) -> list[Value]:
    _check_features(node, inputs)
    query, key, value, key_pool, value_pool, *tables, scale, window, slopes = inputs[:12]
    writer, tokens, width = query.writer, query.shape[0], key_pool.shape[2].constant or 0
    heads, result_width = (query.shape[1].constant or 0) // width, value_pool.shape[2].constant or 0
    if not heads or max(width, result_width) > LARGEST_HEAD:
        raise Refusal(f"its heads are dynamic, or larger than {LARGEST_HEAD}")
    slots = _slots(tokens, *tables)
    pools = [_with_rows(pool, rows, slots) for pool, rows in ((key_pool, key), (value_pool, value))]
    given = {"slopes": slopes, "sinks": inputs[_SINKS]}
    extras = {name: reshape(x, [expr(heads)]) for name, x in given.items() if ZERO not in x.shape}
    operands = [reshape(query, [tokens, expr(heads), expr(width)]), *pools, *tables, *extras.values()]
    names, types = [x.name for x in operands], [x.type for x in operands]
    factor = Number.constant(writer, width**-0.5, F32) if ZERO in scale.shape else scale.scalar().to(F32)
    names.insert(len(names) - len(extras), factor.name)
    types.insert(len(types) - len(extras), "f32")
    listed, shape = ", ".join(f'"{name}"' for name in extras), (tokens, expr(heads), expr(result_width))
    attributes = f"block_size = {BLOCK_SIZE}, window = {max(window.integers('window')[0], 0)}, extras = [{listed}]"
    signature = f"({', '.join(types)}) -> {tensor_type(shape, value_pool.element)}"
    name = writer.op(f'"ov_mlir_ext.paged_attention"({", ".join(names)}) {{{attributes}}} : {signature}')
    result = retyped(Value.named(writer, name, value_pool.element, shape), query.element)
    scores = [empty(writer, [ZERO], query.element) for _ in node.outputs()[1:]]
    return [reshape(result, [tokens, product(shape[1:])]), *scores, *pools]


def _check_features(node: Node, inputs: tuple[Value, ...]) -> None:
    if not _SINKS < len(inputs) <= _MOST_INPUTS:
        raise Refusal(f"it has {len(inputs)} inputs, as no version that we know has")
    if any(output.get_target_inputs() for output in node.outputs()[1:]):
        raise Refusal("its attention scores are read, as cache eviction does")
    if not attribute(node, "write_kv_cache", True):
        raise Refusal("it reads another layer's cache")
    for number, feature in _FEATURES.items():
        if number < len(inputs) and ZERO not in inputs[number].shape:
            raise Refusal(f"it {feature}")


def _slots(tokens: Expr, pasts: Value, starts: Value, blocks: Value, first_blocks: Value) -> Value:
    """Each token's row in the pools. All layers write the same text, which MLIR then merges."""

    def has_ended(at: Indices, sequence: Indices) -> Number:
        return starts.at(sequence[0] + 1).compare("le", Number.of_size(starts.writer, at[0], I32)).to(I32)

    owners = reduce_generated([starts], [tokens], pasts.shape, I32, has_ended, Number.__add__, 0)

    def slot(at: Indices) -> Number:
        sequence = owners.at(*at)
        position = Number.of_size(starts.writer, at[0], I32) - starts.at(sequence) + pasts.at(sequence)
        block = blocks.at(first_blocks.at(sequence) + (position >> BLOCK_SIZE.bit_length() - 1))
        return block * BLOCK_SIZE + (position & BLOCK_SIZE - 1)

    return generate([owners, pasts, starts, blocks, first_blocks], [tokens], I32, slot)


def _with_rows(pool: Value, rows: Value, slots: Value) -> Value:
    pool.writer.require(equal(rows.shape[0], slots.shape[0]), "paged attention's inputs differ in their tokens")
    operands = [pool, reshape(retyped(rows, pool.element), [slots.shape[0], *pool.shape[1:]]), slots]
    names, types = ", ".join(x.name for x in operands), ", ".join(x.type for x in operands)
    name = pool.writer.op(f'"ov_mlir_ext.write_rows"({names}) : ({types}) -> {pool.type}')
    return Value.named(pool.writer, name, pool.element, pool.shape)
