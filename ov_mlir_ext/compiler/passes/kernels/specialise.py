"""Gives decoding kernels of its own, where a launch that the sizes rule out costs nothing.

    %1 = gemm(row < size0)    becomes    %1 = gemm(one row), only if size0 == 1
                                         %1 = gemm(row < min(size0, 8)), only if 1 < size0 <= 8
                                         %1 = gemm(row < size0), only if size0 > 8

A GEMV that shares its kernel with a tiled GEMM also takes on that one's shared memory and registers, which leaves room
for few threads. The two sides of a `choice` are separated for the same reason.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.kernels import MOST_GEMV_ROWS, Choice, Computation, Contraction, with_rows
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.symbolic import ONE, Expr, equal, less, minimum


def specialise(function: Function, options: Options) -> None:
    if not options.inside_plugin:
        function.jobs = [
            dataclasses.replace(job, computation=computation, only_if=job.only_if * condition)
            for job in function.jobs
            for condition, computation in _cases(job.computation)
        ]


def _cases(kernel: Computation) -> Iterator[tuple[Expr, Computation]]:
    if isinstance(kernel, Choice):
        yield from ((kernel.condition, kernel.then), (1 - kernel.condition, kernel.otherwise))
    elif isinstance(kernel, Contraction) and not kernel.is_gemv and kernel.row.extent.factor <= MOST_GEMV_ROWS:
        rows = kernel.row.extent
        if rows.factor == 1:
            yield equal(rows, 1), with_rows(kernel, ONE)
        yield less(1, rows) * less(rows, MOST_GEMV_ROWS + 1), with_rows(kernel, minimum(rows, MOST_GEMV_ROWS))
        yield less(MOST_GEMV_ROWS, rows), dataclasses.replace(kernel, is_tiled=True)
    else:
        yield ONE, kernel
