"""A recurrence that keeps its states in registers, as the gated delta rule and the selective scan can.

Each element of a slot reads only its own position of the others, or a reduction over the whole line. So a few threads
own a line, and meet only in the reductions' shuffles. Their inputs come through shared memory, a block of steps
at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from ov_mlir_ext.compiler.ir.kernels import Store
from ov_mlir_ext.compiler.ir.recurrences import Part, Recurrence
from ov_mlir_ext.compiler.ir.runs import lane_of
from ov_mlir_ext.compiler.ir.scalar import Scalar, arithmetic, node
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at, free_loads, held
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.shuffle import combine_across
from ov_mlir_ext.compiler.schedules.building.sizing import group_size_for
from ov_mlir_ext.compiler.schedules.operands.step_inputs import StepInputs
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, expr, less, minimum, variable

_GROUP_SIZE, _WIDEST = 128, 4
_RUNS_EACH, _MOST_RUNS = 4, 32  # of one slot, in a thread
_UNROLLED_STEPS = 4  # so that one step's shuffles overlap the next one's arithmetic


def held_length(b: KernelBuilder, kernel: Recurrence) -> int | None:
    """The length of the slots that are longer than 1, or None if registers can't hold this recurrence."""
    parts = [*kernel.slots, *kernel.outputs]
    lengths = {along.extent for part in parts for along in (part.position, _along(part))} - {ONE}
    length = max(lengths, default=ONE, key=lambda extent: extent.constant or 0).constant
    if len(lengths) > 1 or not length or length // _width(b, length) // _team_sizes(b, length)[0] > _MOST_RUNS:
        return None
    for part in parts:
        along, reads = _along(part), part.value.find("slot")
        offsets = {read.indices[0] for read in reads if kernel.slots[read.detail].position is not ZERO}
        if part.position not in (ZERO, along) or offsets - ({along} - {ZERO}):
            return None
    return length


def _along(part: Part) -> Expr:
    """The variable that runs along the line."""
    return part.value.indices[0] if part.value.op == "reduce" else part.position


def _width(b: KernelBuilder, length: int) -> int:
    return math.gcd(length, b.target.vector_width if b.target.is_serial else _WIDEST)


def _team_sizes(b: KernelBuilder, length: int) -> list[int]:
    """How many threads might share a line, with the best guess first."""
    runs = length // _width(b, length)
    sizes = [size for size in (1, 2, 4, 8, 16, 32) if runs % size == 0 and size <= b.target.exchange_width]
    return sorted(sizes, key=lambda size: abs(math.log2(runs / size / _RUNS_EACH)))[:3]


def build(b: KernelBuilder, kernel: Recurrence, length: int) -> None:
    size, lines = group_size_for(b, _GROUP_SIZE), kernel.line.extent
    lanes = b.choose(_team_sizes(b, length), "{} work-items a line".format)
    for group in b.work_groups(ceil_divide(lines, size // lanes), size, loads_early=True):
        _Team(b, kernel, length, lanes, group).run()


def _fused(value: Scalar) -> Scalar:
    """A sum whose second term is a product becomes an FMA. In a decayed state, the first is shared with other parts."""
    if value.op == "arith.addf" and value.dtype is DType.F32 and value.operands[1].op == "arith.mulf":
        return node("multiply_add", DType.F32, [*value.operands[1].operands, value.operands[0]])
    return value


class _Team:
    """One thread's share of a line: the vectors at `_places` of a long slot, and all of a slot of one element.

    Neighbouring threads have the same places of different lines, since shared memory serves such pairs at once.
    """

    def __init__(self, b: KernelBuilder, kernel: Recurrence, length: int, lanes: int, group: Expr) -> None:
        self._b, self._kernel, self._lanes, self._width = b, kernel, lanes, _width(b, length)
        self._apart, together = min(b.target.exchange_width, b.group_size) // lanes, b.group_size // lanes
        self._member, self._position = b.thread // self._apart % lanes, variable("held_position", length)
        self._within = b.thread // (self._apart * lanes) * self._apart + b.thread % self._apart
        lines, wanted = kernel.line.extent, group * together + self._within
        self._line, self._is_inside = b.pin(minimum(wanted, lines - 1), lines), less(wanted, lines)
        runs = (self._member + first for first in range(0, length // self._width, lanes))
        self._places = [run * self._width + lane_of(self._width) for run in runs]
        loads = [load for part in (*kernel.stages, *kernel.outputs) for load in free_loads(self._term(part))]
        self._inputs = StepInputs(b, kernel, self._position, self._width, group, together, loads)

    def _shape_along(self, variable: Expr) -> tuple[Sequence[Expr], int]:
        return ([ZERO], 1) if variable is ZERO else (self._places, self._width)

    def _term(self, part: Part) -> Scalar:
        """The part's formula, or what it reduces."""
        return at(part.value.operands[0] if part.value.op == "reduce" else part.value, [_along(part)], [self._position])

    def _at(self, term: Scalar, step: Expr, place: Expr) -> Scalar:
        return at(term, [self._kernel.line, self._kernel.step, self._position], [self._line, step, place])

    def run(self) -> None:
        b, kernel, states = self._b, self._kernel, []
        if not b.are_settled(part.value for part in kernel.states):
            b.wait()
        for part in kernel.states:
            places, width = self._shape_along(part.position)
            states.append(own := b.registers(len(places), width=width))
            for n, place in enumerate(places):
                own[n] = b.evaluate(self._at(self._term(part), ZERO, place), width)
        b.wait()
        has_shuffles = self._lanes > 1 and any(part.value.op == "reduce" for part in kernel.stages)
        for step in self._inputs.steps(1 if b.is_phase or b.target.is_serial else _UNROLLED_STEPS, has_shuffles):
            slots = [[own[n] for n in range(own.shape[0])] for own in states]
            for part in kernel.stages:
                slots.append(self._computed(part, step, slots))
            for part in kernel.outputs:
                self._store(part, step, self._computed(part, step, slots))
            for own, values in zip(states, slots[-len(states) :], strict=True):
                for n, value in enumerate(values):
                    own[n] = value
        for part, own in zip(kernel.states, states, strict=True):
            self._store(part, ZERO, [own[n] for n in range(own.shape[0])])

    def _computed(self, part: Part, step: Expr, slots: list[list[Val]]) -> list[Val]:
        def from_nearby(n: int, scalar: Scalar) -> Scalar:
            if scalar.op != "slot":
                return _fused(self._inputs.staged(scalar, self._within))
            return held(slots[scalar.detail][0 if self._kernel.slots[scalar.detail].position is ZERO else n])

        b, (places, width), term = self._b, self._shape_along(_along(part)), self._term(part)
        terms = (self._at(term.rewrite(partial(from_nearby, n)), step, place) for n, place in enumerate(places))
        if part.value.op != "reduce":
            return [b.evaluate(own, width) for own in terms]
        combiner = part.value.detail
        lanes = b.evaluate(reduce(lambda x, y: _fused(arithmetic(combiner, x, y)), terms), width).split(1)
        while len(lanes) > 1:
            lanes = [b.arithmetic(combiner, *pair) for pair in zip(lanes[::2], lanes[1::2], strict=True)]
        combine_across(b, total := b.registers(1).fill(lanes[0]), combiner, self._lanes, self._apart)
        return [total[0]]

    def _store(self, part: Part, step: Expr, values: Sequence[Val]) -> None:
        b, kernel, (places, width) = self._b, self._kernel, self._shape_along(part.position)
        is_own = self._is_inside * (less(self._member, 1) if part.position is ZERO else expr(1))
        for place, value in zip(places, values, strict=True):
            given = binding([kernel.line, kernel.step, part.position], [self._line, step, place])
            b.write(Store(held(value), part.offset.substitute(given)), width, is_own)
