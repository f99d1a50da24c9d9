"""A recurrence with large weights, as a phase of a chain that spreads each step over the device.

A task computes a few positions of the next states, for some lines that share their weights. It loads those weights
while it waits for the step before. The states take turns in two slots in global memory, which a first turn fills.

    a turn:  [ tile of positions | line within a period | share of the batch ]    a sub-group has one position
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from ov_mlir_ext.compiler.ir.kernels import Argument, Store
from ov_mlir_ext.compiler.ir.recurrences import Part, Recurrence, WideStep, slot_starts
from ov_mlir_ext.compiler.ir.runs import lane_of, run_width
from ov_mlir_ext.compiler.ir.scalar import Scalar, identity_of, node
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at, free_loads, held
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.shuffle import combine_and_deal
from ov_mlir_ext.compiler.schedules.building.sizing import (
    power_of_two_above,
    resident_tasks,
    tiles_over,
    typical,
    widest_run,
)
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding, unflatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, expr, less, minimum, product, variable

_MOST_SUMS, _MOST_HELD_WEIGHTS = 32, 96  # in a thread
_TYPICAL_BATCH = 4


def build(b: KernelBuilder, kernel: Recurrence, wide: WideStep) -> None:
    lanes, period = min(b.target.exchange_width, b.group_size), _period(kernel, wide)
    batch, tiles = kernel.line.extent // period, ceil_divide(wide.position.extent, b.group_size // lanes)
    room = 1 << (_MOST_SUMS // len(wide.sums)).bit_length() - 1
    together = min(power_of_two_above(typical(batch, _TYPICAL_BATCH)), room, lanes)
    # A part of the device is left to the next step's tasks, which load their weights meanwhile.
    most_shares = max(resident_tasks(b) * 2 // 3 // typical(tiles * period), 1)
    bundles = ceil_divide(batch, together)
    grid = [kernel.step.extent + 1, tiles, period, minimum(bundles, most_shares)]
    for task in b.work_groups(product(grid), b.group_size, loads_early=True):
        turn, tile, within, share = (b.pin(i, n) for i, n in zip(unflatten(task, grid), grid, strict=True))
        own = _Task(b, kernel, wide, tile * (b.group_size // lanes) + b.thread // lanes, lanes, together)
        own.load_weights(within)
        b.wait(turn * product(grid[1:]))
        for bundle in b.loop(bundles, share, grid[-1], unroll=1):
            wanted = [bundle * together + n for n in (*range(together), b.thread % together)]
            *lines, line = (b.pin(minimum(n, batch - 1), batch) * period + within for n in wanted)
            own.take_turn(turn, lines, line, less(wanted[-1], batch))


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
    """A team of `lanes` threads, which split the depth of one position's sums for so many lines `together`."""

    def __init__(
        self, b: KernelBuilder, kernel: Recurrence, wide: WideStep, wanted: Expr, lanes: int, together: int
    ) -> None:
        self._b, self._kernel, self._wide, self._lanes, length = b, kernel, wide, lanes, wide.position.extent
        self._position, self._member = b.pin(minimum(wanted, length - 1), length), b.thread % lanes
        self._stores = less(wanted, length) * less(self._member, together)
        self._memory = Argument(len(b.inputs), DType.F32)
        b.inputs.append(b.output)
        self._width = run_width(wide.depth, widest_run(b, wide.sums[0]))
        self._runs = wide.depth // self._width
        rounds = min(tiles_over(typical(self._runs), lanes), _MOST_HELD_WEIGHTS // (self._width * len(wide.sums)))
        self._held = [self._run(expr(n)) for n in range(rounds * (lanes > 1))]

    def _run(self, round_: Expr) -> tuple[Expr, Expr]:
        """This thread's vector of the depth in a round, and whether that lies inside."""
        wanted = round_ * self._lanes + self._member
        run = self._b.pin(minimum(wanted, self._runs - 1), self._runs)
        return run * self._width + lane_of(self._width), less(wanted, self._runs)

    def _term(self, total: Scalar, line: Expr, depth: Expr) -> Scalar:
        variables = [self._kernel.line, self._wide.position, total.indices[0]]
        return at(total.operands[0], variables, [line, self._position, depth])

    def load_weights(self, line: Expr) -> None:
        terms = (self._term(total, line, depth) for depth, _ in self._held for total in self._wide.sums)
        for load in (load for term in terms for load in free_loads(term) if not load.depends_on(self._kernel.step)):
            self._b.load_early(load, self._width)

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

    def take_turn(self, turn: Expr, lines: Sequence[Expr], line: Expr, is_inside: Expr) -> None:
        """The team adds up the sums of all `lines`, and this thread goes on with those of its own `line`."""
        b, kernel, wide = self._b, self._kernel, self._wide
        for _ in b.when(less(turn, 1)):
            starts = [at(x.value, [kernel.line, x.position], [line, self._position]) for x in kernel.states]
            self._store_states([*map(b.evaluate, starts)], line, turn, is_inside)
        for _ in b.when(less(0, turn)):
            step = b.pin(turn - 1, kernel.step.extent)
            values = [self._in_step(value, line, step) for value in (*wide.states, *wide.outputs)]
            sums = [self._in_step(total, line, step) for total in wide.sums]
            for value in values:
                b.load_early(value, 1)
            totals = dict(zip(sums, map(held, self._totals(lines, step)), strict=True))
            found = [b.evaluate(value.rewrite(lambda scalar: scalar, totals)) for value in values]
            self._store_states(found[: len(wide.states)], line, turn, is_inside)
            for part, result in zip(kernel.outputs, found[len(wide.states) :], strict=True):
                self._store(part, result, line, step, is_inside)
            if b.target.closes_branches_with_barriers:
                b.barrier()

    def _depths(self) -> Iterator[tuple[Expr, Expr]]:
        yield from self._held
        for round_ in self._b.loop(ceil_divide(self._runs, self._lanes) - len(self._held), unroll=2):
            yield self._run(round_ + len(self._held))

    def _totals(self, lines: Sequence[Expr], step: Expr) -> list[Val]:
        b, sums = self._b, self._wide.sums
        nothing = [b.evaluate(identity_of(total.detail, DType.F32)) for total in sums]
        partial_sums = [b.registers(len(lines)).fill(start) for start in nothing]
        for depth, is_inside in self._depths():
            for _ in b.when(is_inside):
                for n, line in enumerate(lines):
                    for total, own in zip(sums, partial_sums, strict=True):
                        term = self._in_step(self._term(total, line, depth), line, step)
                        own[n] = self._added(total.detail, own[n], term)
        return [combine_and_deal(b, own, x.detail, self._lanes) for x, own in zip(sums, partial_sums, strict=True)]

    def _added(self, combiner: str, total: Val, term: Scalar) -> Val:
        b = self._b
        if (combiner, term.op) == ("arith.addf", "arith.mulf"):
            left, right = (b.evaluate(factor, self._width) for factor in term.operands)
            return b.dot(left, right, total)
        return reduce(partial(b.arithmetic, combiner), b.evaluate(term, self._width).split(1), total)

    def _store_states(self, values: Sequence[Val], line: Expr, turn: Expr, is_inside: Expr) -> None:
        for n, (part, value) in enumerate(zip(self._kernel.states, values, strict=True)):
            self._b.write(Store(held(value), self._place(n, line, turn) + self._position), 1, is_inside * self._stores)
            self._store(part, value, line, ZERO, is_inside * (ONE - less(turn, self._kernel.step.extent)))

    def _store(self, part: Part, value: Val, line: Expr, step: Expr, only_if: Expr) -> None:
        given = binding([self._kernel.line, self._kernel.step, part.position], [line, step, self._position])
        self._b.write(Store(held(value), part.offset.substitute(given)), 1, only_if * self._stores)
