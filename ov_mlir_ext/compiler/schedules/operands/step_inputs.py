"""Brings a recurrence's inputs to a work-group through shared memory, a block of steps at a time.

A step is far shorter than a load from global memory. So all threads load the next block into registers, work through
the present one, and only then put the next in its place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ov_mlir_ext.compiler.ir.kernels import Argument
from ov_mlir_ext.compiler.ir.recurrences import Recurrence
from ov_mlir_ext.compiler.ir.runs import lane_of, shared_by
from ov_mlir_ext.compiler.ir.scalar import Scalar, node
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at
from ov_mlir_ext.compiler.schedules.building.sizing import tiles_over
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, less, minimum

_MOST_STEPS = 16  # in a block
_MOST_HELD = 48  # elements of a block, in a thread


class _Tile(NamedTuple):
    """A load's values in one step: one for each of a work-group's lines, or for each position, or just one."""

    length: int
    width: int
    is_by_line: bool
    memory: Argument


class StepInputs:
    """Stages those of the `loads` that change with the step, unless each line and position has a value of its own.

    The work-group has so many lines `together`, and reads vectors of this `width` along the `position`.
    """

    def __init__(
        self,
        b: KernelBuilder,
        kernel: Recurrence,
        position: Expr,
        width: int,
        group: Expr,
        together: int,
        loads: Sequence[Scalar],
    ) -> None:
        self._b, self._kernel, self._position, self._first_line = b, kernel, position, group * together
        room, wanted = min(_MOST_HELD * b.group_size, b.target.local_memory // 8), dict[Scalar, tuple[int, int, bool]]()
        left, self._row = room, ZERO
        for load in dict.fromkeys(x for x in loads if x.dtype.is_float and x.depends_on(kernel.step)):
            is_by_line, is_long = shared_by(kernel.line, [load]) % together != 0, load.depends_on(position)
            length = together if is_by_line else position.extent.factor if is_long else 1
            if length <= left and not (is_by_line and is_long) and not b.target.is_serial:
                wanted[load], left = (length, width if is_long else 1, is_by_line), left - length
        most = min(room // max(room - left, 1), _MOST_STEPS, max(kernel.step.extent.bounds[1], 1))
        self._block, self._tiles = 1 << int(most).bit_length() - 1, dict[Scalar, _Tile]()
        for load, shape in wanted.items():
            self._tiles[load] = _Tile(*shape, Argument(len(b.inputs), DType.F32))
            b.inputs.append(b.local(DType.F32, self._block * shape[0]))

    def staged(self, scalar: Scalar, line: Expr) -> Scalar:
        """A load of the present step from shared memory, for one of the work-group's lines. Others stay as they are."""
        if (tile := self._tiles.get(scalar)) is None:
            return scalar
        place = line if tile.is_by_line else self._position if tile.length > 1 else ZERO
        value = node("load", DType.F32, [], [self._row * tile.length + place], tile.memory)
        return value if scalar.dtype is DType.F32 else node("retype", scalar.dtype, [value])

    def steps(self, unroll: int, has_shuffles: bool) -> Iterator[Expr]:
        """The loop over all steps."""
        b, steps, block = self._b, self._kernel.step.extent, self._block
        if not self._tiles:
            yield from b.loop(steps, unroll=1)
            return
        shares = [(load, tile, run) for load, tile in self._tiles.items() for run in self._runs(tile)]
        ahead = [b.registers(1, width=tile.width).fill(0) for _, tile, _ in shares]

        def load_ahead(first: Expr) -> None:
            for _ in b.when(less(first, steps)):
                for own, share in zip(ahead, shares, strict=True):
                    own[0] = b.evaluate(self._in_global_memory(*share, first), own.width)

        load_ahead(ZERO)
        for number in b.loop(ceil_divide(steps, block), unroll=1):
            b.barrier()
            for own, (_, tile, run) in zip(ahead, shares, strict=True):
                for _ in b.when(less(run * tile.width, block * tile.length)):
                    b.inputs[tile.memory.position].store(run * tile.width, own[0])
            b.barrier()
            load_ahead((number + 1) * block)
            # Intel's CPU compiler crashes on a loop of varying length here, unless shuffles lie inside it.
            count, is_guarded = minimum(steps - number * block, block), not has_shuffles
            for row in b.loop(block if is_guarded else count, unroll=unroll):
                self._row = row
                for _ in b.when(less(number * block + row, steps) if is_guarded else ONE):
                    yield b.pin(number * block + row, steps)

    def _runs(self, tile: _Tile) -> list[Expr]:
        """The vectors of a block that this thread copies."""
        b = self._b
        rounds = tiles_over(self._block * tile.length // tile.width, b.group_size)
        return [n * b.group_size + b.thread for n in range(rounds)]

    def _in_global_memory(self, load: Scalar, tile: _Tile, run: Expr, first_step: Expr) -> Scalar:
        b, kernel, in_a_step = self._b, self._kernel, tile.length // tile.width
        steps, lines, place = kernel.step.extent, kernel.line.extent, run % in_a_step
        step = b.pin(minimum(first_step + run // in_a_step, steps - 1), steps)
        line = b.pin(minimum(self._first_line + place * tile.is_by_line, lines - 1), lines)
        position = ZERO if tile.is_by_line else place * tile.width + lane_of(tile.width)
        return at(load, [kernel.step, kernel.line, self._position], [step, line, position])
