"""The two ways to multiply tiles: tensor cores, and plain multiply-adds. The schedules are written against both."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ov_mlir_ext._dtypes import DType
from ov_mlir_ext._symbolic import ZERO, Expr, less
from ov_mlir_ext.compiler.schedules.builder import Builder, Registers, Val
from ov_mlir_ext.compiler.schedules.exchange import combine_across
from ov_mlir_ext.compiler.schedules.sizing import power_of_two_above, round_up, tiles_over
from ov_mlir_ext.compiler.schedules.tiles import Tile, TileLayout
from ov_mlir_ext.compiler.targets import Target, Tiling
from ov_mlir_ext.compiler.targets.description import Tilings


@dataclass(frozen=True)
class Accumulator:
    """A work-item's part of a tile of `shape`. `values[r, c]` is at `row(r)`, `column(c)`, in runs of `run` columns."""

    values: Registers
    shape: tuple[int, int]
    row: Callable[[Expr], Expr]
    column: Callable[[Expr], Expr]
    run: int

    def rows(self) -> Iterator[Expr]:
        return self.values.memory.builder.unrolled(self.values.shape[0])

    def columns(self, width: int = 1) -> Iterator[Expr]:
        return (n * width for n in self.values.memory.builder.unrolled(self.values.shape[1] // width))

    def read(self, r: Expr, c: Expr, width: int) -> Val:
        return self.values.memory.builder.vector([self.values[r, c + n] for n in range(width)])


class Unit(ABC):
    """A left operand is a tile, or registers that `hold` or `as_operand` gave."""

    def __init__(self, b: Builder, dtype: DType, tiling: Tiling) -> None:
        self.b, self.dtype, self.workers = b, dtype, tiling.workers

    @staticmethod
    def candidates(target: Target, dtype: DType) -> Tilings:
        return target.scalar_tilings if dtype is DType.F32 else target.matrix_tilings

    @staticmethod
    def make(b: Builder, dtype: DType, tiling: Tiling) -> Unit:
        return (ScalarUnit if dtype is DType.F32 else TensorCores)(b, dtype, tiling)

    @property
    @abstractmethod
    def group_size(self) -> int: ...

    @abstractmethod
    def padded(self, depth: int, columns: int) -> tuple[int, int]:
        """The least sizes at which it can multiply."""

    @abstractmethod
    def accumulator(self, left: TileLayout, right: TileLayout) -> Accumulator:
        """Zeros, laid out for a product of such tiles."""

    @abstractmethod
    def multiply(self, into: Accumulator, left: Tile | Registers, right: Tile) -> None: ...

    @abstractmethod
    def as_operand(self, values: Accumulator) -> Tile | Registers: ...

    @abstractmethod
    def operand_bytes(self, rows: int, columns: int) -> int:
        """The local memory that `as_operand` and two `combine_rows` take."""

    @abstractmethod
    def combine_rows(self, values: Registers, combiner: str) -> None:
        """Combines one value a row across the work-items that share the row."""

    @abstractmethod
    def results(self, values: Accumulator, widest: int) -> Iterator[tuple[Expr, Expr, Val]]:
        """Every run of the tile once in the work-group, with its row and column. Local memory is free for this."""

    def result_bytes(self, rows: int, columns: int) -> int:
        return 0

    def hold(self, left: Tile) -> Tile | Registers:
        return left


class TensorCores(Unit):
    """Sub-groups of 32 multiply 16x16 by 16x8. targets/nvidia_twin.cl has the lane layouts."""

    @property
    def group_size(self) -> int:
        return 32 * self.workers[0] * self.workers[1]

    def padded(self, depth: int, columns: int) -> tuple[int, int]:
        return round_up(depth, 16), round_up(columns, 16)

    def _corner(self, rows: int, columns: int) -> tuple[Expr, Expr]:
        worker = self.b.thread // 32
        return worker // self.workers[1] * (rows // self.workers[0]), worker % self.workers[1] * (
            columns // self.workers[1]
        )

    def accumulator(self, left: TileLayout, right: TileLayout) -> Accumulator:
        lane, (top, first) = self.b.thread % 32, self._corner(left.outer, right.outer)
        values = self.b.registers(left.outer // self.workers[0] // 8, right.outer // self.workers[1] // 4).fill(0)
        return Accumulator(
            values,
            (left.outer, right.outer),
            row=lambda r: top + r * 8 + lane // 4,
            column=lambda c: first + c // 2 * 8 + lane % 4 * 2 + c % 2,
            run=2,
        )

    def _fragments(self, tile: Tile, outer: Expr, depth: Expr, is_left: bool) -> Val:
        """A 16x16 block as four 8x8 matrices: one left fragment, or two right ones."""
        lane = self.b.thread % 32
        minor, major = lane // 8 % 2 * 8, lane // 16 * 8
        outer, depth = (outer + minor, depth + major) if is_left else (outer + major, depth + minor)
        if tile.layout.transposed:
            name, offset = "load_matrices_transposed", tile.offset(outer, depth + lane % 8)
        else:
            name, offset = "load_matrices", tile.offset(outer + lane % 8, depth)
        fragments: Val = self.b.primitive(name, [tile.memory, offset], DType.I32, 4)
        return fragments

    def _left_fragments(self, left: Tile, depth: Expr, steps: int) -> Registers:
        b, (top, _) = self.b, self._corner(left.layout.outer, 0)
        held = b.registers(left.layout.outer // self.workers[0] // 16, steps, dtype=DType.I32, width=4)
        for m in b.unrolled(held.shape[0]):
            for k in b.unrolled(steps):
                held[m, k] = self._fragments(left, top + m * 16, depth + k * 16, is_left=True)
        return held

    def hold(self, left: Tile) -> Registers:
        return self._left_fragments(left, ZERO, left.layout.depth // 16)

    def multiply(self, into: Accumulator, left: Tile | Registers, right: Tile) -> None:
        b, sums, (_, first) = self.b, into.values, self._corner(*into.shape)
        for k in b.unrolled(right.layout.depth // 16):
            held, step = (self._left_fragments(left, k * 16, 1), ZERO) if isinstance(left, Tile) else (left, k)
            for n in b.unrolled(sums.shape[1] // 4):
                pair = self._fragments(right, first + n * 16, k * 16, is_left=False)
                for m in b.unrolled(sums.shape[0] // 2):
                    for half in range(2):
                        places = [(2 * m + i, 4 * n + 2 * half + j) for i in range(2) for j in range(2)]
                        operands = [
                            held[m, step],
                            pair[2 * half],
                            pair[2 * half + 1],
                            b.vector([sums[p] for p in places]),
                        ]
                        result = b.primitive(f"mma_{self.dtype.value}", operands, DType.F32, 4)
                        for lane, place in enumerate(places):
                            sums[place] = result[lane]

    def as_operand(self, values: Accumulator) -> Registers:
        """Two neighbouring result fragments have the layout of one left fragment, so nothing changes lanes."""
        b, sums = self.b, values.values
        held = b.registers(sums.shape[0] // 2, sums.shape[1] // 4, dtype=DType.I32, width=4)
        for m in b.unrolled(held.shape[0]):
            for k in b.unrolled(held.shape[1]):
                pairs = [[sums[2 * m + i, 4 * k + j], sums[2 * m + i, 4 * k + j + 1]] for j in (0, 2) for i in (0, 1)]
                held[m, k] = b.vector([b.primitive(f"pack_{self.dtype.value}", pair, DType.I32) for pair in pairs])
        return held

    def operand_bytes(self, rows: int, columns: int) -> int:
        return 0

    def combine_rows(self, values: Registers, combiner: str) -> None:
        combine_across(self.b, values, combiner, lanes=4)

    def result_bytes(self, rows: int, columns: int) -> int:
        return rows * (columns + 8) * 4

    def results(self, values: Accumulator, widest: int) -> Iterator[tuple[Expr, Expr, Val]]:
        """A lane holds only pairs, so the tile goes through local memory to be stored in whole lines."""
        b, (rows, columns), width = self.b, values.shape, min(widest, 4)
        b.reuse_local()
        pitch = columns + 8
        board = b.local(DType.F32, rows * pitch)
        for r in values.rows():
            for c in values.columns(2):
                board.store(values.row(r) * pitch + values.column(c), values.read(r, c, 2))
        b.barrier()
        in_a_row = columns // width
        for n in b.loop(tiles_over(rows * in_a_row, b.group_size), unroll=4):
            piece = n * b.group_size + b.thread
            for _ in b.when(less(piece, rows * in_a_row)):
                row, column = piece // in_a_row, piece % in_a_row * width
                yield row, column, board.load(row * pitch + column, width)


class ScalarUnit(Unit):
    """Each work-item keeps a small block of sums, and reads both operands four at a time."""

    @property
    def group_size(self) -> int:
        return self.workers[0] * self.workers[1]

    def padded(self, depth: int, columns: int) -> tuple[int, int]:
        run = min(4, power_of_two_above(tiles_over(columns, self.workers[1])))
        return round_up(depth, 4), round_up(columns, self.workers[1] * run)

    def _run(self, layout: TileLayout, side: int) -> int:
        """Runs follow the tile's lines. Across lines, neighbouring work-items take neighbours, in distinct banks."""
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
                        into.values[r, c] = b.arithmetic("math.fma", a[r, k], x[c, k], into.values[r, c])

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

    def results(self, values: Accumulator, widest: int) -> Iterator[tuple[Expr, Expr, Val]]:
        width = min(widest, values.run)
        for r in values.rows():
            for c in values.columns(width):
                yield values.row(r), values.column(c), values.read(r, c, width)
