"""A GEMM's epilogue: applies the fused elementwise work to the sums, and stores the result. The tiled GEMM and the GEMV
share it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ov_mlir_ext.compiler.ir.kernels import Contraction
from ov_mlir_ext.compiler.ir.runs import advances_along, lane_of
from ov_mlir_ext.compiler.schedules.evaluate import KernelBuilder, is_continuous, store_at
from ov_mlir_ext.compiler.schedules.ops import Val
from ov_mlir_ext.compiler.schedules.sizing import tiles_over
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import ONE, Expr, less

_LINE_BYTES = 128


def prefetch_epilogue(b: KernelBuilder, kernel: Contraction, corner: Sequence[Expr], tile: tuple[int, int]) -> None:
    """Asks the L2 cache for the tile of a residual, so that it arrives during the main loop.

    `corner` is the tile's batch, row and column.
    """
    (part, *others), (batch, top, first) = kernel.ranges, corner
    values = [] if others else [store.value for store in part.stores]
    guarded = {x for value in values for op in ("choose", "let") for inner in value.find(op) for x in inner.walk()}
    for load in dict.fromkeys(load for value in values for load in value.find("load") if load not in guarded):
        offset = load.indices[0]
        if not (load.dtype.is_float and advances_along(offset, part.column) and offset.depends_on(kernel.row)):
            continue
        in_a_line = _LINE_BYTES * 8 // load.dtype.bits
        lines = tiles_over(tile[1], in_a_line)
        for n in range(tiles_over(tile[0] * lines, b.group_size)):
            piece = n * b.group_size + b.thread
            row, column = top + piece // lines, first + piece % lines * in_a_line
            for _ in b.when(
                less(piece, tile[0] * lines) * less(row, kernel.row.extent) * less(column, part.column.extent)
            ):
                place = [batch, b.pin(row, kernel.row.extent), b.pin(column, part.column.extent)]
                address = offset.substitute(binding([kernel.batch, kernel.row, part.column], place))
                b.primitive(f"prefetch_{load.dtype.value}", [b.inputs[load.detail.position], address])


def store_epilogue(
    b: KernelBuilder, kernel: Contraction, batch: Expr, row: Expr, column: Expr, products: Sequence[Val]
) -> None:
    """`products` has one vector of sums for each right operand, which starts at `row` and `column`.

    Tiles overhang the result, so vectors that fall outside it are skipped. A GEMM of merged projections has a different
    epilogue for each range of columns.
    """
    rows, width = kernel.row.extent, products[0].width
    # The tensor cores idle during the epilogue, so approximate exp and division pay off. Storing in 16 bits hides
    # their error.
    values = (store.value for part in kernel.ranges for store in part.stores)
    b.is_relaxed = b.output.dtype is kernel.operand_type is not DType.F32 and is_continuous(values)
    for part in kernel.ranges:
        run, runs = (column - part.first) // width, part.column.extent // width
        for _ in b.when(less(row, rows) * less(-1, run) * less(run, runs)):
            place = [batch, b.pin(row, rows), b.pin(run, runs) * width + lane_of(width)]
            for store in part.stores:
                b.write(store_at(store, [kernel.batch, kernel.row, part.column], place, products), width, ONE)
    b.is_relaxed = False
