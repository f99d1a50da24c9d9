"""Splits attention whose result is too wide for a work-group's registers, such as a VAE's one head of 512.

    attention(batch < n, column < 512)    becomes    attention(batch < 2*n, column < 256)

Each part computes the scores again, which still costs less than storing them.
"""

from __future__ import annotations

import dataclasses

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.kernels import Attention, substituted
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import variable


def split_heads(function: Function, options: Options) -> None:
    function.jobs = [
        dataclasses.replace(job, computation=_split(job.computation, options.target.widest_attention))
        if isinstance(job.computation, Attention)
        else job
        for job in function.jobs
    ]


def _split(kernel: Attention, widest: int) -> Attention:
    """Attention whose result is cut into parts of at most `widest` columns.

    The parts lie outermost, so that heads which share their keys stay neighbours.
    """
    width, heads = kernel.column.extent.constant or 0, kernel.batch.extent
    if width <= widest:
        return kernel
    parts = next(n for n in range(2, width + 1) if width % n == 0 and width // n <= widest)
    batch, column = variable("batch", heads * parts), variable("column", width // parts)
    values = binding([kernel.batch, kernel.column], [batch % heads, batch // heads * (width // parts) + column])
    return dataclasses.replace(substituted(kernel, values), batch=batch, column=column)
