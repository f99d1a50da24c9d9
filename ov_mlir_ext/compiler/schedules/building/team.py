"""A team: the threads that reduce one row together. Row reductions have them, and so has a GEMV with a fused norm."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial, reduce

from ov_mlir_ext.compiler.ir.runs import is_run, lane_of, run_width
from ov_mlir_ext.compiler.ir.scalar import Scalar, identity_of
from ov_mlir_ext.compiler.schedules.building.builder import Registers
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at, computed_as, held
from ov_mlir_ext.compiler.schedules.building.shuffle import combine_across
from ov_mlir_ext.compiler.schedules.building.sizing import tiles_over, typical
from ov_mlir_ext.program.symbolic import (
    LARGEST_SIZE,
    ONE,
    ZERO,
    Expr,
    ceil_divide,
    expr,
    less,
    maximum,
    minimum,
    select,
)

MOST_RUNS_IN_REGISTERS = 8
_SHORTEST_UNALIGNED = 64  # a shorter row would be mostly single elements


@dataclass(frozen=True)
class Team:
    """The `lanes` threads that share a row. They lie `stride` apart in the work-group, and this one is
    number `member`.

    For rows of dynamic length, a team may have only so many `active` lanes, a power of two that follows the length.
    It is enough for each to take `share` elements.
    """

    lanes: int
    stride: int
    member: Expr
    widest: int
    active: Expr | None = None
    share: int = 0
    _places: dict[Hashable, list[Expr]] = field(default_factory=dict)

    @property
    def size(self) -> Expr:
        return self.active or expr(self.lanes)

    def runs(self, b: KernelBuilder, along: Expr, offsets: Iterable[Expr]) -> Iterator[tuple[Expr, int, Expr]]:
        """This thread's vectors of a row: for each, its index, its width, and whether it lies inside the row.

        A row of odd or dynamic length may start anywhere. Its vectors then lie as they are aligned at one of the
        `offsets`, and the few elements before and behind them come singly.
        """
        extent, width = along.extent, run_width(along.extent, self.widest)
        if (start := self._unaligned_start(along, offsets)) is None:
            yield from self._vectors(b, ZERO, extent // width, width, extent // width)
            return
        width = self.widest
        head = ceil_divide(start, width) * width - start
        count = maximum(extent - head, 0) // width
        yield from self._vectors(b, head, count, width, extent // width)
        if self._rounds(extent // width, width, 2) and self.size.bounds[0] >= width - 1:
            wanted = [self.member, head + count * width + self.member]
            for place, n, end in zip(self._pinned(b, wanted, extent, extent), wanted, (head, extent), strict=True):
                yield place, 1, less(n, end)
            return
        for n in b.loop(extent - count * width, self.member, self.size, unroll=1):
            yield b.pin(select(less(n, head), n, n + count * width), extent), 1, ONE

    def _unaligned_start(self, along: Expr, offsets: Iterable[Expr]) -> Expr | None:
        """Where the row starts in its largest tensor, unless its length allows vectors of half the width."""
        if 4 * run_width(along.extent, self.widest) > self.widest or typical(along.extent) < _SHORTEST_UNALIGNED:
            return None
        starts = (offset - along for offset in offsets if is_run(offset, along))
        return max(starts, key=lambda start: len(start.symbols), default=None)

    def _rounds(self, vectors: Expr, width: int, fewest: int) -> int:
        """The vectors that a thread holds, or 0 if they don't fit in registers.

        Spare threads repeat a row's last one, so a row of dynamic length needs the `fewest`.
        """
        low, high = vectors.bounds
        rounds = tiles_over(self.share, width) if self.active else tiles_over(int(min(high, LARGEST_SIZE)), self.lanes)
        return rounds if (low >= fewest or low == high) and rounds <= MOST_RUNS_IN_REGISTERS else 0

    def _pinned(self, b: KernelBuilder, wanted: list[Expr], count: Expr, most: Expr) -> list[Expr]:
        """The indices, clamped. They are the same in every pass over a row, so it is loaded only once."""
        if (key := (*wanted, count)) not in self._places:
            self._places[key] = [b.pin(minimum(n, count - 1), most) for n in wanted]
        return self._places[key]

    def _vectors(
        self, b: KernelBuilder, first: Expr, count: Expr, width: int, most: Expr
    ) -> Iterator[tuple[Expr, int, Expr]]:
        if not (rounds := self._rounds(most, width, 1 if first is ZERO else 2)):
            for run in b.loop(count, self.member, self.size, unroll=4):
                yield first + run * width + lane_of(width), width, ONE
            return
        wanted = [self.member + n * self.size for n in range(rounds)]
        for run, place in zip(wanted, self._pinned(b, wanted, count, most), strict=True):
            yield first + place * width + lane_of(width), width, less(run, count)

    def with_totals(self, b: KernelBuilder, value: Scalar) -> Scalar:
        """Runs the formula's reductions, and returns it with their results in their place."""
        return value.rewrite(partial(self._reduced, b))

    def _reduced(self, b: KernelBuilder, scalar: Scalar) -> Scalar:
        if scalar.op != "reduce":
            return scalar
        (term,), (over,), combiner = scalar.operands, scalar.indices, scalar.detail
        dtype, partial_sums = computed_as(scalar.dtype), dict[int, Registers]()
        nothing = b.evaluate(identity_of(combiner, dtype))
        offsets = [load.indices[0] for load in term.find("load") if load.symbols <= term.symbols]  # not in a lookup
        is_aligned = self._unaligned_start(over, offsets) is None
        for width in [run_width(over.extent, self.widest)] if is_aligned else [self.widest, 1]:
            partial_sums[width] = b.registers(1, dtype=dtype, width=width).fill(nothing)
        for index, width, counts in self.runs(b, over, offsets):
            value = b.select(counts, b.evaluate(at(term, [over], [index]), width), nothing)
            partial_sums[width][0] = b.arithmetic(combiner, partial_sums[width][0], value)
        total, parts = b.registers(1, dtype=dtype), [x for sums in partial_sums.values() for x in sums[0].split(1)]
        total[0] = reduce(lambda x, y: b.arithmetic(combiner, x, y), parts)
        combine_across(b, total, combiner, self.lanes, self.stride, self.active)
        return held(total[0])
