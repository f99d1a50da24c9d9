"""XMX for attention where the device has 2D block loads. Keys and values go from global memory straight to dpas."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ov_mlir_ext.compiler.ir.kernels import Contraction
from ov_mlir_ext.compiler.schedules.building.builder import Registers
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder
from ov_mlir_ext.compiler.schedules.building.ops import Memory
from ov_mlir_ext.compiler.schedules.building.sizing import tiles_over
from ov_mlir_ext.compiler.schedules.operands.surfaces import BLOCK_WIDTH, Matrix, operand_matrix
from ov_mlir_ext.compiler.schedules.operands.tiles import Copy, Operand, Pipeline, Tile, TileLayout
from ov_mlir_ext.compiler.schedules.units.base import Accumulator
from ov_mlir_ext.compiler.schedules.units.xmx import Xmx
from ov_mlir_ext.compiler.schedules.units.xmx_blocks_gemm import build_gemm, can_build_gemm
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, less, minimum

_STEPS_AHEAD = 2


@dataclass(frozen=True, kw_only=True)
class GlobalTile(Tile):
    """A tile that stays where it is. Its corner is `origin + stage * advance`, as (outer, depth)."""

    matrix: Matrix
    origin: tuple[Expr, Expr]
    advance: tuple[int, int]

    def at_stage(self, stage: Expr) -> Tile:
        return replace(self, stage=stage)

    def block_at(self, outer: Expr | int, depth: Expr | int) -> list[Memory | Expr]:
        line, position = (start + self.stage * step for start, step in zip(self.origin, self.advance, strict=True))
        return self.matrix.block_at(line, position + depth, down=outer)


class Prefetch:
    """Takes the place of a tile's copy. The sub-groups each bring a part of the tile into the cache."""

    is_async = False

    def __init__(
        self, b: KernelBuilder, matrix: Matrix, layout: TileLayout, origin: tuple[Expr, Expr], advance: tuple[int, int]
    ) -> None:
        self.b = b
        self.tile: Tile = GlobalTile(matrix.memory, layout, matrix=matrix, origin=origin, advance=advance)

    def start(self, step: Expr, stage: Expr, wanted: Expr) -> None:
        b, tile, workers = self.b, self.tile.at_stage(step), self.b.group_size // 16
        assert isinstance(tile, GlobalTile)
        across = tiles_over(tile.layout.depth, BLOCK_WIDTH)
        count = tiles_over(tile.layout.outer, 16) * across
        for n in range(tiles_over(count, workers)):
            part = (n * workers + b.sub_group()) % count
            b.primitive("prefetch_rows_16", tile.block_at(part // across * 16, part % across * BLOCK_WIDTH))

    def finish(self, stage: Expr) -> None:
        pass


class Prefetching(Pipeline):
    """A pipeline with no buffers, and so with no barriers. A step's stage is the step itself."""

    def prime(self, once: Sequence[Copy] = ()) -> None:
        staged = [copy for copy in once if not isinstance(copy, Prefetch)]
        for copy in staged:
            copy.start(ZERO, ZERO, ONE)
        if staged:
            self.b.barrier()

    def stage(self, step: Expr) -> Expr:
        return step

    def arrive(self, step: Expr) -> None:
        pass

    def start_ahead(self, step: Expr) -> None:
        ahead = self.b.pin(minimum(step + _STEPS_AHEAD, self.steps - 1), self.limit)
        for copy in self._by_delay[0]:
            copy.start(ahead, ahead, ONE)

    def finish_ahead(self, step: Expr) -> None:
        pass


class XmxOnBlocks(Xmx):
    stages_operands = has_spare_registers = False
    pipeline = Prefetching

    def can_read(self, operand: Operand) -> bool:
        return not operand.lies_along_outer and bool(operand_matrix(self.b, operand, self.dtype))

    def copy(self, operand: Operand, layout: TileLayout, origin: tuple[Expr, Expr], advance: tuple[int, int]) -> Copy:
        """A left operand that is read in every step, and not held in registers, still goes through shared memory."""
        is_direct = not operand.lies_along_outer and (any(advance) or self.tiling.holds_query)
        if is_direct and (matrix := operand_matrix(self.b, operand, self.dtype)):
            return Prefetch(self.b, matrix, layout, origin, advance)
        return super().copy(operand, layout, origin, advance)

    def can_build_gemm(self, kernel: Contraction) -> bool:
        return can_build_gemm(self.b, kernel, self.tiling)

    def build_gemm(self, kernel: Contraction) -> bool:
        build_gemm(self.b, kernel, self.tiling)
        return True

    def _left_rows(self, left: Tile, first: Expr, steps: int) -> Registers:
        if not isinstance(left, GlobalTile):
            return super()._left_rows(left, first, steps)
        b, rows = self.b, left.layout.outer // self.workers[0]
        held = b.registers(rows // 16, steps, dtype=DType.I32, width=8)
        for r in b.unrolled(rows // 16):
            for k in b.unrolled(steps):
                words = b.registers(1, dtype=DType.I32, width=8)
                b.primitive("read_transposed", [*left.block_at(b.sub_group() * rows + r * 16, (first + k) * 16), words])
                held[r, k] = words[0]
        return held

    def multiply(self, into: Accumulator, left: Tile | Registers, right: Tile) -> None:
        assert isinstance(right, GlobalTile)
        b, outer, steps = self.b, right.layout.outer, right.layout.depth // 16
        for pair in b.unrolled(tiles_over(steps, 2)):
            for top in (n * 32 for n in b.unrolled(tiles_over(outer, 32))):
                blocks = b.registers(2, 4, dtype=DType.I16, width=8)
                b.primitive("read_rows_32", [*right.block_at(top, pair * BLOCK_WIDTH), blocks])
                for k in self._up_to(steps, 2 * pair, 2):
                    held, slot = (self._left_rows(left, k, 1), ZERO) if isinstance(left, Tile) else (left, k)
                    for c in self._up_to(outer // 8, top // 8, 4):
                        self._add_block(into, c * 8, blocks[k - 2 * pair, c - top // 8], held, slot)

    def _up_to(self, end: int, first: Expr, count: int) -> Iterator[Expr]:
        return (first + n for n in self.b.unrolled(count) for _ in self.b.when(less(first + n, end)))
