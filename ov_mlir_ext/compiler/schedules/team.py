"""A team: the threads that reduce one row together. Row reductions have them, and so has a GEMV with a fused norm."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial, reduce

from ov_mlir_ext.compiler.ir.runs import lane_of, run_width
from ov_mlir_ext.compiler.ir.scalar import Scalar, identity_of
from ov_mlir_ext.compiler.schedules.evaluate import KernelBuilder, at, computed_as, held
from ov_mlir_ext.compiler.schedules.shuffle import combine_across
from ov_mlir_ext.compiler.schedules.sizing import tiles_over
from ov_mlir_ext.program.symbolic import ONE, Expr, expr, less, minimum

MOST_RUNS_IN_REGISTERS = 8


@dataclass(frozen=True)
class Team:
    """The `lanes` threads that share a row. They lie `stride` apart in the work-group, and this one is
    number `member`.
    """

    lanes: int
    stride: int
    member: Expr
    widest: int
    _places: dict[Expr, list[Expr]] = field(default_factory=dict)

    def runs(self, b: KernelBuilder, extent: Expr) -> Iterator[tuple[Expr, int, Expr]]:
        """This thread's vectors of a row: for each, its index, its width, and whether it lies inside the row.

        A short row is unrolled with the same indices in every pass, so it is loaded once and stays in registers.
        """
        width = run_width(extent, self.widest)
        count = extent // width
        if count.constant is None or count.constant > self.lanes * MOST_RUNS_IN_REGISTERS:
            for run in b.loop(count, self.member, expr(self.lanes), unroll=4):
                yield run * width + lane_of(width), width, ONE
            return
        wanted = [self.member + n * self.lanes for n in range(tiles_over(count.constant, self.lanes))]
        if extent not in self._places:
            self._places[extent] = [b.pin(minimum(run, count - 1), count) for run in wanted]
        for run, place in zip(wanted, self._places[extent], strict=True):
            yield place * width + lane_of(width), width, less(run, count)

    def with_totals(self, b: KernelBuilder, value: Scalar) -> Scalar:
        """Runs the formula's reductions, and returns it with their results in their place."""
        return value.rewrite(partial(self._reduced, b))

    def _reduced(self, b: KernelBuilder, scalar: Scalar) -> Scalar:
        if scalar.op != "reduce":
            return scalar
        (term,), (over,), combiner = scalar.operands, scalar.indices, scalar.detail
        dtype, width = computed_as(scalar.dtype), run_width(over.extent, self.widest)
        nothing = b.evaluate(identity_of(combiner, dtype))
        partial_sums = b.registers(1, dtype=dtype, width=width).fill(nothing)
        for index, _, counts in self.runs(b, over.extent):
            value = b.select(counts, b.evaluate(at(term, [over], [index]), width), nothing)
            partial_sums[0] = b.arithmetic(combiner, partial_sums[0], value)
        total, run = b.registers(1, dtype=dtype), partial_sums[0]
        total[0] = reduce(lambda x, y: b.arithmetic(combiner, x, y), [run[n] for n in range(width)])
        combine_across(b, total, combiner, self.lanes, self.stride)
        return held(total[0])
