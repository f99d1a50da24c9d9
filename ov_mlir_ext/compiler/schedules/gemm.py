"""The tiled GEMM. A work-group computes one tile of the result, and streams both operands through shared memory.

If the number of rows is dynamic, the kernel holds up to four schedules: large tiles, small tiles and two GEMVs.
"""

from __future__ import annotations

import math

from ov_mlir_ext.compiler.ir.kernels import MOST_GEMV_ROWS, Contraction, Together
from ov_mlir_ext.compiler.ir.runs import run_width
from ov_mlir_ext.compiler.schedules import gemv
from ov_mlir_ext.compiler.schedules.epilogue import store_epilogue
from ov_mlir_ext.compiler.schedules.evaluate import KernelBuilder, at
from ov_mlir_ext.compiler.schedules.sizing import fitting, tiles_over, time_of, typical
from ov_mlir_ext.compiler.schedules.tiles import Operand, Pipeline, Tile, TileCopy, TileLayout
from ov_mlir_ext.compiler.schedules.units import Unit, make_unit, tilings_for
from ov_mlir_ext.compiler.targets import Tiling
from ov_mlir_ext.program.shapes import unflatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, less, product

_ROWS_AT_ONCE = 4
_LAUNCH = 10**7  # the cost of a launch, in multiply-adds of one compute unit
_SAMPLE_ROWS = (32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)


def _operands(kernel: Contraction, batch: Expr) -> list[Operand]:
    left, *rights = (at(value, [kernel.batch], [batch]) for value in (kernel.left, *kernel.rights))
    return [Operand(left, kernel.row, kernel.depth), *(Operand(x, kernel.column, kernel.depth) for x in rights)]


def _columns(kernel: Contraction, tiling: Tiling) -> int:
    """How many columns of each right operand a tile holds. Two right operands get half each."""
    return tiling.columns // len(kernel.rights)


def _layouts(kernel: Contraction, unit: Unit, tiling: Tiling) -> list[TileLayout]:
    left, *rights = _operands(kernel, kernel.batch)
    return [
        unit.layout(tiling.rows, tiling.step, left.lies_along_outer, is_right=False),
        *(unit.layout(_columns(kernel, tiling), tiling.step, rights[0].lies_along_outer, True) for _ in rights),
    ]


def _choose_tilings(b: KernelBuilder, kernel: Contraction) -> tuple[Tiling, Tiling, int]:
    """A small tiling, a large one, and the most rows for which the small one is used.

    Both live in one kernel, so they must have the same work-group size.
    """

    def fits(tiling: Tiling) -> bool:
        unit, columns = make_unit(b, kernel.operand_type, tiling), _columns(kernel, tiling)
        operands = tiling.stages * sum(layout.bytes for layout in _layouts(kernel, unit, tiling))
        needed = max(operands, len(kernel.rights) * unit.result_bytes(tiling.rows, columns))
        is_whole = columns % (tiling.workers[1] * unit.least_columns) == 0
        return is_whole and needed <= b.target.local_memory and unit.group_size <= b.target.max_group_size

    def time(tiling: Tiling, rows: int) -> float:
        across = tiles_over(typical(kernel.column.extent), _columns(kernel, tiling))
        groups = typical(kernel.batch.extent, 4) * tiles_over(rows, tiling.rows) * across
        return time_of(b, tiling, max(groups, 1), tiling.rows * tiling.columns)

    candidates, rows = (
        fitting(b, filter(fits, tilings_for(b.target, kernel.operand_type).contraction)),
        kernel.row.extent,
    )
    if rows.constant is not None or b.target.is_serial:
        best = b.choose(sorted(candidates, key=lambda tiling: time(tiling, typical(rows))))
        return best, best, 0
    samples = [n for n in _SAMPLE_ROWS if n >= rows.factor] or [typical(rows, 4)]
    launch = _LAUNCH / max(typical(kernel.depth.extent), 1)
    logs = {tiling: [math.log(launch + time(tiling, n)) for n in samples] for tiling in candidates}
    size = {tiling: make_unit(b, kernel.operand_type, tiling).group_size for tiling in candidates}

    def partner(large: Tiling) -> tuple[float, Tiling, int]:
        pairs = ((x, n) for n in range(len(samples)) for x in candidates if size[x] == size[large])
        return min(((sum(logs[x][:n] + logs[large][n:]), x, n) for x, n in pairs), key=lambda choice: choice[0])

    large = b.choose(sorted(candidates, key=lambda tiling: partner(tiling)[0]))
    _, small, cut = partner(large)
    return small, large, samples[cut - 1] if cut else 0


def build(b: KernelBuilder, kernel: Contraction) -> None:
    rows = kernel.row.extent
    if kernel.is_gemv:
        gemv.build(b, kernel, min(int(rows.bounds[1]), _ROWS_AT_ONCE))
        return
    small, large, most_small = _choose_tilings(b, kernel)
    most_gemv = MOST_GEMV_ROWS if rows.factor <= MOST_GEMV_ROWS and not kernel.is_tiled else 0
    for _ in b.alternative(less(max(most_small, most_gemv), rows)):
        _in_tiles(b, kernel, large)
    for _ in b.alternative(less(most_gemv, rows) * less(rows, most_small + 1) if most_small else ZERO):
        _in_tiles(b, kernel, small)
    for _ in b.alternative(less(1, rows) * less(rows, most_gemv + 1) if most_gemv else ZERO):
        gemv.build(b, kernel, _ROWS_AT_ONCE)
    for _ in b.alternative(less(rows, 2) if most_gemv and rows.factor == 1 else ZERO):
        gemv.build(b, kernel, 1)


def build_together(b: KernelBuilder, kernel: Together) -> None:
    for output, part in zip(b.outputs, kernel.parts, strict=True):
        b.output = output
        for _ in b.alternative(ONE):
            build(b, part)


def _in_tiles(b: KernelBuilder, kernel: Contraction, tiling: Tiling) -> None:
    unit, columns = make_unit(b, kernel.operand_type, tiling), _columns(kernel, tiling)
    layouts, steps = _layouts(kernel, unit, tiling), ceil_divide(kernel.depth.extent, tiling.step)
    grid = [
        kernel.batch.extent,
        ceil_divide(kernel.row.extent, tiling.rows),
        ceil_divide(kernel.column.extent, columns),
    ]
    for group in b.work_groups(product(grid), unit.group_size):
        batch, row_tile, column_tile = (b.pin(i, n) for i, n in zip(unflatten(group, grid), grid, strict=True))
        top, first = row_tile * tiling.rows, column_tile * columns
        unit.live_rows = kernel.row.extent - top
        unit.begin()
        copies = [
            TileCopy(b, operand, Tile.allocate(b, layout, tiling.stages), (first if n else top, ZERO), (0, tiling.step))
            for n, (operand, layout) in enumerate(zip(_operands(kernel, batch), layouts, strict=True))
        ]
        pipeline = Pipeline(b, copies, steps, steps, tiling.stages, lag=int(tiling.overlaps))
        pipeline.prime()
        sums = [unit.accumulator(layouts[0], layout) for layout in layouts[1:]]
        unit.multiply_all(sums, copies[0].tile, [copy.tile for copy in copies[1:]], pipeline)
        pipeline.drain()
        for row, column, runs in unit.results(sums, min(run_width(r.column.extent, 16) for r in kernel.ranges)):
            result_row = b.pin(top + row, kernel.row.extent) if unit.gives_only_live_rows else top + row
            store_epilogue(b, kernel, batch, result_row, first + column, runs)
