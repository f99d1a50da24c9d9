"""The row reduction, for softmax, norms and sums. A team of threads reduces a row once for each reduction, then writes
it.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.kernels import RowReduction, Store
from ov_mlir_ext.compiler.ir.runs import advances_along, run_width
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.schedules.building.broadcasts import with_length
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, is_continuous, store_at
from ov_mlir_ext.compiler.schedules.building.sizing import (
    group_size_for,
    group_size_up_to,
    power_of_two_above,
    round_up,
    tiles_over,
    typical,
    widest_run,
)
from ov_mlir_ext.compiler.schedules.building.team import MOST_RUNS_IN_REGISTERS, Team
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide, expr, less, maximum, minimum, total

_RUNS_EACH = 4
_GROUP_SIZE = 128
_MOST_SHORT = 64  # elements, as split attention has parts
_THREADS_TO_FILL_A_UNIT = 512


def build(b: KernelBuilder, kernel: RowReduction) -> None:
    """Rows of dynamic length get a second schedule, for the lengths at which they fit in registers."""
    length, is_held = _dynamic_length(b, kernel), ZERO
    if length is not None:
        widest = 1 if kernel.column is ZERO else widest_run(b, kernel.store.value)
        b.group_size = group_size_for(b, _GROUP_SIZE)
        least, most = max(2 * widest * (widest > 1), 1), b.group_size * _RUNS_EACH * widest
        for _ in b.alternative(is_held := less(least - 1, length) * less(length, most + 1)):
            clamped = maximum(minimum(length // length.factor, most // length.factor), tiles_over(least, length.factor))
            _in_elastic_teams(b, with_length(kernel, length, clamped * length.factor), widest)
    for _ in b.alternative(1 - is_held):
        lanes, size, stride, widest = _team_shape(b, kernel, kernel.store.value.find("reduce"))
        for group in b.work_groups(ceil_divide(kernel.row.extent, size // lanes), size):
            row = group * (size // lanes) + (b.thread // lanes if stride == 1 else b.thread % stride)
            _reduce(b, kernel, Team(lanes, stride, b.thread // stride % lanes, widest), row)


def _reduce(b: KernelBuilder, kernel: RowReduction, team: Team, wanted: Expr) -> None:
    rows = kernel.row.extent
    store = store_at(kernel.store, [kernel.row], [b.pin(minimum(wanted, rows - 1), rows)])
    value = team.with_totals(b, store.value)
    for index, width, counts in team.runs(b, kernel.column, [store.offset]):
        b.write(store_at(Store(value, store.offset), [kernel.column], [index]), width, counts * less(wanted, rows))


def _dynamic_length(b: KernelBuilder, kernel: RowReduction) -> Expr | None:
    """The length of all the kernel's loops, if it is dynamic, and a row is read several times or is very short."""
    lengths = {reduction.indices[0].extent for reduction in kernel.store.value.find("reduce")}
    if len(lengths) != 1 or (length := lengths.pop()).constant is not None or not b.target.holds_dynamic_rows:
        return None
    if kernel.column is ZERO:
        return length if length.bounds[0] > 0 and length.bounds[1] <= _MOST_SHORT else None
    return length if kernel.column.extent is length and advances_along(kernel.store.offset, kernel.column) else None


def _in_elastic_teams(b: KernelBuilder, kernel: RowReduction, widest: int) -> None:
    """A team has the fewest threads that hold a row in a few vectors each."""
    length = kernel.store.value.find("reduce")[0].indices[0].extent
    width = widest if 4 * run_width(length, widest) <= widest else run_width(length, widest)
    lanes = min(power_of_two_above(tiles_over(int(length.bounds[1]), _RUNS_EACH * width)), b.group_size)
    share = round_up(tiles_over(int(length.bounds[1]), lanes), width)
    least = min(width if length.factor % width else 1, lanes)  # enough for the elements at a row's ends
    steps = [least << n for n in range((lanes // least).bit_length() - 1)]
    active = least + total(less(step * share, length) * step for step in steps)
    for group in b.work_groups(ceil_divide(kernel.row.extent, expr(b.group_size) // active), b.group_size):
        size = b.pin(active - least, lanes - least + 1) + least
        team = Team(lanes, 1, b.pin(b.thread % size, lanes), widest, size, share)
        b.is_relaxed = b.output.dtype is DType.F16 and is_continuous([kernel.store.value])  # storing hides the error
        _reduce(b, kernel, team, group * (expr(b.group_size) // size) + b.thread // size)
        b.is_relaxed = False


def _team_shape(b: KernelBuilder, kernel: RowReduction, reductions: list[Scalar]) -> tuple[int, int, int, int]:
    """Threads a row, threads a work-group, the stride between a team's threads, and the widest vector."""
    offsets = [(load.indices[0], r.indices[0]) for r in reductions for load in r.find("load")]
    by_rows = any(advances_along(offset, kernel.row) and offset.depends_on(over) for offset, over in offsets)
    longest = max(typical(v.extent, 256) for v in [kernel.column, *(r.indices[0] for r in reductions)])
    if by_rows and not any(advances_along(offset, over) and offset.depends_on(kernel.row) for offset, over in offsets):
        # A reduction down columns. Loads coalesce if neighbouring threads take neighbouring results.
        size = group_size_for(b, 256)
        # Few results have more threads each, though their loads then take only part of a cache line.
        neighbours = min(max(power_of_two_above(typical(kernel.row.extent) // b.target.compute_units), 4), 16)
        lanes = min(power_of_two_above(tiles_over(longest, 16)), max(size // neighbours, 1))
        return lanes, size, size // lanes, 1
    widest = widest_run(b, kernel.store.value)
    runs = tiles_over(longest, widest)
    to_fill_device = tiles_over(_THREADS_TO_FILL_A_UNIT * b.target.compute_units, max(typical(kernel.row.extent), 1))
    lanes = power_of_two_above(max(tiles_over(runs, _RUNS_EACH), min(runs, to_fill_device, 256)))
    if lanes > b.target.exchange_width >= tiles_over(runs, MOST_RUNS_IN_REGISTERS) and to_fill_device <= 32:
        lanes = b.target.exchange_width  # a row within one warp needs only shuffles
    lanes = group_size_up_to(b, min(lanes, 1024 if runs > 256 * MOST_RUNS_IN_REGISTERS else 256))
    if not b.group_size:
        others = (group_size_up_to(b, n) for n in (2 * lanes, max(lanes // 2, 1), 4 * lanes, max(lanes // 4, 1)))
        lanes = b.choose([lanes, *(n for n in others if n <= max(runs, lanes))], "{} work-items a row".format)
    size = b.group_size or max(lanes, group_size_up_to(b, 128))
    return min(lanes, size), size, 1, widest
