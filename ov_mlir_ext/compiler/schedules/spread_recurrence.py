"""A recurrence with large weights, as a phase of a chain that spreads each step over the device.

A task computes a few positions of the next states, for some lines that share their weights. It loads those weights
while it waits for the step before. The states take turns in two slots in global memory, which a first turn fills.

    a turn:  [ tile of positions | line within a period | share of the batch ]
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ov_mlir_ext.compiler.ir.kernels import Argument, Store
from ov_mlir_ext.compiler.ir.recurrences import Part, Recurrence, WideStep, slot_starts
from ov_mlir_ext.compiler.ir.scalar import Scalar, node
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at, held
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.sizing import resident_tasks, typical
from ov_mlir_ext.compiler.schedules.products.step_sums import StepSums, sums_for
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding, unflatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, expr, less, minimum, product, variable


def build(b: KernelBuilder, kernel: Recurrence, wide: WideStep) -> None:
    period = _period(kernel, wide)
    sums = sums_for(b, kernel, wide, batch := kernel.line.extent // period)
    tiles, bundles = ceil_divide(wide.position.extent, sums.positions), ceil_divide(batch, sums.lines)
    # A part of the device is left to the next step's tasks, which load their weights meanwhile.
    most_shares = max(resident_tasks(b) * 2 // 3 // typical(tiles * period), 1)
    grid = [kernel.step.extent + 1, tiles, period, minimum(bundles, most_shares)]
    for task in b.work_groups(product(grid), b.group_size, loads_early=True):
        turn, tile, within, share = (b.pin(i, n) for i, n in zip(unflatten(task, grid), grid, strict=True))
        own = _Task(b, kernel, wide, sums, tile * sums.positions, within, period)
        b.wait(turn * product(grid[1:]))
        for bundle in b.loop(bundles, share, grid[-1], unroll=1):
            own.take_turn(turn, bundle * sums.lines)


def _period(kernel: Recurrence, wide: WideStep) -> Expr:
    """After how many lines the weights repeat: one in a batch, and two where each sequence has both directions."""
    lines, weights = kernel.line.extent, [load for total in wide.sums for load in total.find("load")]
    for period in (n for n in (1, 2) if lines.factor % n == 0):
        row = variable("row_of_batch", lines // period)
        line = row * period + variable("within_period", expr(period))
        if not any(at(load, [kernel.line], [line]).depends_on(row) for load in weights):
            return expr(period)
    return lines


class _Task:
    """A work-group's positions from the `first` on, in the lines that lie `within` each `period`."""

    def __init__(
        self,
        b: KernelBuilder,
        kernel: Recurrence,
        wide: WideStep,
        sums: StepSums,
        first: Expr,
        within: Expr,
        period: Expr,
    ) -> None:
        self._b, self._kernel, self._wide, self._sums, self._within, self._period = (
            b,
            kernel,
            wide,
            sums,
            within,
            period,
        )
        (position, self._row, is_own), length = sums.result_of_thread(), wide.position.extent
        self._position = b.pin(minimum(first + position, length - 1), length)
        self._stores = less(first + position, length) * is_own
        self._memory = Argument(len(b.inputs), DType.F32)
        b.inputs.append(b.output)
        sums.load_weights(first, within)

    def _place(self, state: int, line: Expr, turn: Expr) -> Expr:
        """Where a line's state lies after this turn."""
        (*starts, room), count = slot_starts(self._kernel.slots), len(self._kernel.states)
        return self._kernel.spill + line * room + starts[state] + turn % 2 * (starts[state - count] - starts[state])

    def _in_step(self, value: Scalar, line: Expr, step: Expr) -> Scalar:
        def from_memory(scalar: Scalar) -> Scalar:
            if scalar.op != "slot":
                return scalar
            return node(
                "load", DType.F32, [], [self._place(scalar.detail, line, step) + scalar.indices[0]], self._memory
            )

        variables = [self._kernel.line, self._kernel.step, self._wide.position]
        return at(value, variables, [line, step, self._position]).rewrite(from_memory)

    def take_turn(self, turn: Expr, first_row: Expr) -> None:
        """The work-group adds up the sums of a few lines, and each thread goes on with those of its own result."""
        b, kernel, wide, batch = self._b, self._kernel, self._wide, self._kernel.line.extent // self._period

        def line_of(row: Expr) -> Expr:
            return b.pin(minimum(first_row + row, batch - 1), batch) * self._period + self._within

        line, is_inside = line_of(self._row), less(first_row + self._row, batch)
        for _ in b.when(less(turn, 1)):
            starts = [at(x.value, [kernel.line, x.position], [line, self._position]) for x in kernel.states]
            self._store_states([*map(b.evaluate, starts)], line, turn, is_inside)
        for _ in b.when(less(0, turn)):
            step = b.pin(turn - 1, kernel.step.extent)
            values = [self._in_step(value, line, step) for value in (*wide.states, *wide.outputs)]
            sums = [self._in_step(total, line, step) for total in wide.sums]
            for value in values:
                b.load_early(value, 1)
            added = self._sums.totals(line_of, partial(self._in_step, step=step))
            totals = dict(zip(sums, map(held, added), strict=True))
            found = [b.evaluate(value.rewrite(lambda scalar: scalar, totals)) for value in values]
            self._store_states(found[: len(wide.states)], line, turn, is_inside)
            for part, result in zip(kernel.outputs, found[len(wide.states) :], strict=True):
                self._store(part, result, line, step, is_inside)
            if b.target.closes_branches_with_barriers:
                b.barrier()

    def _store_states(self, values: Sequence[Val], line: Expr, turn: Expr, is_inside: Expr) -> None:
        for n, (part, value) in enumerate(zip(self._kernel.states, values, strict=True)):
            self._b.write(Store(held(value), self._place(n, line, turn) + self._position), 1, is_inside * self._stores)
            self._store(part, value, line, ZERO, is_inside * (ONE - less(turn, self._kernel.step.extent)))

    def _store(self, part: Part, value: Val, line: Expr, step: Expr, only_if: Expr) -> None:
        given = binding([self._kernel.line, self._kernel.step, part.position], [line, step, self._position])
        self._b.write(Store(held(value), part.offset.substitute(given)), 1, only_if * self._stores)
