"""A GEMM's epilogue: applies the fused elementwise work to the sums, and stores the result. The tiled GEMM and the GEMV
share it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ov_mlir_ext.compiler.ir.kernels import Contraction
from ov_mlir_ext.compiler.ir.runs import lane_of
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, is_continuous, store_at
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ONE, Expr, less


def store_epilogue(
    b: KernelBuilder, kernel: Contraction, batch: Expr, row: Expr, column: Expr, products: Sequence[Val]
) -> None:
    """Applies the epilogue to some sums, and stores the result.

    `products` has one vector of sums for each right operand, which starts at `row` and `column`.

    Tiles overhang the result, so vectors that fall outside it are skipped. A GEMM of merged projections has a different
    epilogue for each range of columns.
    """
    rows, width = kernel.row.extent, products[0].width
    with relaxed(b, kernel):
        for part in kernel.ranges:
            run, runs = (column - part.first) // width, part.column.extent // width
            for _ in b.when(less(row, rows) * less(-1, run) * less(run, runs)):
                place = [batch, b.pin(row, rows), b.pin(run, runs) * width + lane_of(width)]
                for store in part.stores:
                    b.write(store_at(store, [kernel.batch, kernel.row, part.column], place, products), width, ONE)


@contextmanager
def relaxed(b: KernelBuilder, kernel: Contraction) -> Iterator[None]:
    """Allows approximate exp and division within the block.

    They pay off, since the matrix unit idles during the epilogue, and storing in 16 bits hides their error.
    """
    values = (store.value for part in kernel.ranges for store in part.stores)
    b.is_relaxed = b.output.dtype is kernel.operand_type is not DType.F32 and is_continuous(values)
    yield
    b.is_relaxed = False
