"""The row reduction, for softmax, norms and sums. A team of threads reduces a row once for each reduction, then writes
it.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.kernels import RowReduction, Store
from ov_mlir_ext.compiler.ir.runs import advances_along
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, store_at
from ov_mlir_ext.compiler.schedules.building.sizing import (
    group_size_for,
    group_size_up_to,
    power_of_two_above,
    tiles_over,
    typical,
    widest_run,
)
from ov_mlir_ext.compiler.schedules.building.team import MOST_RUNS_IN_REGISTERS, Team
from ov_mlir_ext.program.symbolic import ceil_divide, less, minimum

_RUNS_EACH = 4
_THREADS_TO_FILL_A_UNIT = 512


def build(b: KernelBuilder, kernel: RowReduction) -> None:
    rows, reductions = kernel.row.extent, kernel.store.value.find("reduce")
    lanes, size, stride, widest = _team_shape(b, kernel, reductions)
    teams = size // lanes
    for group in b.work_groups(ceil_divide(rows, teams), size):
        team = Team(lanes, stride, b.thread // stride % lanes, widest)
        wanted = group * teams + (b.thread // lanes if stride == 1 else b.thread % stride)
        store = store_at(kernel.store, [kernel.row], [b.pin(minimum(wanted, rows - 1), rows)])
        value = team.with_totals(b, store.value)
        for index, width, counts in team.runs(b, kernel.column, [store.offset]):
            b.write(store_at(Store(value, store.offset), [kernel.column], [index]), width, counts * less(wanted, rows))


def _team_shape(b: KernelBuilder, kernel: RowReduction, reductions: list[Scalar]) -> tuple[int, int, int, int]:
    """Threads a row, threads a work-group, the stride between a team's threads, and the widest vector."""
    offsets = [(load.indices[0], r.indices[0]) for r in reductions for load in r.find("load")]
    by_rows = any(advances_along(offset, kernel.row) and offset.depends_on(over) for offset, over in offsets)
    longest = max(typical(v.extent, 256) for v in [kernel.column, *(r.indices[0] for r in reductions)])
    if by_rows and not any(advances_along(offset, over) and offset.depends_on(kernel.row) for offset, over in offsets):
        # A reduction down columns. Loads coalesce if neighbouring threads take neighbouring results.
        size = group_size_for(b, 256)
        lanes = min(power_of_two_above(tiles_over(longest, 16)), max(size // 16, 1))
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
