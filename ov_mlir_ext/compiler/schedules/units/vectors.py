"""A CPU core: one thread with wide vectors, and tiles that stay in its caches."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ov_mlir_ext.compiler.schedules.building.builder import Registers
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.sizing import round_up
from ov_mlir_ext.compiler.schedules.operands.tiles import Tile, TileLayout
from ov_mlir_ext.compiler.schedules.units.base import Accumulator, Unit
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ONE, Expr, ceil_divide, expr, minimum

_BLOCK_ROWS = 6


@dataclass(frozen=True)
class _InMemory(Accumulator):
    blocks: Expr = ONE

    @property
    def statistics_width(self) -> int:
        return self.vector

    def rows(self) -> Iterator[Expr]:
        return self.values.builder.loop(self.blocks * _BLOCK_ROWS)

    def read(self, r: Expr, c: Expr, width: int) -> Val:
        return self.values.memory.load(r * self.values.shape[1] + c, width)

    def write(self, r: Expr, c: Expr, run: Val) -> None:
        self.values.memory.store(r * self.values.shape[1] + c, run)


class VectorUnit(Unit):
    """A CPU's vectors.

    The microkernel holds 6 rows by 2 vectors of sums in AVX2's 16 registers, and 6 by 4 in AVX-512's 32.
    """

    least_columns = 16

    @property
    def group_size(self) -> int:
        return 1

    @property
    def _width(self) -> int:
        return self.b.target.vector_width

    def layout(self, outer: int, depth: int, lies_along_outer: bool, is_right: bool) -> TileLayout:
        return TileLayout(self.dtype, outer, depth, is_right or lies_along_outer, self._width * 4)

    def padded(self, depth: int, columns: int) -> tuple[int, int]:
        return depth, round_up(columns, self._width)

    def accumulator(self, left: TileLayout, right: TileLayout) -> Accumulator:
        b, width, rows = self.b, self._width, expr(left.outer)
        blocks = ceil_divide(minimum(self.live_rows or rows, rows), _BLOCK_ROWS)
        values = b.registers(left.outer, right.outer)
        sums = _InMemory(values, (left.outer, right.outer), expr, expr, width, width, blocks)
        for r in sums.rows():
            for c in sums.columns(width):
                sums.write(r, c, b.widen(0, width))
        return sums

    def multiply(self, into: Accumulator, left: Tile | Registers, right: Tile) -> None:
        assert isinstance(left, Tile)
        assert isinstance(into, _InMemory)
        b, width = self.b, self._width
        vectors = math.gcd(into.shape[1] // width, 4 if width == 16 else 2)
        block = [(r, v) for r in range(_BLOCK_ROWS) for v in range(vectors)]
        for panel in b.loop(into.shape[1] // (vectors * width)):
            columns = [(panel * vectors + v) * width for v in range(vectors)]
            for number in b.loop(into.blocks):
                top, sums = number * _BLOCK_ROWS, b.registers(_BLOCK_ROWS, vectors, width=width)
                for r, v in block:
                    sums[r, v] = into.read(top + r, columns[v], width)
                for k in b.loop(right.layout.depth, unroll=2):
                    across = [right.memory.load(right.offset(column, k), width) for column in columns]
                    for r in range(_BLOCK_ROWS):
                        factor = left.memory.load(left.offset(top + r, k))
                        for v in range(vectors):
                            sums[r, v] = b.multiply_add(factor, across[v], sums[r, v])
                for r, v in block:
                    into.write(top + r, columns[v], sums[r, v])

    def as_operand(self, values: Accumulator) -> Tile:
        return Tile(values.values.memory, TileLayout(DType.F32, *values.shape, piece_bytes=0))

    def operand_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * 4

    def combine_rows(self, values: Registers, combiner: str) -> None:
        """A horizontal reduction, since here a row is spread over the lanes of one vector."""
        b = self.b
        for r in b.loop(minimum(self.live_rows or expr(values.shape[0]), values.shape[0])):
            run = values[r]
            while run.width > 1:
                halves = (b.vector([run[n] for n in range(start, run.width, 2)]) for start in range(2))
                run = b.arithmetic(combiner, *halves)
            values[r] = run
