"""NVIDIA's tensor cores through mma.sync."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce

from ov_mlir_ext.compiler.schedules.building.builder import Registers
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.shuffle import combine_across
from ov_mlir_ext.compiler.schedules.building.sizing import round_up
from ov_mlir_ext.compiler.schedules.operands.tiles import Pipeline, Tile, TileLayout
from ov_mlir_ext.compiler.schedules.units.base import Accumulator, Unit
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide, expr, less, minimum


class TensorCores(Unit):
    """A warp multiplies 16x16 by 16x8. targets/primitives/nvidia_twin.cl has the fragments' layouts."""

    least_columns = 16
    _warps = 1  # in a worker
    _layout = TileLayout

    @property
    def group_size(self) -> int:
        return 32 * self._warps * self.workers[0] * self.workers[1] * self.tiling.slices

    def padded(self, depth: int, columns: int) -> tuple[int, int]:
        return round_up(depth, 16), round_up(columns, 16)

    def layout(self, outer: int, depth: int, lies_along_outer: bool, is_right: bool) -> TileLayout:
        return self._layout(self.dtype, outer, depth, lies_along_outer)

    @property
    def _slice(self) -> Expr:
        return self.b.thread // (self.group_size // self.tiling.slices)

    def _corner(self, rows: int, columns: int) -> tuple[Expr, Expr]:
        """The row and column in the tile at which this warp's first block starts."""
        (down, across), warp = self.workers, self.b.thread // 32
        worker = warp // self._warps % (down * across)
        return worker // across * (rows // down) + warp % self._warps * 16, worker % across * (columns // across)

    def _blocks(self, outer: int, side: int) -> tuple[int, int]:
        """How many blocks of 16 a warp has along the left or the right side, and how far apart they are."""
        distance = 16 if side else 16 * self._warps
        return outer // self.workers[side] // distance, distance

    def _uninitialised(self, left: TileLayout, right: TileLayout) -> Accumulator:
        lane, (top, first) = self.b.thread % 32, self._corner(left.outer, right.outer)
        blocks, distance = self._blocks(left.outer, 0)
        return Accumulator(
            self.b.registers(2 * blocks, right.outer // self.workers[1] // 4, dtype=self.sum_type),
            (left.outer, right.outer),
            row=lambda r: top + r // 2 * distance + r % 2 * 8 + lane // 4,
            column=lambda c: first + c // 2 * 8 + lane % 4 * 2 + c % 2,
            run=2,
        )

    def accumulator(self, left: TileLayout, right: TileLayout) -> Accumulator:
        sums = self._uninitialised(left, right)
        sums.values.fill(0)
        return sums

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

    def _registers(self, tile: Tile, side: int, steps: int) -> Registers:
        return self.b.registers(self._blocks(tile.layout.outer, side)[0], steps, dtype=DType.I32, width=4)

    def _load(self, held: Registers, slot: Expr | int, tile: Tile, k: Expr | int, side: int) -> None:
        """Loads this worker's fragments at the `k`th 16 of its slice of the tile's depth."""
        start = self._corner(tile.layout.outer, tile.layout.outer)[side]
        depth = self._slice * (tile.layout.depth // self.tiling.slices) + k * 16
        count, distance = self._blocks(tile.layout.outer, side)
        for n in self.b.unrolled(count):
            held[n, slot] = self._fragments(tile, start + n * distance, depth, is_left=side == 0)

    def hold(self, left: Tile) -> Tile | Registers:
        held = self._registers(left, 0, left.layout.depth // 16)
        for k in self.b.unrolled(held.shape[1]):
            self._load(held, k, left, k, 0)
        return held

    def _multiply_column(self, into: Accumulator, left: Registers, slot: Expr | int, pair: Val, n: Expr) -> None:
        """Adds to the `n`th 16 of the worker's columns."""
        b, sums = self.b, into.values
        for m in b.unrolled(left.shape[0]):
            for half in range(2):
                places = [(2 * m + i, 4 * n + 2 * half + j) for i in range(2) for j in range(2)]
                operands = [left[m, slot], pair[2 * half], pair[2 * half + 1], b.vector([sums[p] for p in places])]
                result = b.primitive(f"mma_{self.instruction}", operands, self.sum_type, 4)
                for lane, place in enumerate(places):
                    sums[place] = result[lane]

    def multiply(self, into: Accumulator, left: Tile | Registers, right: Tile) -> None:
        b, (_, first) = self.b, self._corner(*into.shape)
        for k in b.unrolled(right.layout.depth // 16):
            held, slot = (self._registers(left, 0, 1), ZERO) if isinstance(left, Tile) else (left, k)
            if isinstance(left, Tile):
                self._load(held, slot, left, k, 0)
            for n in b.unrolled(into.values.shape[1] // 4):
                self._multiply_column(into, held, slot, self._fragments(right, first + n * 16, k * 16, False), n)

    def multiply_all(self, sums: Sequence[Accumulator], left: Tile, rights: Sequence[Tile], pipeline: Pipeline) -> None:
        """Builds a GEMM's main loop.

        Fragments are loaded one multiplication ahead, across the barrier too, so the tensor cores never wait.
        """
        b, depth, tiles = self.b, left.layout.depth // 16 // self.tiling.slices, [left, *rights]
        assert depth % 2 == 0
        assert pipeline.stages > 1
        held = [self._registers(tile, min(n, 1), 2) for n, tile in enumerate(tiles)]

        def load(stage: Expr, k: Expr) -> None:
            for n, tile in enumerate(tiles):
                self._load(held[n], k % 2, tile.at_stage(stage), k, min(n, 1))

        pipeline.arrive(ZERO)
        load(ZERO, ZERO)
        for step in b.loop(pipeline.steps, unroll=1):
            stage = pipeline.stage(step)
            for k in range(depth):
                if k + 1 < depth:
                    load(stage, expr(k + 1))
                else:
                    pipeline.finish_ahead(step)
                    pipeline.arrive(step + 1)
                    load(pipeline.stage(step + 1), ZERO)
                if k == 0:
                    pipeline.start_ahead(step)
                for into, right in zip(sums, held[1:], strict=True):
                    for n in b.unrolled(right.shape[0]):
                        self._multiply_column(into, held[0], k % 2, right[n, k % 2], n)

    def as_operand(self, values: Accumulator) -> Registers:
        """Packs softmax weights for the next product. Two result fragments make one left fragment, with no shuffle."""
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

    @property
    def gives_only_live_rows(self) -> bool:
        return True

    def result_bytes(self, rows: int, columns: int) -> int:
        return rows * (columns + 8) * 4 * self.tiling.slices

    def results(self, sums: Sequence[Accumulator], widest: int) -> Iterator[tuple[Expr, Expr, list[Val]]]:
        """Passes the sums through shared memory, so that stores coalesce and split-K slices are added up.

        Rows past the end repeat the last one, since a branch would keep the epilogue's loads from being issued
        together.
        """
        b, (rows, columns), slices = self.b, sums[0].shape, self.tiling.slices
        b.reuse_local()
        pitch, width = columns + 8, min(widest, 4)
        buffers = [b.local(DType.F32, slices * rows * pitch) for _ in sums]
        for shared, values in zip(buffers, sums, strict=True):
            for r in values.rows():
                for c in values.columns(2):
                    shared.store(
                        (self._slice * rows + values.row(r)) * pitch + values.column(c),
                        self._as_floats(values.read(r, c, 2)),
                    )
        b.barrier()
        in_a_row = columns // width
        assert self.live_rows is not None
        is_dynamic = any(symbol.extent is None for symbol in self.live_rows.symbols)
        wanted = minimum(self.live_rows, rows) if b.is_phase and is_dynamic else expr(rows)  # then it is mostly empty
        for n in b.loop(ceil_divide(wanted * in_a_row, b.group_size), unroll=8 if wanted.constant else 1):
            piece = n * b.group_size + b.thread
            for _ in b.when(less(piece, rows * in_a_row)):
                row, column = piece // in_a_row, piece % in_a_row * width
                row = b.pin(minimum(row, self.live_rows - 1), rows) if less(self.live_rows, rows) is not ZERO else row
                places = [(part * rows + row) * pitch + column for part in range(slices)]
                yield row, column, [reduce(Val.__add__, (staged.load(p, width) for p in places)) for staged in buffers]
