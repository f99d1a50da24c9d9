"""Hopper's wgmma."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from ov_mlir_ext.compiler.ir.scalar_ops import BYTE_TYPES, FP8_OPS
from ov_mlir_ext.compiler.schedules.building.builder import Registers
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.operands.tiles import Pipeline, Tile, TileLayout
from ov_mlir_ext.compiler.schedules.units.base import Accumulator
from ov_mlir_ext.compiler.schedules.units.tensor_cores import TensorCores
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide, expr, minimum

_SWIZZLE_MODES = {64: 1, 32: 2, 16: 3}  # by the elements in a block
_FP8_STEPS = 4
_REGISTERS_A_UNIT, _MOST_REGISTERS, _OTHER_REGISTERS = 65536, 255, 48


@dataclass(frozen=True)
class BlockedLayout(TileLayout):
    """A tile's layout for wgmma.

    The hardware's swizzle spans at most 128 bytes, so longer lines are cut into blocks that lie in a row.
    """

    is_read_in_background = True

    @property
    def block(self) -> int:
        return math.gcd(self.length, 64)

    def offset(self, line: Expr, position: Expr) -> Expr:
        inside = TileLayout(self.dtype, self.lines, self.block).offset(line, position % self.block)
        return position // self.block * self.lines * self.block + inside


class WarpGroups(TensorCores):
    """Four warps multiply 64x16 by 16xN asynchronously, straight from shared memory.

    Their accumulators are laid out as for mma.sync. targets/primitives/hopper_twin.cl describes the instructions.
    """

    has_spare_registers = False
    least_columns = 32
    _warps = 4
    _layout = BlockedLayout

    @property
    def can_multiply_fp8(self) -> bool:
        """Whether the tiling has registers for the two sets of sums that fp8 needs."""
        tiling = self.tiling
        registers = min(_REGISTERS_A_UNIT // (tiling.occupancy * self.group_size), _MOST_REGISTERS)
        return 2 * tiling.rows * tiling.columns // self.group_size + _OTHER_REGISTERS <= registers

    def begin(self) -> None:
        assert self.workers[1] == 1
        b = self.b
        b.occupancy = min(self.tiling.occupancy, b.occupancy or self.tiling.occupancy)
        uniform = b.primitive("same_in_warp", [b.thread // 128], DType.INDEX)
        self._worker = b.pin(uniform, self.workers[0])

    def _describe(self, tile: Tile, outer: Expr, depth: Expr) -> tuple[Val, Expr]:
        """wgmma's descriptor of the matrix that starts there, and whether it is transposed."""
        layout = tile.layout
        assert isinstance(layout, BlockedLayout)
        line, position = (depth, outer) if layout.transposed else (outer, depth)
        block, between_blocks = layout.block, layout.lines * layout.block
        start = tile.stage * layout.elements + position // block * between_blocks + line * block + position % block
        fields = [between_blocks // 8 << 16, (_SWIZZLE_MODES[block] << 30 | block)]
        words = [self.b.number((field + 2**31) % 2**32 - 2**31, DType.I32) for field in fields]
        return self.b.primitive("describe", [tile.memory, start // 8, *words], DType.I64), expr(int(layout.transposed))

    def _pin(self, registers: Registers) -> None:
        name = "pin_fragments" if registers.width > 1 else "pin_sums" if self.sum_type is DType.F32 else "pin_integers"
        self.b.primitive(name, [registers, expr(math.prod(registers.shape))])

    def _issue(self, into: Accumulator, left: Tile | Registers, right: Tile, adds: bool) -> None:
        (rows, columns), sums = into.shape, into.values
        for k in range(right.layout.depth // 16):
            for m in range(sums.shape[0] // 2):
                if isinstance(left, Tile):
                    top = self._worker * (rows // self.workers[0]) + m * 64
                    form, operand = "described", self._describe(left, top, expr(k * 16))
                else:
                    form, operand = "held", (left[m, k], ZERO)
                place = (sums, expr(m * columns // 2), expr(int(adds or k > 0)))
                name = f"product_{self.instruction}_{columns}_{form}"
                self.b.primitive(name, [*place, *operand, *self._describe(right, ZERO, expr(k * 16))])

    def _batch(self, sums: Sequence[Accumulator], left: Tile | Registers, rights: Sequence[Tile], adds: bool) -> None:
        self.b.primitive("begin_products")
        for into, right in zip(sums, rights, strict=True):
            self._issue(into, left, right, adds)
        self.b.primitive("commit_products")

    def hold(self, left: Tile) -> Tile:
        """Leaves the operand in shared memory.

        The assembler of CUDA 13.0 may overwrite fragments that a loop multiplies by again.
        """
        return left

    def product(self, shape: TileLayout, left: Tile | Registers, right: Tile) -> Accumulator:
        sums = self._uninitialised(shape, right.layout)
        self._batch([sums], left, [right], adds=False)
        return sums

    def multiply(self, into: Accumulator, left: Tile | Registers, right: Tile) -> None:
        self._batch([into], left, [right], adds=True)

    def settle(self, *registers: Registers | Tile) -> None:
        for array in registers:
            if isinstance(array, Registers):
                self._pin(array)

    def wait_for(self, sums: Accumulator, later: int = 0, after: Registers | None = None) -> None:
        if after:
            self.b.primitive("compute_first", [reduce(Val.__add__, (after[n] for n in range(*after.shape)))])
        self.b.primitive("await_products", [expr(later)])
        self._pin(sums.values)

    def multiply_all(self, sums: Sequence[Accumulator], left: Tile, rights: Sequence[Tile], pipeline: Pipeline) -> None:
        """Builds a GEMM's main loop.

        The fp8 instructions add with only 14 bits, so every few steps their sums are moved to f32 ones.
        """
        b = self.b
        if self.instruction not in map(BYTE_TYPES.get, FP8_OPS):
            self._multiply_steps(sums, left, rights, pipeline, ZERO, pipeline.steps)
            return
        for round_ in b.loop(ceil_divide(pipeline.steps, _FP8_STEPS), unroll=1):
            parts, first = [self.accumulator(left.layout, right.layout) for right in rights], round_ * _FP8_STEPS
            self._multiply_steps(parts, left, rights, pipeline, first, minimum(first + _FP8_STEPS, pipeline.steps))
            for total, part in zip(sums, parts, strict=True):
                for n in b.unrolled(math.prod(total.values.shape)):
                    total.values.flat[n] += part.values.flat[n]

    def _multiply_steps(
        self,
        sums: Sequence[Accumulator],
        left: Tile,
        rights: Sequence[Tile],
        pipeline: Pipeline,
        first: Expr,
        end: Expr,
    ) -> None:
        self.settle(*(accumulator.values for accumulator in sums))
        for counted in self.b.loop(end, first, unroll=1):
            step = counted if first is ZERO else self.b.pin(counted, pipeline.steps)
            pipeline.arrive(step)
            pipeline.start_ahead(step)
            stage = pipeline.stage(step)
            self._batch(sums, left.at_stage(stage), [right.at_stage(stage) for right in rights], adds=True)
            self.b.primitive("await_products", [expr(pipeline.lag)])
            pipeline.finish_ahead(step)
        for accumulator in sums:
            self.wait_for(accumulator)
