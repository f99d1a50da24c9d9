"""Plain multiply-adds, for any GPU and for full f32 precision."""

from __future__ import annotations

import math
from collections.abc import Callable

from ov_mlir_ext.compiler.schedules.building.builder import Registers
from ov_mlir_ext.compiler.schedules.building.shuffle import combine_across
from ov_mlir_ext.compiler.schedules.building.sizing import power_of_two_above, round_up, tiles_over
from ov_mlir_ext.compiler.schedules.operands.tiles import Tile, TileLayout
from ov_mlir_ext.compiler.schedules.units.base import Accumulator, Unit
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import Expr


class ScalarUnit(Unit):
    """Register tiling: each thread keeps a small block of sums, and reads both operands as vectors of four."""

    @property
    def group_size(self) -> int:
        return self.workers[0] * self.workers[1]

    def padded(self, depth: int, columns: int) -> tuple[int, int]:
        run = min(4, power_of_two_above(tiles_over(columns, self.workers[1])))
        return round_up(depth, 4), round_up(columns, self.workers[1] * run)

    def _run(self, layout: TileLayout, side: int) -> int:
        """The vector width along a tile's lines. Across lines it is 1, so that neighbouring threads hit different
        banks.
        """
        return math.gcd(4, layout.outer // self.workers[side]) if layout.transposed else 1

    def _spread(self, layout: TileLayout, side: int) -> Callable[[Expr], Expr]:
        worker = self.b.thread % self.workers[1] if side else self.b.thread // self.workers[1]
        run = self._run(layout, side)
        return lambda n: (n // run * self.workers[side] + worker) * run + n % run

    def accumulator(self, left: TileLayout, right: TileLayout) -> Accumulator:
        values = self.b.registers(left.outer // self.workers[0], right.outer // self.workers[1]).fill(0)
        shape = (left.outer, right.outer)
        return Accumulator(values, shape, self._spread(left, 0), self._spread(right, 1), self._run(right, 1))

    def _four_deep(self, tile: Tile, depth: Expr, side: int) -> Registers:
        b, layout = self.b, tile.layout
        held, place, run = (
            b.registers(layout.outer // self.workers[side], 4),
            self._spread(layout, side),
            self._run(layout, side),
        )
        for n in b.unrolled(held.shape[0] // run):
            if layout.transposed:
                for k in b.unrolled(4):
                    loaded = tile.memory.load(tile.offset(place(n * run), depth + k), run)
                    for lane in range(run):
                        held[n * run + lane, k] = loaded[lane]
            else:
                loaded = tile.memory.load(tile.offset(place(n), depth), 4)
                for lane in range(4):
                    held[n, lane] = loaded[lane]
        return held

    def multiply(self, into: Accumulator, left: Tile | Registers, right: Tile) -> None:
        assert isinstance(left, Tile)
        b = self.b
        for step in b.loop(right.layout.depth // 4, unroll=2):
            a, x = self._four_deep(left, step * 4, 0), self._four_deep(right, step * 4, 1)
            for k in b.unrolled(4):
                for r in into.rows():
                    for c in into.columns():
                        into.values[r, c] = b.multiply_add(a[r, k], x[c, k], into.values[r, c])

    def as_operand(self, values: Accumulator) -> Tile:
        tile = Tile.allocate(self.b, TileLayout(DType.F32, *values.shape))
        for r in values.rows():
            for c in values.columns(values.run):
                tile.memory.store(tile.offset(values.row(r), values.column(c)), values.read(r, c, values.run))
        self.b.barrier()
        return tile

    def operand_bytes(self, rows: int, columns: int) -> int:
        return TileLayout(DType.F32, rows, columns).bytes + 2 * rows * self.workers[1] * 4

    def combine_rows(self, values: Registers, combiner: str) -> None:
        combine_across(self.b, values, combiner, lanes=self.workers[1])
