"""Moves tiles of GEMM operands from global to shared memory, in a software pipeline."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Protocol

from ov_mlir_ext.compiler.ir.runs import advances_along, in_runs, lane_of, run_width
from ov_mlir_ext.compiler.ir.scalar import Scalar, node
from ov_mlir_ext.compiler.ir.sequences import Lookup
from ov_mlir_ext.compiler.ir.views import guarded_load
from ov_mlir_ext.compiler.schedules.building.builder import Builder
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, aligned_start, at
from ov_mlir_ext.compiler.schedules.building.ops import Memory, Val
from ov_mlir_ext.compiler.schedules.building.sizing import tiles_over
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, expr, less, minimum, select, xor

_MOST_PREFETCHED = 32  # words that a work-item holds for one operand while it computes


@dataclass(frozen=True)
class Operand:
    """A matrix, as a formula of two index variables. `depth` is the GEMM's K, and `outer` is its M or N.

    The formula may use one more variable, whose `lookup` depends on those two, as the block of a paged key does.
    """

    value: Scalar
    outer: Expr
    depth: Expr
    lookup: Lookup | None = None

    @property
    def lies_along_outer(self) -> bool:
        offsets = [load.indices[0] for load in self.value.find("load") if load.depends_on(self.depth)]
        along_depth = any(advances_along(offset, self.depth) and offset.depends_on(self.outer) for offset in offsets)
        return not along_depth and any(advances_along(offset, self.outer) for offset in offsets)


@dataclass(frozen=True)
class TileLayout:
    """How a tile lies in shared memory. Its lines run as in global memory: along `depth`, or `outer` if `transposed`.

    ldmatrix reads 16 bytes from each of 8 lines, which must fall into different banks. So a 16-bit tile is swizzled:
    the 16-byte pieces of a line are permuted by XOR with the line's number. An f32 tile pads its lines instead.
    """

    dtype: DType
    outer: int
    depth: int
    transposed: bool = False
    piece_bytes: int = 16
    is_read_in_background: ClassVar[bool] = False

    @property
    def lines_at_once(self) -> int:
        """How many lines a thread copies at once.

        Above 1, it holds them in registers, to transpose the tile on its way.
        """
        return 1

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
    """Fills a tile in shared memory, with zeros past the operand's edges. Other work may go between `start` and
    `finish`.

    A plain 16-bit load uses cp.async where the target has it. Anything else is computed and prefetched in registers.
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
        self._stack = layout.lines_at_once
        self._rounds = tiles_over(layout.lines // self._stack * layout.length // self._width, b.group_size)
        self._plain_load = self._as_plain_load()
        self._is_plain = self._plain_load is not None
        self.is_async = self._is_plain and self._width == 8 and b.target.has_async_copy
        self._dtype = layout.dtype if self._is_plain else DType.F32
        words = self._dtype.bytes_for(self._rounds * self._stack * self._width) // 4
        fits = advance != (0, 0) and max(words, self._rounds) <= _MOST_PREFETCHED and not self.is_async
        # Such a compiler would give each half a register of its own, and zero them all for a branch around the load.
        self._in_words = self._is_plain and self._width > 2 and b.target.copies_registers_at_branches
        dtype, width = (DType.I32, self._width // 2) if self._in_words else (self._dtype, self._width)
        self._held = b.registers(self._rounds, self._stack, dtype=dtype, width=width) if fits else None

    def _as_plain_load(self) -> Scalar | None:
        """The operand, if it is a contiguous 16-bit load that needs no conversion. Whole runs may be zero padding."""
        layout, lane = self.tile.layout, lane_of(self._width)
        found = guarded_load(at(self.operand.value, [self._along], [in_runs(self._along, self._width)]))
        if found is None or found[1].dtype is not layout.dtype or layout.dtype.bits != 16:
            return None
        is_whole = not found[0].depends_on(lane) and aligned_start(found[1].indices[0], self._width) is not None
        return found[1] if is_whole else None

    def _pieces(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """This thread's vectors of the tile: a number for each, and its place as (outer, depth)."""
        b, layout = self.b, self.tile.layout
        in_a_line, stacks = layout.length // self._width, layout.lines // self._stack
        in_registers = self.is_async or self._held or self._rounds <= 16
        for n in b.unrolled(self._rounds) if in_registers or b.target.is_serial else b.loop(self._rounds, unroll=16):
            piece = n * b.group_size + b.thread
            for _ in b.when(less(piece, stacks * in_a_line)):
                stack, position = piece // in_a_line, piece % in_a_line * self._width
                if self._rounds * b.group_size > stacks * in_a_line:
                    stack = b.pin(stack, stacks)
                yield (n, position, stack * self._stack) if layout.transposed else (n, stack, position)

    def _source(self, step: Expr, outer: Expr, depth: Expr) -> tuple[Scalar, Expr]:
        """The run at this place of the step's tile, and whether it lies inside the operand."""
        operand = self.operand
        place = [a + step * k + within for a, k, within in zip(self.origin, self.advance, (outer, depth), strict=True)]
        if self._in_words and not self.tile.layout.transposed:  # what comes of lines past the end is never used
            place[0] = self.b.pin(minimum(place[0], operand.outer.extent - 1), operand.outer.extent)
        inside = less(place[0], operand.outer.extent) * less(place[1], operand.depth.extent)
        place[0 if self.tile.layout.transposed else 1] += lane_of(self._width)
        value = at(operand.value, [operand.outer, operand.depth], place)
        if lookup := operand.lookup:
            found = self.b.index_from(at(lookup.value, [operand.outer, operand.depth], place), lookup.index.extent)
            value = at(value, [lookup.index], [found])
        if self._plain_load is not None and value.unwidened.number == 0:  # all padding, but a copy needs an address
            return node("load", self._dtype, [], [lane_of(self._width)], self._plain_load.detail), ZERO
        guard, load = (self._is_plain and guarded_load(value)) or (ONE, value)
        return load, inside * guard

    def _address(self, value: Scalar) -> tuple[Memory, Expr]:
        load = value.unwidened
        return self.b.inputs[load.detail.position], load.indices[0] - lane_of(self._width)

    def _read(self, value: Scalar, inside: Expr) -> Val:
        b, width = self.b, self._width
        if self._in_words:
            memory, start = self._address(value)
            run = memory.load(select(inside, start // width, 0) * width, width)
            words = b.op("vector.bitcast", [run], DType.I32, width // 2)
            return b.arithmetic("arith.andi", words, b.op("arith.index_cast", [-inside], DType.I32))
        read = (
            partial(Memory.load, *self._address(value), width) if self._is_plain else partial(b.evaluate, value, width)
        )
        return b.branch(inside, read, partial(b.number, 0, self._dtype), self._dtype, width)

    def start(self, step: Expr, stage: Expr, wanted: Expr) -> None:
        b, tile = self.b, self.tile.at_stage(stage)
        for n, outer, depth in self._pieces():
            sources = [self._source(step, outer, depth + line) for line in range(self._stack)]
            if self.is_async:
                ((value, inside),) = sources
                b.primitive(
                    "copy_async",
                    [tile.memory, tile.offset(outer, depth), *self._address(value), b.truth(wanted * inside)],
                )
            elif self._held:
                for line, source in enumerate(sources):
                    self._held[n, line] = self._read(*source)
            else:
                self._put(tile, outer, depth, [self._read(*source) for source in sources])

    def finish(self, stage: Expr) -> None:
        if self._held:
            for n, outer, depth in self._pieces():
                self._put(self.tile.at_stage(stage), outer, depth, [self._held[n, line] for line in range(self._stack)])

    def _put(self, tile: Tile, outer: Expr, depth: Expr, runs: list[Val]) -> None:
        if self._in_words:
            runs = [self.b.op("vector.bitcast", [run], self._dtype, self._width) for run in runs]
        for run in runs if tile.layout.dtype is DType.F16 else ():
            self.b.watch_operand(self.operand, self.operand.value, run)
        runs = [self.b.convert_float(run, tile.layout.dtype) for run in runs]
        if self._stack > 1:
            runs = [self.b.vector([run[n] for run in runs]) for n in range(self._width)]
        for n, run in enumerate(runs):
            tile.memory.store(tile.offset(outer + n, depth), run)


class Copy(Protocol):
    tile: Tile
    is_async: bool

    def start(self, step: Expr, stage: Expr, wanted: Expr) -> None: ...

    def finish(self, stage: Expr) -> None: ...


class Pipeline:
    """Multi-stage prefetching: loads the tiles of later steps while the loop computes on this step's, with one barrier
    a step.

    Each step calls `arrive`, `start_ahead` and `finish_ahead`. The loop has `steps` steps, and never more than `limit`.
    A step's tiles may still be read for `lag` more steps. The `late` copies run one step behind the others.
    """

    def __init__(
        self,
        b: KernelBuilder,
        copies: Sequence[Copy],
        steps: Expr,
        limit: Expr,
        stages: int,
        lag: int = 0,
        late: Sequence[Copy] = (),
    ) -> None:
        self.b, self.steps, self.limit, self.stages, self.lag = b, steps, limit, stages, lag
        self._by_delay, self._ahead = (copies, late), stages - 1 - lag
        self._is_async = any(copy.is_async for copy in (*copies, *late))
        # Past the end it loads the last tiles again, which spares a branch around the loads.
        self._repeats_the_last = b.target.copies_registers_at_branches

    def prime(self, once: Sequence[Copy] = ()) -> None:
        """The prologue: fills the first stages. Tiles that are loaded only `once`, such as the queries, come with the
        first.
        """
        for early in range(self._ahead):
            self._start(expr(early), once if early == 0 else ())
            self._finish(expr(early))
        if not self._ahead:
            for copy in once:
                copy.start(ZERO, ZERO, ONE)

    def stage(self, step: Expr) -> Expr:
        return self.b.pin(step % self.stages, self.stages)

    def arrive(self, step: Expr) -> None:
        """Waits until this step's tiles can be read. After that, the oldest stage may be overwritten."""
        if not self._ahead:
            self.b.barrier()
            self._start(step)
            self._finish(step)
        if self._is_async:
            self.b.primitive("await_copies", [expr(max(self._ahead - 1, 0))])
        if self._by_delay[0][0].tile.layout.is_read_in_background:
            self.b.primitive("publish_tiles")
        self.b.barrier()

    def start_ahead(self, step: Expr) -> None:
        if self._ahead:
            self._start(step + self._ahead)

    def finish_ahead(self, step: Expr) -> None:
        if self._ahead:
            self._finish(step + self._ahead)

    def drain(self) -> None:
        """Waits for all copies.

        Copies past the last step write zeros, which must land before the memory is used for anything else.
        """
        if self._is_async:
            self.b.primitive("await_copies", [ZERO])

    def _due(self, step: Expr) -> Iterator[tuple[Sequence[Copy], Expr, Expr]]:
        """For each group of copies: the step whose tiles it loads into this step's stage, and whether that
        step exists.
        """
        for delay, copies in enumerate(self._by_delay):
            if copies and (step - delay).constant != -1:
                is_harmless = self._repeats_the_last and step.constant is None
                yield copies, step - delay, ONE if is_harmless else less(step - delay, self.steps)

    def _start(self, step: Expr, once: Sequence[Copy] = ()) -> None:
        stage = self.stage(step)
        for copies, due, wanted in self._due(step):
            pinned = self.b.pin(minimum(due, self.limit - 1) if self._repeats_the_last else due, self.limit)
            for copy in copies:
                # A branch would keep the compiler from spreading asynchronous copies between the multiplications.
                for _ in self.b.when(ONE if copy.is_async else wanted):
                    copy.start(pinned, stage, wanted if copy.is_async else ONE)
        for copy in once:
            copy.start(ZERO, ZERO, ONE)
        self._is_async |= any(copy.is_async for copy in once)
        if self._is_async:
            self.b.primitive("commit_copies")

    def _finish(self, step: Expr) -> None:
        for copies, _, wanted in self._due(step):
            for _ in self.b.when(wanted):
                for copy in copies:
                    copy.finish(self.stage(step))
