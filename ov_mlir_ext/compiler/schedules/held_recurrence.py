"""A recurrence that keeps its states in registers, as the gated delta rule and the selective scan can.

Each element of a slot reads only its own position of the others, or a reduction over the whole line. So a few threads
own a line, and meet only in the reductions' shuffles. They load a step's inputs during the step before.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from ov_mlir_ext.compiler.ir.kernels import Store
from ov_mlir_ext.compiler.ir.recurrences import Part, Recurrence
from ov_mlir_ext.compiler.ir.runs import lane_of
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at, free_loads, held
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.shuffle import combine_across
from ov_mlir_ext.compiler.schedules.building.sizing import group_size_for
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, expr, less, minimum

_GROUP_SIZE, _WIDEST = 128, 4
_RUNS_EACH, _MOST_RUNS = 4, 32  # of one slot, in a thread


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
    for group in b.work_groups(ceil_divide(lines, size // lanes), size):
        _Team(b, kernel, length, lanes, group * (size // lanes) + b.thread // lanes).run()


class _Team:
    """One thread's share of a line: the vectors at `_places` of a long slot, and all of a slot of one element."""

    def __init__(self, b: KernelBuilder, kernel: Recurrence, length: int, lanes: int, wanted: Expr) -> None:
        lines, self._width = kernel.line.extent, _width(b, length)
        self._b, self._kernel, self._lanes, self._is_inside = b, kernel, lanes, less(wanted, lines)
        self._line = b.pin(minimum(wanted, lines - 1), lines)
        runs = (b.thread % lanes + first for first in range(0, length // self._width, lanes))
        self._places = [run * self._width + lane_of(self._width) for run in runs]

    def _shape_along(self, variable: Expr) -> tuple[Sequence[Expr], int]:
        return ([ZERO], 1) if variable is ZERO else (self._places, self._width)

    def _terms(self, part: Part) -> list[Scalar]:
        """The part's formula, or what it reduces, at each of this thread's places."""
        value, along = part.value.operands[0] if part.value.op == "reduce" else part.value, _along(part)
        return [at(value, [self._kernel.line, along], [self._line, place]) for place in self._shape_along(along)[0]]

    def run(self) -> None:
        b, kernel, steps = self._b, self._kernel, self._kernel.step.extent
        states = []
        for part in kernel.states:
            places, width = self._shape_along(part.position)
            states.append(own := b.registers(len(places), width=width))
            for n, term in enumerate(self._terms(part)):
                own[n] = b.evaluate(term, width)
        terms = (term for part in (*kernel.stages, *kernel.outputs) for term in self._terms(part))
        loads = (x for term in terms for x in free_loads(term) if x.dtype.is_float and x.depends_on(kernel.step))
        widths = {x: self._width if x.depends_on(lane_of(self._width)) else 1 for x in loads if not b.target.is_serial}
        ahead = {load: b.registers(1, width=width).fill(0) for load, width in widths.items()}

        def load_ahead(step: Expr) -> None:
            for load, own in ahead.items():
                own[0] = b.evaluate(at(load, [kernel.step], [step]), own.width)

        for _ in b.when(less(0, steps)):
            load_ahead(ZERO)
        for step in b.loop(steps, unroll=1):
            loaded = {load: held(own[0]) for load, own in ahead.items()}
            load_ahead(b.pin(minimum(step + 1, steps - 1), steps))
            slots = [[own[n] for n in range(own.shape[0])] for own in states]
            for part in kernel.stages:
                slots.append(self._computed(part, step, slots, loaded))
            for part in kernel.outputs:
                self._store(part, step, self._computed(part, step, slots, loaded))
            for own, values in zip(states, slots[-len(states) :], strict=True):
                for n, value in enumerate(values):
                    own[n] = value
        for part, own in zip(kernel.states, states, strict=True):
            self._store(part, ZERO, [own[n] for n in range(own.shape[0])])

    def _computed(self, part: Part, step: Expr, slots: list[list[Val]], loaded: dict[Scalar, Scalar]) -> list[Val]:
        def from_registers(n: int, scalar: Scalar) -> Scalar:
            if scalar.op != "slot":
                return loaded.get(scalar, scalar)
            return held(slots[scalar.detail][0 if self._kernel.slots[scalar.detail].position is ZERO else n])

        b, (_, width) = self._b, self._shape_along(_along(part))
        terms = (term.rewrite(partial(from_registers, n)) for n, term in enumerate(self._terms(part)))
        values = [b.evaluate(at(term, [self._kernel.step], [step]), width) for term in terms]
        if part.value.op != "reduce":
            return values
        combine, total = partial(b.arithmetic, part.value.detail), b.registers(1)
        total[0] = reduce(combine, reduce(combine, values).split(1))
        combine_across(b, total, part.value.detail, self._lanes)
        return [total[0]]

    def _store(self, part: Part, step: Expr, values: Sequence[Val]) -> None:
        b, kernel, (places, width) = self._b, self._kernel, self._shape_along(part.position)
        is_own = self._is_inside * (less(b.thread % self._lanes, 1) if part.position is ZERO else expr(1))
        for place, value in zip(places, values, strict=True):
            given = binding([kernel.line, kernel.step, part.position], [self._line, step, place])
            b.write(Store(held(value), part.offset.substitute(given)), width, is_own)
