"""The row reduction, for softmax, norms and sums. A team of threads reduces a row once for each reduction, then writes
it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

from ov_mlir_ext.compiler.ir.kernels import RowReduction, Store
from ov_mlir_ext.compiler.ir.runs import advances_along, lane_of, run_width
from ov_mlir_ext.compiler.ir.scalar import Scalar, identity_of
from ov_mlir_ext.compiler.schedules.evaluate import KernelBuilder, at, computed_as, held, store_at
from ov_mlir_ext.compiler.schedules.shuffle import combine_across
from ov_mlir_ext.compiler.schedules.sizing import group_size_up_to, power_of_two_above, tiles_over, typical, widest_run
from ov_mlir_ext.program.symbolic import ONE, Expr, ceil_divide, expr, less, minimum

_RUNS_EACH = 4
_MOST_RUNS_IN_REGISTERS = 8
_THREADS_TO_FILL_A_UNIT = 512


@dataclass(frozen=True)
class _Team:
    """The `lanes` threads that share a row. They lie `stride` apart in the work-group, and this one is
    number `member`.
    """

    lanes: int
    stride: int
    member: Expr
    widest: int

    def runs(self, b: KernelBuilder, extent: Expr, places: dict[Expr, list[Expr]]) -> Iterator[tuple[Expr, int, Expr]]:
        """This thread's vectors of a row: for each, its index, its width, and whether it lies inside the row.

        A short row is unrolled with the same indices in every pass, so it is loaded once and stays in registers.
        """
        width = run_width(extent, self.widest)
        count = extent // width
        if count.constant is None or count.constant > self.lanes * _MOST_RUNS_IN_REGISTERS:
            for run in b.loop(count, self.member, expr(self.lanes), unroll=4):
                yield run * width + lane_of(width), width, ONE
            return
        wanted = [self.member + n * self.lanes for n in range(tiles_over(count.constant, self.lanes))]
        if extent not in places:
            places[extent] = [b.pin(minimum(run, count - 1), count) for run in wanted]
        for run, place in zip(wanted, places[extent], strict=True):
            yield place * width + lane_of(width), width, less(run, count)


def build(b: KernelBuilder, kernel: RowReduction) -> None:
    rows, reductions = kernel.row.extent, kernel.store.value.find("reduce")
    lanes, size, stride, widest = _team_shape(b, kernel, reductions)
    teams = size // lanes
    for group in b.work_groups(ceil_divide(rows, teams), size):
        team = _Team(lanes, stride, b.thread // stride % lanes, widest)
        wanted = group * teams + (b.thread // lanes if stride == 1 else b.thread % stride)
        store = store_at(kernel.store, [kernel.row], [b.pin(minimum(wanted, rows - 1), rows)])
        places: dict[Expr, list[Expr]] = {}
        value = store.value.rewrite(partial(_reduced, b, team, places))
        for index, width, counts in team.runs(b, kernel.column.extent, places):
            b.write(store_at(Store(value, store.offset), [kernel.column], [index]), width, counts * less(wanted, rows))


def _team_shape(b: KernelBuilder, kernel: RowReduction, reductions: list[Scalar]) -> tuple[int, int, int, int]:
    """Threads a row, threads a work-group, the stride between a team's threads, and the widest vector."""
    offsets = [(load.indices[0], r.indices[0]) for r in reductions for load in r.find("load")]
    by_rows = any(advances_along(offset, kernel.row) and offset.depends_on(over) for offset, over in offsets)
    longest = max(typical(v.extent, 256) for v in [kernel.column, *(r.indices[0] for r in reductions)])
    if by_rows and not any(advances_along(offset, over) and offset.depends_on(kernel.row) for offset, over in offsets):
        # A reduction down columns. Loads coalesce if neighbouring threads take neighbouring results.
        size = b.group_size or group_size_up_to(b, 256)
        lanes = min(power_of_two_above(tiles_over(longest, 16)), max(size // 16, 1))
        return lanes, size, size // lanes, 1
    widest = widest_run(b, kernel.store.value)
    runs = tiles_over(longest, widest)
    to_fill_device = tiles_over(_THREADS_TO_FILL_A_UNIT * b.target.compute_units, max(typical(kernel.row.extent), 1))
    lanes = power_of_two_above(max(tiles_over(runs, _RUNS_EACH), min(runs, to_fill_device, 256)))
    if lanes > b.target.exchange_width >= tiles_over(runs, _MOST_RUNS_IN_REGISTERS) and to_fill_device <= 32:
        lanes = b.target.exchange_width  # a row within one warp needs only shuffles
    lanes = group_size_up_to(b, min(lanes, 1024 if runs > 256 * _MOST_RUNS_IN_REGISTERS else 256))
    if not b.group_size:
        others = (group_size_up_to(b, n) for n in (2 * lanes, max(lanes // 2, 1), 4 * lanes, max(lanes // 4, 1)))
        lanes = b.choose([lanes, *(n for n in others if n <= max(runs, lanes))], "{} work-items a row".format)
    size = b.group_size or max(lanes, group_size_up_to(b, 128))
    return min(lanes, size), size, 1, widest


def _reduced(b: KernelBuilder, team: _Team, places: dict[Expr, list[Expr]], scalar: Scalar) -> Scalar:
    if scalar.op != "reduce":
        return scalar
    (term,), (over,), combiner = scalar.operands, scalar.indices, scalar.detail
    dtype, width = computed_as(scalar.dtype), run_width(over.extent, team.widest)
    nothing = b.evaluate(identity_of(combiner, dtype))
    partial_sums = b.registers(1, dtype=dtype, width=width).fill(nothing)
    for index, _, counts in team.runs(b, over.extent, places):
        value = b.select(counts, b.evaluate(at(term, [over], [index]), width), nothing)
        partial_sums[0] = b.arithmetic(combiner, partial_sums[0], value)
    total, run = b.registers(1, dtype=dtype), partial_sums[0]
    total[0] = reduce(lambda x, y: b.arithmetic(combiner, x, y), [run[n] for n in range(width)])
    combine_across(b, total, combiner, team.lanes, team.stride)
    return held(total[0])
