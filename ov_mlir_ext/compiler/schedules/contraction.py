"""The contraction kernel: a work-group multiplies its way along one tile of the result."""

from __future__ import annotations

from ov_mlir_ext._dtypes import DType
from ov_mlir_ext._shapes import unflatten
from ov_mlir_ext._symbolic import ONE, ZERO, Expr, ceil_divide, less, product
from ov_mlir_ext.compiler.kernels import Contraction
from ov_mlir_ext.compiler.runs import lane_of, run_width
from ov_mlir_ext.compiler.schedules.evaluate import KernelBuilder, at, store_at
from ov_mlir_ext.compiler.schedules.sizing import fastest, tiles_over, typical
from ov_mlir_ext.compiler.schedules.tiles import Operand, Pipeline, Tile, TileCopy, TileLayout
from ov_mlir_ext.compiler.schedules.units import Accumulator, Unit, make_unit, tilings_for
from ov_mlir_ext.compiler.targets import Tiling

_JUMPS = {
    "math.floor",
    "math.ceil",
    "math.round",
    "math.roundeven",
    "math.trunc",
    "arith.remf",
    "arith.fptosi",
    "arith.fptoui",
}


def _operands(kernel: Contraction, batch: Expr) -> tuple[Operand, Operand]:
    left, right = (at(value, [kernel.batch], [batch]) for value in (kernel.left, kernel.right))
    return Operand(left, kernel.row, kernel.depth), Operand(right, kernel.column, kernel.depth)


def _layouts(kernel: Contraction, unit: Unit, tiling: Tiling) -> tuple[TileLayout, TileLayout]:
    left, right = _operands(kernel, kernel.batch)
    return (
        unit.layout(tiling.rows, tiling.step, left.lies_along_outer, is_right=False),
        unit.layout(tiling.columns, tiling.step, right.lies_along_outer, is_right=True),
    )


def _choose_tiling(b: KernelBuilder, kernel: Contraction) -> Tiling:
    def fits(tiling: Tiling) -> bool:
        unit = make_unit(b, kernel.operand_type, tiling)
        operands = tiling.stages * sum(layout.bytes for layout in _layouts(kernel, unit, tiling))
        needed = max(operands, unit.result_bytes(tiling.rows, tiling.columns))
        return needed <= b.target.local_memory and unit.group_size <= b.target.max_group_size

    batch, rows, columns = typical(kernel.batch.extent, 4), typical(kernel.row.extent), typical(kernel.column.extent)
    return fastest(
        b,
        filter(fits, tilings_for(b.target, kernel.operand_type).contraction),
        groups=lambda tiling: batch * tiles_over(rows, tiling.rows) * tiles_over(columns, tiling.columns),
        area=lambda tiling: tiling.rows * tiling.columns,
    )


def build(b: KernelBuilder, kernel: Contraction) -> None:
    tiling = _choose_tiling(b, kernel)
    unit = make_unit(b, kernel.operand_type, tiling)
    layouts = _layouts(kernel, unit, tiling)
    grid = [
        kernel.batch.extent,
        ceil_divide(kernel.row.extent, tiling.rows),
        ceil_divide(kernel.column.extent, tiling.columns),
    ]
    steps = ceil_divide(kernel.depth.extent, tiling.step)
    for group in b.work_groups(product(grid), unit.group_size):
        batch, row_tile, column_tile = (b.pin(i, n) for i, n in zip(unflatten(group, grid), grid, strict=True))
        corner = row_tile * tiling.rows, column_tile * tiling.columns
        unit.live_rows = kernel.row.extent - corner[0]
        left, right = (
            TileCopy(b, operand, Tile.allocate(b, layout, tiling.stages), (start, ZERO), (0, tiling.step))
            for operand, layout, start in zip(_operands(kernel, batch), layouts, corner, strict=True)
        )
        pipeline = Pipeline(b, [left, right], steps, steps, tiling.stages)
        pipeline.prime()
        sums = unit.accumulator(*layouts)
        unit.multiply_all(sums, left.tile, right.tile, pipeline)
        pipeline.drain()
        _store(b, kernel, unit, sums, batch, corner)


def _store(
    b: KernelBuilder, kernel: Contraction, unit: Unit, sums: Accumulator, batch: Expr, corner: tuple[Expr, Expr]
) -> None:
    rows, ops = kernel.row.extent, {scalar.op for part in kernel.ranges for scalar in part.store.value.walk()}
    # The matrix unit idles during the epilogue. Rounding to 16 bits hides a fast activation's error, unless it jumps.
    b.is_relaxed = b.output.dtype is kernel.operand_type is not DType.F32 and ops.isdisjoint(_JUMPS)
    for tile_row, tile_column, run in unit.results(sums, min(run_width(r.column.extent, 16) for r in kernel.ranges)):
        row = corner[0] + tile_row
        for part in kernel.ranges:
            column, runs = (corner[1] + tile_column - part.first) // run.width, part.column.extent // run.width
            for _ in b.when(less(row, rows) * less(-1, column) * less(column, runs)):
                place = [batch, b.pin(row, rows), b.pin(column, runs) * run.width + lane_of(run.width)]
                b.write(store_at(part.store, [kernel.batch, kernel.row, part.column], place, run), run.width, ONE)
