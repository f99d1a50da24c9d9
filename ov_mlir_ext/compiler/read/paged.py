"""Rules for our two ops on a paged KV cache. docs/architecture.md defines them."""

from __future__ import annotations

from collections.abc import Sequence

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.scalar import PRODUCT, Scalar, arithmetic, constant, index_value, node
from ov_mlir_ext.compiler.ir.sequences import Lookup, Sequences
from ov_mlir_ext.compiler.mlir import Operation, ir
from ov_mlir_ext.compiler.read.reader import Reader, reads
from ov_mlir_ext.compiler.read.scalars import dtype_of, refuse
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import LARGEST_HEAD, axes
from ov_mlir_ext.program.symbolic import ZERO, Expr, equal, less, minimum

_EXTRAS: tuple[list[str], ...] = ([], ["slopes"], ["sinks"], ["slopes", "sinks"])
_TENSORS = 7  # the operands before the scale


def _tensors(reader: Reader, operation: Operation, first: int, ranks: Sequence[int], are_floats: bool) -> list[Tensor]:
    """The operands from number `first` on, which must have these ranks, and be floats or else i32."""
    values = list(operation.operands)[first : first + len(ranks)]
    found = [reader.tensor(value) for value in values if isinstance(value.type, ir.RankedTensorType)]
    has_types = all(x.dtype.is_float if are_floats else x.dtype is DType.I32 for x in found)
    if [len(x.shape) for x in found] != list(ranks) or not has_types:
        kind = "float" if are_floats else "i32"
        raise refuse(operation, f"from operand {first} on, it takes {kind} tensors of the ranks {list(ranks)}")
    return found


def _number(operation: Operation, name: str, least: int) -> int:
    found = operation.attributes.get(name, None)
    if not isinstance(found, ir.IntegerAttr) or not least <= found.value < 2**31:
        raise refuse(operation, f"it needs the integer attribute `{name}`, of at least {least}")
    return int(found.value)


@reads("ov_mlir_ext.write_rows")
def _write_rows(reader: Reader, operation: Operation) -> Tensor:
    """Reads a write into a pool. The result has no meaning until the pass `write_pools` has taken it."""
    pool, rows = _tensors(reader, operation, 0, [3, 3], are_floats=True)
    (slots,) = _tensors(reader, operation, 2, [1], are_floats=False)
    is_alike = [x.type for x in operation.results] == [operation.operands[0].type] and pool.dtype is rows.dtype
    if not is_alike or pool.shape[1:] != rows.shape[1:] or any(n.constant is None for n in pool.shape[1:]):
        raise refuse(operation, "the pool, the rows and the result need one type, and one static shape of a row")
    reader.require(equal(slots.shape[0], rows.shape[0]), operation, "it needs one slot for each row")
    written = reader.define(operation, pool.shape, pool.load)
    written.rows_of = pool, rows, slots
    return written


def _sequences(reader: Reader, operation: Operation, tokens: Expr, slots: Expr) -> tuple[Sequences, Expr]:
    """The sequences that the op's tables describe, and the variable that counts the keys of one."""
    pasts, starts, blocks, first_blocks = _tensors(reader, operation, 3, [1] * 4, are_floats=False)
    size, (count,), (listed,) = _number(operation, "block_size", 1), pasts.shape, blocks.shape
    for table in (starts, first_blocks):
        reader.require(equal(table.shape[0], count + 1), operation, "a list of beginnings must end with the total")
    reader.require(less(0, count) * less(count, tokens + 1), operation, "each sequence needs a token")
    reader.require(less(0, listed) * less(size, slots + 1), operation, "there are no blocks")
    # The 1 keeps later passes from taking a sequence's length for a multiple of the block size.
    sequence, key = reader.fresh_variable(count), reader.fresh_variable(size * listed + 1)

    def lookup(table: Tensor, place: Expr, extent: Expr) -> Lookup:
        return Lookup(reader.fresh_variable(extent), table.load([place]))

    first_block = lookup(first_blocks, sequence, listed + 1)
    found = Sequences(
        sequence,
        start=lookup(starts, sequence, tokens + 1),
        end=lookup(starts, sequence + 1, tokens + 1),
        past=lookup(pasts, sequence, key.extent),
        first_block=first_block,
        block=lookup(blocks, minimum(first_block.index + key // size, listed - 1), slots // size),
        window=_number(operation, "window", 0),
    )
    return found, key


@reads("ov_mlir_ext.paged_attention")
def _paged_attention(reader: Reader, operation: Operation) -> Tensor:
    listed = operation.attributes.get("extras", [])
    names = [str(name).strip('"') for name in listed] if isinstance(listed, ir.ArrayAttr | list) else ["?"]
    if names not in _EXTRAS or len(operation.operands) != _TENSORS + 1 + len(names) or len(operation.results) != 1:
        raise refuse(operation, "it takes seven tensors and a scale, then the slopes and sinks that `extras` lists")
    query, keys, values = _tensors(reader, operation, 0, [3] * 3, are_floats=True)
    extras = dict(zip(names, _tensors(reader, operation, _TENSORS + 1, [1] * len(names), True), strict=True))
    heads, width, key_heads, result_width = (n.constant or 0 for n in (*query.shape[1:], *values.shape[1:]))
    is_grouped = key_heads and heads % key_heads == 0 and keys.shape[1:] == (values.shape[1], query.shape[2])
    if not is_grouped or not heads or not all(0 < n <= LARGEST_HEAD for n in (width, result_width)):
        raise refuse(operation, f"heads must be static, in equal groups, and of at most {LARGEST_HEAD} channels")
    scale = operation.operands[_TENSORS]
    if any(x.shape != query.shape[1:2] for x in extras.values()) or str(scale.type) != "f32":
        raise refuse(operation, "it takes an f32 scale, and one slope or sink for each head")
    reader.require(equal(keys.shape[0], values.shape[0]), operation, "its pools differ in length")

    token, head, column = axes(shape := (*query.shape[:2], values.shape[2]))
    sequences, key = _sequences(reader, operation, query.shape[0], keys.shape[0])
    size, depth = _number(operation, "block_size", 1), reader.fresh_variable(query.shape[2])
    place = [sequences.block.index * size + key % size, head // (heads // key_heads)]
    score = arithmetic("arith.mulf", reader.scalar(scale), PRODUCT)
    if "slopes" in extras:
        distance = node("arith.sitofp", DType.F32, [index_value(key - token - sequences.diagonal, DType.I32)])
        score = arithmetic("multiply_add", _in_f32(extras["slopes"].load([head])), distance, score)
    body = graph.attention(
        (query.load([token, head, depth]), keys.load([*place, depth]), values.load([*place, column])),
        score,
        _in_f32(extras["sinks"].load([head])) if "sinks" in extras else constant(float("-inf"), DType.F32),
        row=token,
        column=column,
        depth=depth,
        key=key,
        causal=True,
        sequences=sequences,
    )
    if token is ZERO or dtype_of(operation.results[0].type, operation) is not values.dtype:
        raise refuse(operation, "the number of tokens must be dynamic, and the result needs the values' type")
    return reader.define(operation, shape, lambda _: body)


def _in_f32(value: Scalar) -> Scalar:
    return value if value.dtype is DType.F32 else node("arith.extf", DType.F32, [value])
