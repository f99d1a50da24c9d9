"""A recurrence whose stages read all over a line, as an LSTM's product with its state does.

A work-group owns a line for all steps. The slots lie in shared memory, with a barrier between stages that depend on
each other. A state and its next value take turns in two slots, so nothing is copied.
"""

from __future__ import annotations

from collections.abc import Iterator

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.compiler.ir.kernels import Argument, Store
from ov_mlir_ext.compiler.ir.recurrences import Part, Recurrence, fit_in_local_memory, slot_starts, wide_step
from ov_mlir_ext.compiler.ir.runs import advances_along
from ov_mlir_ext.compiler.ir.scalar import Scalar, node
from ov_mlir_ext.compiler.schedules import held_recurrence, spread_recurrence
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at, held
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.sizing import (
    group_size_for,
    power_of_two_above,
    tiles_over,
    typical,
    widest_run,
)
from ov_mlir_ext.compiler.schedules.building.team import MOST_RUNS_IN_REGISTERS, Team
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, less, minimum

_LEAST_GROUP_SIZE, _LARGEST_GROUP_SIZE = 32, 512


def build(b: KernelBuilder, kernel: Recurrence) -> None:
    if b.is_phase and (wide := wide_step(kernel)):
        spread_recurrence.build(b, kernel, wide)
        return
    if length := held_recurrence.held_length(b, kernel):
        held_recurrence.build(b, kernel, length)
        return
    if b.is_phase:
        raise CompileError("a recurrence in shared memory would keep a chain waiting for too long")
    threads = max(typical(part.position.extent) * _lanes_for(b, part) for part in kernel.slots)
    size = group_size_for(b, min(max(power_of_two_above(threads), _LEAST_GROUP_SIZE), _LARGEST_GROUP_SIZE))
    for line in b.work_groups(kernel.line.extent, size):
        _Line(b, kernel, line).run()


def _lanes_for(b: KernelBuilder, part: Part) -> int:
    """The threads that share one element's reduction. Together they read a row of the weights."""
    if part.value.op != "reduce":
        return 1
    (over,), loads = part.value.indices, part.value.find("load")
    if any(advances_along(load.indices[0], part.position) and load.depends_on(over) for load in loads):
        return 1
    runs = tiles_over(typical(over.extent), widest_run(b, part.value))
    return min(power_of_two_above(tiles_over(runs, MOST_RUNS_IN_REGISTERS)), b.target.exchange_width)


class _Line:
    def __init__(self, b: KernelBuilder, kernel: Recurrence, line: Expr) -> None:
        self._b, self._kernel, self._line = b, kernel, line
        *starts, room = slot_starts(kernel.slots)
        self._is_spilled = not fit_in_local_memory(kernel.slots)
        self._starts = [start + (kernel.spill + line * room) * self._is_spilled for start in starts]
        self._memory = b.output if self._is_spilled else b.local(DType.F32, int(room.bounds[1]))
        self._argument = Argument(len(b.inputs), DType.F32)
        b.inputs.append(self._memory)

    def run(self) -> None:
        b, kernel = self._b, self._kernel
        for part, start in zip(kernel.states, self._starts, strict=False):
            self._fill(part, start, ZERO)
        b.barrier(self._is_spilled)
        for step in b.loop(kernel.step.extent, unroll=1):
            self._step(step)
        for part, start in zip(kernel.states, self._starts_at(kernel.step.extent), strict=False):
            for position in b.loop(part.position.extent, b.thread, ONE * b.group_size):
                offset = part.offset.substitute(binding([kernel.line, part.position], [self._line, position]))
                b.write(Store(held(self._memory.load(start + position)), offset), 1, ONE)

    def _starts_at(self, step: Expr) -> list[Expr]:
        starts, count, is_odd = [*self._starts], len(self._kernel.states), step % 2
        for old, new in zip(range(count), range(-count, 0), strict=True):
            distance = is_odd * (starts[new] - starts[old])
            starts[old], starts[new] = starts[old] + distance, starts[new] - distance
        return starts

    def _step(self, step: Expr) -> None:
        b, kernel, unfinished = self._b, self._kernel, set[int]()

        def await_what_is_read(part: Part) -> None:
            if not unfinished.isdisjoint(read.detail for read in part.value.find("slot")):
                b.barrier(self._is_spilled)
                unfinished.clear()

        for slot, part in enumerate(kernel.stages, len(kernel.states)):
            await_what_is_read(part)
            self._fill(part, self._starts_at(step)[slot], step)
            unfinished.add(slot)
        for part in kernel.outputs:
            await_what_is_read(part)
            for position, value, is_own in self._elements(part, step):
                given = binding([kernel.line, kernel.step, part.position], [self._line, step, position])
                b.write(Store(held(value), part.offset.substitute(given)), 1, is_own)
        b.barrier(self._is_spilled)

    def _fill(self, part: Part, start: Expr, step: Expr) -> None:
        for position, value, is_own in self._elements(part, step):
            for _ in self._b.when(is_own):
                self._memory.store(start + position, value)

    def _elements(self, part: Part, step: Expr) -> Iterator[tuple[Expr, Val, Expr]]:
        """This thread's positions with their values, and whether it is the one to store them."""
        b, kernel, starts, length = self._b, self._kernel, self._starts_at(step), part.position.extent

        def from_memory(scalar: Scalar) -> Scalar:
            if scalar.op != "slot":
                return scalar
            return node("load", DType.F32, [], [starts[scalar.detail] + scalar.indices[0]], self._argument)

        lanes, widest = min(_lanes_for(b, part), b.group_size), widest_run(b, part.value)
        for round_ in b.loop(ceil_divide(length, b.group_size // lanes), unroll=1):
            wanted = round_ * (b.group_size // lanes) + b.thread // lanes
            position = b.pin(minimum(wanted, length - 1), length)
            value = at(part.value, [kernel.line, kernel.step, part.position], [self._line, step, position])
            value = Team(lanes, 1, b.thread % lanes, widest).with_totals(b, value.rewrite(from_memory))
            yield position, b.evaluate(value), less(wanted, length) * less(b.thread % lanes, 1)
