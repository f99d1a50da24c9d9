"""Gives a work-group of paged attention its sequence, and its tile of that sequence's queries.

The launch sizes follow from the numbers of tokens and sequences alone, so some work-groups find nothing to do.
"""

from __future__ import annotations

from collections.abc import Iterator

from ov_mlir_ext.compiler.ir.kernels import Attention, substituted
from ov_mlir_ext.compiler.ir.sequences import Sequences
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, expr, less, maximum, minimum, select, variable

_SEARCH_STRIDE = 16


def tiles_of(kernel: Attention, sequences: Sequences, rows: int) -> Expr:
    """How many tiles of queries a head gets.

    Decoding sequences get equally many. Otherwise the sequence s, which starts at the token t, has the tiles from
    `t // rows + s` on. That leaves it enough, and needs no table.
    """
    count = sequences.sequence.extent
    return count * _tiles_each(sequences, rows) if kernel.split else kernel.row.extent // rows + count


def _tiles_each(sequences: Sequences, rows: int) -> Expr:
    return ceil_divide(sequences.few * sequences.sharers, rows)


def entered(b: KernelBuilder, kernel: Attention, tile: Expr, rows: int) -> Iterator[tuple[Attention, Expr]]:
    """Branches on whether this tile has work. Gives the kernel for its sequence alone, and the tile's first row."""
    sequences = kernel.sequences
    assert sequences is not None
    each, count = _tiles_each(sequences, rows), sequences.sequence.extent
    sequence = b.pin(tile // each, count) if kernel.split else _search(b, sequences, tile, rows)
    lookups = sequences.start, sequences.end, sequences.past, sequences.first_block
    found = [b.index_from(at(x.value, [sequences.sequence], [sequence]), x.index.extent) for x in lookups]
    start, end, past, _ = found
    own_tile = tile % each if kernel.split else tile - start // rows - sequence
    first_row, end_row = start * sequences.sharers + own_tile * rows, end * sequences.sharers
    is_decoding = less(end - start, sequences.few + 1)
    for _ in b.when((is_decoding if kernel.split else 1 - is_decoding) * less(-1, own_tile) * less(first_row, end_row)):
        keys = b.pin(maximum(minimum(past + end - start, kernel.position.extent - 1), 1) - 1, kernel.position.extent)
        variables = [sequences.sequence, *(x.index for x in lookups), kernel.row, kernel.position]
        values = [sequence, *found, variable("row", end_row), variable("position", keys + 1)]
        yield substituted(kernel, binding(variables, values)), b.pin(first_row, kernel.row.extent)
        if b.target.closes_branches_with_barriers:
            b.barrier()


def _search(b: KernelBuilder, sequences: Sequences, tile: Expr, rows: int) -> Expr:
    """The last sequence whose first tile isn't after this one.

    It counts coarsely and then finely, since the loads of a count, unlike a bisection's, don't wait for each other.
    """
    count, found = sequences.sequence.extent, ZERO
    for stride in (_SEARCH_STRIDE, 1):
        steps = minimum(count - 1 - found, _SEARCH_STRIDE - 1) if stride == 1 else (count - 1) // stride
        passed = b.registers(1, dtype=DType.I32).fill(0)
        for n in b.loop(steps):
            candidate = b.pin(found + (n + 1) * stride, count)
            start = b.index_from(
                at(sequences.start.value, [sequences.sequence], [candidate]), sequences.start.index.extent
            )
            is_passed = b.op("arith.index_cast", [select(less(tile, start // rows + candidate), ZERO, ONE)], DType.I32)
            passed[0] = b.arithmetic("arith.addi", passed[0], is_passed)
        found = b.pin(found + b.pin(b.op("arith.index_cast", [passed[0]], DType.INDEX), count) * expr(stride), count)
    return found
