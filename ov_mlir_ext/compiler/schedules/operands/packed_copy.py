"""Fills a GEMM's tile with compressed weights, which it dequantises two at a time in f16."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder
from ov_mlir_ext.compiler.schedules.operands.packed_weights import PackedWeights, Stream, as_packed, in_order
from ov_mlir_ext.compiler.schedules.operands.tiles import Operand, Tile
from ov_mlir_ext.program import features
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import Expr, less, minimum


def packed_copy(b: KernelBuilder, operand: Operand, tile: Tile, first: Expr) -> PackedCopy | None:
    """A copy that dequantises the weights. None unless they are integers with a scale in f16, and fill whole steps."""
    layout = tile.layout
    if not b.target.has_half_pairs or layout.dtype is not DType.F16 or layout.transposed:
        return None
    weights = as_packed(operand.value, operand.depth, parts=1)
    if weights is None or weights.bits == 16 or operand.depth.extent.factor % layout.depth:
        return None
    return (
        PackedCopy(b, operand, weights, tile, first) if not weights.scale or weights.scale.dtype is DType.F16 else None
    )


class PackedCopy:
    """Fills a tile with dequantised weights.

    The words stay packed in registers from `start` to `finish`. Lines past the last column repeat it.
    """

    is_async = False

    def __init__(self, b: KernelBuilder, operand: Operand, weights: PackedWeights, tile: Tile, first: Expr) -> None:
        b.features.add(features.PACKED_WEIGHTS)
        self.b, self.tile, self._run, self._in_a_line = b, tile, weights.run, tile.layout.depth // weights.run
        self._bits, self._pieces, columns = weights.bits, tile.layout.outer * self._in_a_line, operand.outer.extent
        self._places = [start + b.thread for start in range(0, self._pieces, b.group_size)]
        own = [b.pin(minimum(first + place // self._in_a_line, columns - 1), columns) for place in self._places]
        self._streams = [Stream(b, weights.of([operand.outer], [column]), 1) for column in own]

    def _each(self) -> Iterator[tuple[Stream, Expr, Expr]]:
        """This thread's runs, each with its line and its number in that line."""
        for stream, place in zip(self._streams, self._places, strict=True):
            for _ in self.b.when(less(place, self._pieces)):
                yield stream, self.b.pin(place // self._in_a_line, self.tile.layout.outer), place % self._in_a_line

    def start(self, step: Expr, stage: Expr, wanted: Expr) -> None:
        for stream, _, run in self._each():
            stream.fetch(0, step * self._in_a_line + run)

    def finish(self, stage: Expr) -> None:
        b, tile = self.b, self.tile.at_stage(stage)
        for stream, line, run in self._each():
            pairs, scale = stream.unpacked(0)
            if scale is not None:
                both = b.primitive("pack_f16", [scale, scale], DType.I32)
                pairs = (b.primitive("multiply_pairs", [pair, both], DType.I32) for pair in pairs)
            for start in range(0, self._run, 8):
                tile.memory.store(
                    tile.offset(line, run * self._run + start), in_order(b, [*islice(pairs, 4)], self._bits)
                )
