"""The tiled GEMM. A work-group computes one tile of the result, and streams both operands through shared memory.

If the number of rows is dynamic and the launcher can't skip kernels, this one holds up to four schedules: large tiles,
small tiles and two GEMVs.
"""

from __future__ import annotations

from collections.abc import Sequence

from ov_mlir_ext.compiler.ir.kernels import MOST_GEMV_ROWS, Contraction
from ov_mlir_ext.compiler.ir.runs import run_width
from ov_mlir_ext.compiler.ir.scalar_ops import FP8_OPS
from ov_mlir_ext.compiler.schedules.building.epilogue import store_epilogue
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at
from ov_mlir_ext.compiler.schedules.building.sizing import columns_of, fitting, typical
from ov_mlir_ext.compiler.schedules.operands.byte_pairs import in_byte_pairs
from ov_mlir_ext.compiler.schedules.operands.packed_copy import packed_copy
from ov_mlir_ext.compiler.schedules.operands.tiles import Copy, Operand, Pipeline, Tile, TileCopy, TileLayout
from ov_mlir_ext.compiler.schedules.products import gemm_tilings, gemv, mma_gemv
from ov_mlir_ext.compiler.schedules.products.gemm_tilings import grid_of
from ov_mlir_ext.compiler.schedules.products.mma_gemv_shapes import choose_shape
from ov_mlir_ext.compiler.schedules.units import Unit, make_unit, tilings_for
from ov_mlir_ext.compiler.targets.description import Tiling
from ov_mlir_ext.program import features
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import Indices, unflatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, expr, less, maximum, minimum, product

_ROWS_AT_ONCE = 4
_CACHE_FOR_WEIGHTS = 3 / 4  # the share that they may take beside the other operand
_BAND = 16  # rows of tiles
_PREFETCHED = 32  # elements that one request brings
_MOST_ALONE = 64 * 128  # elements of a heavy tile in a chain
_LONG_STEP = 128  # a longer one needs a deep GEMM


def _operands(kernel: Contraction, batch: Expr) -> list[Operand]:
    left, *rights = (at(value, [kernel.batch], [batch]) for value in (kernel.left, *kernel.rights))
    return [Operand(left, kernel.row, kernel.depth), *(Operand(x, kernel.column, kernel.depth) for x in rights)]


def _layouts(kernel: Contraction, unit: Unit, tiling: Tiling) -> list[TileLayout]:
    left, *rights = _operands(kernel, kernel.batch)
    return [
        unit.layout(tiling.rows, tiling.step, left.lies_along_outer, is_right=False),
        *(unit.layout(columns_of(kernel, tiling), tiling.step, rights[0].lies_along_outer, True) for _ in rights),
    ]


def _local_bytes(b: KernelBuilder, kernel: Contraction, tiling: Tiling) -> int:
    if not (unit := make_unit(b, kernel.operand_type, tiling)).stages_operands:
        return 0
    operands = tiling.stages * sum(layout.bytes for layout in _layouts(kernel, unit, tiling))
    return max(operands, len(kernel.rights) * unit.result_bytes(tiling.rows, columns_of(kernel, tiling)))


def _is_fp8(kernel: Contraction) -> bool:
    return kernel.operand_type is DType.I8 and any(map(kernel.left.find, FP8_OPS))


def _candidates(b: KernelBuilder, kernel: Contraction) -> list[Tiling]:
    def fits(tiling: Tiling) -> bool:
        unit, columns = make_unit(b, kernel.operand_type, tiling), columns_of(kernel, tiling)
        if tiling.for_narrow and kernel.column.extent.bounds[1] > columns:
            return False
        if not unit.can_build_gemm(kernel):
            return False
        if tiling.step > max(_LONG_STEP, typical(kernel.depth.extent) // tiling.stages):
            return False
        if _is_fp8(kernel) and not unit.can_multiply_fp8:
            return False
        is_whole = columns % (tiling.workers[1] * unit.least_columns) == 0
        has_room = _local_bytes(b, kernel, tiling) <= b.target.local_memory
        has_registers = not (b.is_phase and tiling.is_heavy) or (
            b.is_alone and tiling.rows * tiling.columns <= _MOST_ALONE
        )
        return is_whole and has_room and has_registers and b.allows_group_of(unit.group_size)

    return fitting(b, filter(fits, tilings_for(b.target, kernel.operand_type).contraction))


def build(b: KernelBuilder, kernel: Contraction) -> None:
    rows = kernel.row.extent
    if kernel.is_gemv:
        if shape := choose_shape(b, kernel):
            b.features.add(features.PACKED_WEIGHTS)
            mma_gemv.build(b, kernel, shape)
        else:
            is_draft = rows.constant is None and b.target.spells_out_loops and b.drafts()
            gemv.build(b, kernel, 1 if is_draft else min(int(rows.bounds[1]), _ROWS_AT_ONCE))
        return
    candidates, most_small = _candidates(b, kernel), 0
    most_gemv = MOST_GEMV_ROWS if rows.factor <= MOST_GEMV_ROWS and not kernel.is_tiled else 0
    is_dynamic = (kernel.batch.extent * rows * kernel.column.extent).constant is None and not b.target.is_serial
    if is_dynamic and b.spec.case is not None and not most_gemv:
        small = large = gemm_tilings.of_this_case(b, [kernel], candidates)
    elif is_dynamic and rows.constant is None:
        small, large, most_small = gemm_tilings.small_and_large(b, kernel, candidates)
    else:
        small = large = gemm_tilings.single(b, kernel, {t: _local_bytes(b, kernel, t) for t in candidates})
    for _ in b.alternative(less(max(most_small, most_gemv), rows)):
        _in_tiles(b, kernel, large)
    for _ in b.alternative(less(most_gemv, rows) * less(rows, most_small + 1) if most_small else ZERO):
        _in_tiles(b, kernel, small)
    for _ in b.alternative(less(1, rows) * less(rows, most_gemv + 1) if most_gemv else ZERO):
        gemv.build(b, kernel, _ROWS_AT_ONCE)
    for _ in b.alternative(less(rows, 2) if most_gemv and rows.factor == 1 else ZERO):
        gemv.build(b, kernel, 1)


def build_side_by_side(b: KernelBuilder, parts: Sequence[Contraction]) -> None:
    """Builds tiled GEMMs that share a launch, and so a tiling."""
    first, *others = (_candidates(b, part) for part in parts)
    tiling = gemm_tilings.of_this_case(b, parts, fitting(b, (t for t in first if all(t in x for x in others))))
    for output, part in zip(b.outputs, parts, strict=True):
        b.output = output
        for _ in b.alternative(ONE):
            _in_tiles(b, part, tiling)


def _tile_of(b: KernelBuilder, kernel: Contraction, group: Expr, grid: list[Expr]) -> Indices:
    """Maps a work-group to its batch and its tile.

    Row by row, each row of tiles would read weights that outgrow the cache from memory again. So with those, the tiles
    go in bands of rows, column by column.
    """
    size = typical(kernel.column.extent) * typical(kernel.depth.extent) * len(kernel.rights)
    if DType.F16.bytes_for(size) <= _CACHE_FOR_WEIGHTS * b.target.cache_bytes or grid[0] is not ONE or grid[1] is ONE:
        return unflatten(group, grid)
    top, within = group // (_BAND * grid[2]) * _BAND, group % (_BAND * grid[2])
    height = expr(_BAND) if grid[1] % _BAND is ZERO else maximum(minimum(grid[1] - top, _BAND), 1)
    return ZERO, top + within % height, within // height


def _prefetch_weights(b: KernelBuilder, kernel: Contraction, batch: Expr, first: Expr, columns: int) -> None:
    """While a phase waits, its columns of the weights come from memory into the cache."""
    extents = kernel.column.extent, kernel.depth.extent
    if (
        b.has_waited
        or not b.target.has_prefetch
        or not b.are_settled(kernel.rights)
        or None in (x.constant for x in extents)
    ):
        return
    for right in _operands(kernel, batch)[1:]:
        strides = (_PREFETCHED, 1) if right.lies_along_outer else (1, _PREFETCHED)
        counts = [
            ceil_divide(extent, stride) for extent, stride in zip((expr(columns), extents[1]), strides, strict=True)
        ]
        for item in b.loop(product(counts), b.thread, expr(b.group_size), unroll=1):
            column, depth = (index * stride for index, stride in zip(unflatten(item, counts), strides, strict=True))
            place = [b.pin(minimum(first + column, extents[0] - 1), extents[0]), b.pin(depth, extents[1])]
            b.prefetch([at(right.value, [kernel.column, kernel.depth], place)], 1)


def _in_tiles(b: KernelBuilder, kernel: Contraction, tiling: Tiling) -> None:
    unit, columns = make_unit(b, kernel.operand_type, tiling), columns_of(kernel, tiling)
    operands = "fp8" if _is_fp8(kernel) else kernel.operand_type.value
    b.features.add(features.products("MatMul", operands, tiling.unit))
    if unit.build_gemm(kernel):
        return
    if kernel.operand_type is DType.I8:
        kernel, unit.instruction = in_byte_pairs(b, kernel)
    layouts, steps = _layouts(kernel, unit, tiling), ceil_divide(kernel.depth.extent, tiling.step)
    grid = grid_of(kernel, tiling)
    for group in b.work_groups(product(grid), unit.group_size, loads_early=True):
        batch, row_tile, column_tile = (
            b.pin(i, n) for i, n in zip(_tile_of(b, kernel, group, grid), grid, strict=True)
        )
        top, first = row_tile * tiling.rows, column_tile * columns
        _prefetch_weights(b, kernel, batch, first, columns)
        b.wait()
        unit.live_rows = kernel.row.extent - top
        unit.begin()
        tiles = [Tile.allocate(b, layout, tiling.stages) for layout in layouts]
        left, *rights = _operands(b.for_batch(kernel, batch), batch)
        copies: list[Copy] = [TileCopy(b, left, tiles[0], (top, ZERO), (0, tiling.step))]
        for right, tile in zip(rights, tiles[1:], strict=True):
            copies.append(
                packed_copy(b, right, tile, first) or TileCopy(b, right, tile, (first, ZERO), (0, tiling.step))
            )
        pipeline = Pipeline(b, copies, steps, steps, tiling.stages, lag=int(tiling.overlaps))
        pipeline.prime()
        sums = [unit.accumulator(layouts[0], layout) for layout in layouts[1:]]
        unit.multiply_all(sums, tiles[0], tiles[1:], pipeline)
        pipeline.drain()
        for row, column, runs in unit.results(sums, min(run_width(r.column.extent, 16) for r in kernel.ranges)):
            result_row = b.pin(top + row, kernel.row.extent) if unit.gives_only_live_rows else top + row
            store_epilogue(b, kernel, batch, result_row, first + column, runs)
