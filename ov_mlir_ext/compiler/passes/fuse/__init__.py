"""Turns the tensor graph into kernels: map, row reduction, GEMM and attention.

    %1 = x @ w; %2 = %1 + bias; %3 = gelu(%2)    becomes    %3 = one GEMM, whose epilogue adds the bias and applies GELU

`groups.py` decides which tensors reach memory, with `epilogue.py` for what follows a GEMM or attention. `outline.py`
then writes each group as a kernel.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.passes.fuse.groups import find_groups
from ov_mlir_ext.compiler.passes.fuse.outline import outline


def fuse(function: Function, options: Options) -> None:
    function.jobs = outline(find_groups(function))
