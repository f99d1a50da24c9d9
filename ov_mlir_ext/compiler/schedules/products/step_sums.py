"""The products in one step of a recurrence with large weights, for a work-group's few positions and lines."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial, reduce

from ov_mlir_ext.compiler.ir.recurrences import Recurrence, WideStep
from ov_mlir_ext.compiler.ir.runs import lane_of, run_width
from ov_mlir_ext.compiler.ir.scalar import Scalar, choose, identity_of
from ov_mlir_ext.compiler.schedules.building.builder import Registers
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at, free_loads
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.shuffle import combine_and_deal
from ov_mlir_ext.compiler.schedules.building.sizing import power_of_two_above, tiles_over, typical, widest_run
from ov_mlir_ext.program import features
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide, expr, less, minimum, variable

_MOST_SUMS, _MOST_HELD_WEIGHTS = 32, 96  # in a thread
_TYPICAL_BATCH = 4  # up to so many lines, FMAs keep up with the loads
_ROWS, _COLUMNS, _DEPTH = 16, 8, 16  # of one mma
_MOST_LINES, _MOST_HELD_STEPS = 16, 8

LineOf = Callable[[Expr], Expr]  # gives the line for each of the work-group's rows
InStep = Callable[[Scalar, Expr], Scalar]  # gives a formula of the old states for one line


class _InTeams:
    """A sub-group has one position. Its threads split the depth, and multiply with FMAs."""

    def __init__(self, b: KernelBuilder, kernel: Recurrence, wide: WideStep, batch: Expr) -> None:
        self._b, self._kernel, self._wide, self._lanes = b, kernel, wide, min(b.target.exchange_width, b.group_size)
        room = 1 << (_MOST_SUMS // len(wide.sums)).bit_length() - 1
        self.positions = b.group_size // self._lanes
        self.lines = min(power_of_two_above(typical(batch, _TYPICAL_BATCH)), room, self._lanes)
        self._width = run_width(wide.depth, widest_run(b, wide.sums[0]))
        self._runs = wide.depth // self._width
        self._position, self._held = ZERO, list[tuple[Expr, Expr]]()

    def result_of_thread(self) -> tuple[Expr, Expr, Expr]:
        """The position and the row whose totals this thread gets, and whether it is the one to store them."""
        thread = self._b.thread
        return thread // self._lanes, thread % self.lines, less(thread % self._lanes, self.lines)

    def load_weights(self, first: Expr, line: Expr) -> None:
        b, sums, length = self._b, self._wide.sums, self._wide.position.extent
        self._position = b.pin(minimum(first + b.thread // self._lanes, length - 1), length)
        rounds = min(tiles_over(typical(self._runs), self._lanes), _MOST_HELD_WEIGHTS // (self._width * len(sums)))
        self._held = [self._run(expr(n)) for n in range(rounds * (self._lanes > 1))]
        terms = (at(self._term(total, depth), [self._kernel.line], [line]) for depth, _ in self._held for total in sums)
        for load in (load for term in terms for load in free_loads(term) if not load.depends_on(self._kernel.step)):
            b.load_early(load, self._width)

    def totals(self, line_of: LineOf, in_step: InStep) -> list[Val]:
        b, sums, lines = self._b, self._wide.sums, [line_of(expr(n)) for n in range(self.lines)]
        nothing = [b.evaluate(identity_of(total.detail, DType.F32)) for total in sums]
        partial_sums = [b.registers(len(lines)).fill(start) for start in nothing]
        for depth, is_inside in self._depths():
            for _ in b.when(is_inside):
                for n, line in enumerate(lines):
                    for total, own in zip(sums, partial_sums, strict=True):
                        own[n] = self._added(total.detail, own[n], in_step(self._term(total, depth), line))
        return [combine_and_deal(b, own, x.detail, self._lanes) for x, own in zip(sums, partial_sums, strict=True)]

    def _run(self, round_: Expr) -> tuple[Expr, Expr]:
        """This thread's vector of the depth in a round, and whether that lies inside."""
        wanted = round_ * self._lanes + self._b.thread % self._lanes
        run = self._b.pin(minimum(wanted, self._runs - 1), self._runs)
        return run * self._width + lane_of(self._width), less(wanted, self._runs)

    def _term(self, total: Scalar, depth: Expr) -> Scalar:
        return at(total.operands[0], [self._wide.position, total.indices[0]], [self._position, depth])

    def _depths(self) -> Iterator[tuple[Expr, Expr]]:
        yield from self._held
        for round_ in self._b.loop(ceil_divide(self._runs, self._lanes) - len(self._held), unroll=2):
            yield self._run(round_ + len(self._held))

    def _added(self, combiner: str, total: Val, term: Scalar) -> Val:
        b = self._b
        if (combiner, term.op) == ("arith.addf", "arith.mulf"):
            left, right = (b.evaluate(factor, self._width) for factor in term.operands)
            return b.dot(left, right, total)
        return reduce(partial(b.arithmetic, combiner), b.evaluate(term, self._width).split(1), total)


class _OnTensorCores:
    """Each sum's weights for a position are a row of mma's left operand. A line's state is a column of its right.

    The warps split the depth. Each f32 is taken as the sum of two bf16, which keeps its range and 16 of its bits.
    """

    def __init__(
        self, b: KernelBuilder, kernel: Recurrence, wide: WideStep, batch: Expr, depth: Expr, factors: list[Scalar]
    ) -> None:
        self._b, self._kernel, self._wide, self._depth, (self._state, *self._weights) = b, kernel, wide, depth, factors
        wanted, a_tile = typical(batch, _MOST_LINES), _ROWS // power_of_two_above(len(wide.sums))
        self.lines = min(max(power_of_two_above(wanted), _COLUMNS), _MOST_LINES, b.group_size // a_tile)
        # All work-groups read the states, which bounds a step. With a second tile of rows, half as many do.
        self._tiles = 1 + (wanted > self.lines and 2 * a_tile * self.lines <= b.group_size)
        self.positions, self._warps, self._steps = self._tiles * a_tile, b.group_size // 32, wide.depth // _DEPTH
        self._rows, self._held = list[Scalar](), list[list[Callable[[], list[Val]]]]()
        b.features.add(features.products("MatMul", DType.BF16.value, None))

    def result_of_thread(self) -> tuple[Expr, Expr, Expr]:
        row = self._b.thread // self.positions
        return self._b.thread % self.positions, row % self.lines, less(row, self.lines)

    def load_weights(self, first: Expr, line: Expr) -> None:
        b, length, self._rows = self._b, self._wide.position.extent, []
        for row in (b.thread % 32 // 4 + start for start in range(0, self._tiles * _ROWS, _ROWS // 2)):
            position = b.pin(minimum(first + row % self.positions, length - 1), length)
            *others, value = (at(x, [self._kernel.line, self._wide.position], [line, position]) for x in self._weights)
            for n, other in reversed([*enumerate(others)]):
                value = choose(less(row, (n + 1) * self.positions), other, value)
            self._rows.append(value)
        rounds = min(tiles_over(typical(self._steps), self._warps), _MOST_HELD_STEPS) * b.are_settled(self._weights)
        self._held = [[] for _ in range(rounds)]
        for tile in reversed(range(self._tiles)):
            loaded = [self._loaded(self._rows[2 * tile : 2 * tile + 2], expr(n)) for n in range(rounds)]
            for n, runs in enumerate(loaded):
                (left,) = self._left(runs, expr(n))
                self._held[n].insert(0, self._put_aside(left) if tile else left.copy)

    def _put_aside(self, left: list[Val]) -> Callable[[], list[Val]]:
        """Registers hold one tile's weights. The other's wait in shared memory, each thread's in a place of its own."""
        b = self._b
        shared, places = b.local(DType.I32, 8 * b.group_size), [4 * (n * b.group_size + b.thread) for n in range(2)]
        for place, part in zip(places, left, strict=True):
            shared.store(place, part)
        return lambda: [shared.load(place, 4) for place in places]

    def totals(self, line_of: LineOf, in_step: InStep) -> list[Val]:
        b, lane, blocks = self._b, self._b.thread % 32, range(0, self.lines, _COLUMNS)
        states = [in_step(self._state, line_of(first + lane // 4)) for first in blocks]
        sums = b.registers(self._tiles, len(blocks), width=4).fill(0)

        def multiply(lefts: list[list[Val]], runs: list[Val]) -> None:
            for n, run in enumerate(runs):
                high, low = zip(*map(self._halves, run.split(2)), strict=True)
                for tile, left in enumerate(lefts):
                    for weights, state in ((left[1], high), (left[0], low), (left[0], high)):
                        sums[tile, n] = b.primitive("mma_bf16", [weights, *state, sums[tile, n]], DType.F32, 4)

        for held, runs in zip(self._held, [self._loaded(states, expr(n)) for n in range(len(self._held))], strict=True):
            multiply([left() for left in held], runs)
        for later in b.loop(ceil_divide(self._steps, self._warps) - len(self._held), unroll=2):
            round_ = later + len(self._held)
            multiply(self._left(self._loaded(self._rows, round_), round_), self._loaded(states, round_))
        return self._added_up(sums)

    def _added_up(self, sums: Registers) -> list[Val]:
        b, lane, pitch = self._b, self._b.thread % 32, self.lines + _COLUMNS
        shared = b.local(DType.F32, self._warps * (a_warp := self._tiles * _ROWS * pitch))
        b.barrier()
        for tile, block in itertools.product(*map(range, sums.shape)):
            for half, pair in enumerate(sums[tile, block].split(2)):
                place = (tile * _ROWS + half * _ROWS // 2 + lane // 4) * pitch + block * _COLUMNS + lane % 4 * 2
                shared.store(b.thread // 32 * a_warp + place, pair)
        b.barrier()
        position, row, _ = self.result_of_thread()
        places = ((n * self.positions + position) * pitch + row for n in range(len(self._weights)))
        return [reduce(Val.__add__, (shared.load(w * a_warp + x) for w in range(self._warps))) for x in places]

    def _loaded(self, operands: list[Scalar], round_: Expr) -> list[Val]:
        """This lane's quarter of the warp's step. Terms may come in any order, so it is one vector on both sides."""
        b = self._b
        step = b.pin(minimum(round_ * self._warps + b.thread // 32, self._steps - 1), self._steps)
        return [b.evaluate(at(x, [self._depth], [step * _DEPTH + b.thread % 4 * 4 + lane_of(4)]), 4) for x in operands]

    def _left(self, rows: list[Val], round_: Expr) -> list[list[Val]]:
        """For each tile, the weights' two parts as mma takes them. A warp with no step in this round gets zeros."""
        b = self._b
        is_inside = less(round_ * self._warps + b.thread // 32, self._steps)
        pairs = [b.select(is_inside, run, 0).split(2) for run in rows]
        tiles = ((upper[0], lower[0], upper[1], lower[1]) for upper, lower in zip(pairs[::2], pairs[1::2], strict=True))
        return [[*map(b.vector, zip(*map(self._halves, tile), strict=True))] for tile in tiles]

    def _halves(self, pair: Val) -> tuple[Val, Val]:
        """Two floats as a word of bf16, and the word of what that rounding has lost."""
        b = self._b
        high = b.primitive("pack_bf16", pair.split(1), DType.I32)
        first = b.arithmetic("arith.shli", high, b.number(16, DType.I32))
        second = b.arithmetic("arith.andi", high, b.number(-(2**16), DType.I32))
        rest = [pair[n] - b.op("arith.bitcast", [bits], DType.F32) for n, bits in enumerate((first, second))]
        return high, b.primitive("pack_bf16", rest, DType.I32)


StepSums = _InTeams | _OnTensorCores


def sums_for(b: KernelBuilder, kernel: Recurrence, wide: WideStep, batch: Expr) -> StepSums:
    suits = kernel.may_round and b.target.has_matrix_gemv and DType.BF16 in b.target.matrix_types
    depth = variable("depth_of_step", wide.depth)
    if suits and batch.bounds[1] > _TYPICAL_BATCH and (factors := _factors(kernel, wide, depth)):
        return _OnTensorCores(b, kernel, wide, batch, depth, factors)
    return _InTeams(b, kernel, wide, batch)


def _factors(kernel: Recurrence, wide: WideStep, depth: Expr) -> list[Scalar]:
    """The one state that all sums multiply, and then each one's weights. Empty unless they are such matrix products."""
    states, weights = set[Scalar](), list[Scalar]()
    for total in wide.sums:
        term = at(total.operands[0], total.indices, [depth])
        if (total.detail, term.op) != ("arith.addf", "arith.mulf") or (wide.depth.constant or 1) % _DEPTH:
            return []
        weight, state = sorted(term.operands, key=lambda factor: bool(factor.find("slot")))
        if weight.find("slot") or weight.depends_on(kernel.step) or state.depends_on(wide.position):
            return []
        states.add(state)
        weights.append(weight)
    return [*states, *weights] if len(states) == 1 else []
