"""Matrix operands on their way through local memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ov_mlir_ext._dtypes import DType
from ov_mlir_ext._symbolic import ONE, ZERO, Expr, expr, less, variable, xor
from ov_mlir_ext.compiler.runs import advances_along, lane_of, run_width
from ov_mlir_ext.compiler.scalar import Scalar
from ov_mlir_ext.compiler.schedules.builder import Builder, Memory, Val
from ov_mlir_ext.compiler.schedules.evaluate import KernelBuilder, aligned_start, at
from ov_mlir_ext.compiler.schedules.sizing import tiles_over

_MOST_PREFETCHED = 32  # floats that a work-item holds for one operand while it computes


@dataclass(frozen=True)
class Operand:
    """A matrix as a computation over two variables. A product sums over `depth`."""

    value: Scalar
    outer: Expr
    depth: Expr

    @property
    def lies_along_outer(self) -> bool:
        offsets = [load.indices[0] for load in self.value.find("load") if load.depends_on(self.depth)]
        along_depth = any(advances_along(offset, self.depth) and offset.depends_on(self.outer) for offset in offsets)
        return not along_depth and any(advances_along(offset, self.outer) for offset in offsets)


@dataclass(frozen=True)
class TileLayout:
    """Lines follow the operand's layout in global memory: along `depth`, or along `outer` if `transposed`.

    Reading 16 bytes from each of 8 lines must touch every bank once. So 16-bit tiles permute the 16-byte pieces of a
    line by its number, which keeps asynchronous copies dense, and f32 tiles are padded.
    """

    dtype: DType
    outer: int
    depth: int
    transposed: bool = False
    piece_bytes: int = 16

    @property
    def lines(self) -> int:
        return self.depth if self.transposed else self.outer

    @property
    def length(self) -> int:
        return self.outer if self.transposed else self.depth

    @property
    def piece(self) -> int:
        return self.piece_bytes * 8 // self.dtype.bits

    @property
    def pitch(self) -> int:
        return self.length if self.dtype.bits == 16 else self.length + self.piece

    @property
    def elements(self) -> int:
        return self.lines * self.pitch

    @property
    def bytes(self) -> int:
        return self.dtype.bytes_for(self.elements)

    def offset(self, line: Expr, position: Expr) -> Expr:
        if self.dtype.bits == 16:
            ways = math.gcd(self.length // 8, 8)  # this many of 8 lines would start in the same bank
            piece = xor(position // 8 % ways, line // (8 // ways) % ways)
            position = position // (8 * ways) * (8 * ways) + piece * 8 + position % 8
        return line * self.pitch + position


@dataclass(frozen=True)
class Tile:
    """One stage of a ring of buffers in local memory."""

    memory: Memory
    layout: TileLayout
    stage: Expr = ZERO

    @staticmethod
    def allocate(b: Builder, layout: TileLayout, stages: int = 1) -> Tile:
        return Tile(b.local(layout.dtype, layout.elements * stages), layout)

    def at_stage(self, stage: Expr) -> Tile:
        return Tile(self.memory, self.layout, stage)

    def offset(self, outer: Expr, depth: Expr) -> Expr:
        line, position = (depth, outer) if self.layout.transposed else (outer, depth)
        return self.stage * self.layout.elements + self.layout.offset(line, position)


class TileCopy:
    """Fills a tile, with zeros past the operand's edges. Work may go on between `start` and `finish`.

    The tile's corner is `origin + step * advance`, as (outer, depth).
    """

    def __init__(
        self,
        b: KernelBuilder,
        operand: Operand,
        tile: Tile,
        origin: tuple[Expr, Expr],
        advance: tuple[int, int] = (0, 0),
    ) -> None:
        self.b, self.operand, self.tile, self.origin, self.advance = b, operand, tile, origin, advance
        layout = tile.layout
        self._along = operand.outer if layout.transposed else operand.depth
        self._width = run_width(self._along.extent, math.gcd(layout.piece, layout.length))
        self._rounds = tiles_over(layout.lines * layout.length // self._width, b.group_size)
        self.is_async = self._is_plain_copy()
        fits = advance != (0, 0) and self._rounds * self._width <= _MOST_PREFETCHED and not self.is_async
        self._held = b.registers(self._rounds, width=self._width) if fits else None

    def _is_plain_copy(self) -> bool:
        load, layout = self.operand.value.unwidened, self.tile.layout
        if load.op != "load" or load.dtype is not layout.dtype or layout.dtype.bits != 16 or self._width != 8:
            return False
        run = variable("run", self._along.extent // 8) * 8 + lane_of(8)
        return aligned_start(at(load, [self._along], [run]).indices[0], 8) is not None

    def _pieces(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """This work-item's runs: a number for each, and its place in the tile as (outer, depth)."""
        b, layout = self.b, self.tile.layout
        in_a_line = layout.length // self._width
        in_registers = self.is_async or self._held or self._rounds <= 16
        for n in b.unrolled(self._rounds) if in_registers or b.target.is_serial else b.loop(self._rounds, unroll=16):
            piece = n * b.group_size + b.thread
            for _ in b.when(less(piece, layout.lines * in_a_line)):
                line, position = piece // in_a_line, piece % in_a_line * self._width
                if self._rounds * b.group_size > layout.lines * in_a_line:
                    line = b.pin(line, layout.lines)
                yield (n, position, line) if layout.transposed else (n, line, position)

    def start(self, step: Expr, stage: Expr, wanted: Expr) -> None:
        b, operand, tile, width = self.b, self.operand, self.tile.at_stage(stage), self._width
        for n, outer, depth in self._pieces():
            place = [
                origin + step * advance + own
                for origin, advance, own in zip(self.origin, self.advance, (outer, depth), strict=True)
            ]
            inside = wanted * less(place[0], operand.outer.extent) * less(place[1], operand.depth.extent)
            place[0 if tile.layout.transposed else 1] += lane_of(width)
            value = at(operand.value, [operand.outer, operand.depth], place)
            if self.is_async:
                load = value.unwidened
                source = [b.inputs[load.detail.position], load.indices[0] - lane_of(width)]
                b.primitive("copy_async", [tile.memory, tile.offset(outer, depth), *source, b.truth(inside)])
                continue
            run = b.branch(inside, partial(b.evaluate, value, width), partial(b.number, 0), DType.F32, width)
            if self._held:
                self._held[n] = run
            else:
                self._put(tile, outer, depth, run)

    def finish(self, stage: Expr) -> None:
        if self._held:
            for n, outer, depth in self._pieces():
                self._put(self.tile.at_stage(stage), outer, depth, self._held[n])

    def _put(self, tile: Tile, outer: Expr, depth: Expr, run: Val) -> None:
        tile.memory.store(tile.offset(outer, depth), self.b.convert_float(run, tile.layout.dtype))


class Pipeline:
    """Brings in the tiles of later steps while a loop works on those of one step, for one barrier a step.

    Each step calls `arrive`, `start_ahead` and `finish_ahead`. There are `steps` of them, and `limit` at most.
    """

    def __init__(self, b: KernelBuilder, copies: Sequence[TileCopy], steps: Expr, limit: Expr, stages: int) -> None:
        self.b, self.copies, self.steps, self.limit, self.stages = b, copies, steps, limit, stages
        self._is_async = any(copy.is_async for copy in copies)

    def prime(self, once: Sequence[TileCopy] = ()) -> None:
        """Loads the first stages, and with the very first, the tiles that are needed `once`."""
        for early in range(self.stages - 1):
            self._start(expr(early), expr(early), once if early == 0 else ())
            self._finish(expr(early), expr(early))
        if self.stages == 1:
            for copy in once:
                copy.start(ZERO, ZERO, ONE)

    def stage(self, step: Expr) -> Expr:
        return self.b.pin(step % self.stages, self.stages)

    def arrive(self, step: Expr) -> None:
        """Afterwards this step's tiles can be read, and those of the step before may be overwritten."""
        if self.stages == 1:
            self.b.barrier()
            self._start(step, ZERO)
            self._finish(step, ZERO)
        if self._is_async:
            self.b.primitive("await_copies", [expr(max(self.stages - 2, 0))])
        self.b.barrier()

    def start_ahead(self, step: Expr) -> None:
        if self.stages > 1:
            self._start(step + self.stages - 1, self.stage(step + self.stages - 1))

    def finish_ahead(self, step: Expr) -> None:
        if self.stages > 1:
            self._finish(step + self.stages - 1, self.stage(step + self.stages - 1))

    def drain(self) -> None:
        """Copies past the last step write zeros, which must land before the memory is used for anything else."""
        if self._is_async:
            self.b.primitive("await_copies", [ZERO])

    def _start(self, step: Expr, stage: Expr, once: Sequence[TileCopy] = ()) -> None:
        wanted, step = less(step, self.steps), self.b.pin(step, self.limit)
        for copy in self.copies:
            # A branch would keep the compiler from spreading asynchronous copies between the multiplications.
            for _ in self.b.when(ONE if copy.is_async else wanted):
                copy.start(step, stage, wanted if copy.is_async else ONE)
        for copy in once:
            copy.start(ZERO, ZERO, ONE)
        self._is_async |= any(copy.is_async for copy in once)
        if self._is_async:
            self.b.primitive("commit_copies")

    def _finish(self, step: Expr, stage: Expr) -> None:
        for _ in self.b.when(less(step, self.steps)):
            for copy in self.copies:
                copy.finish(stage)
