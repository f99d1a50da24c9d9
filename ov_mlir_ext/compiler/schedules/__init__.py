"""Schedules decide how a kernel runs: its tiles, threads and loops. Each kind of kernel has a module that builds it as
MLIR.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ov_mlir_ext.compiler import mlir
from ov_mlir_ext.compiler.ir import kernels
from ov_mlir_ext.compiler.mlir import ir
from ov_mlir_ext.compiler.schedules import attention, elementwise, lines, rows, window
from ov_mlir_ext.compiler.schedules.building.broadcasts import with_equal_sizes
from ov_mlir_ext.compiler.schedules.building.builder import Scheduled
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder
from ov_mlir_ext.compiler.schedules.building.spec import KernelSpec
from ov_mlir_ext.compiler.schedules.products import gemm
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.program.symbolic import ONE

_DIALECTS = ("arith", "func", "gpu", "math", "memref", "scf", "vector")
_SCHEDULES: dict[type, tuple[str, Callable[[KernelBuilder, Any], None]]] = {
    kernels.Map: ("map", elementwise.build),
    kernels.RowReduction: ("rows", rows.build),
    kernels.Window: ("window", window.build),
    kernels.Lines: ("lines", lines.build),
    kernels.Contraction: ("contraction", gemm.build),
    kernels.Attention: ("attention", attention.build),
    kernels.HorizontalFusion: ("contraction", gemm.build_side_by_side),
}


def schedule(spec: KernelSpec, target: Target, origins: Sequence[str] = ()) -> Scheduled:
    whole = with_equal_sizes(spec.computation)
    kind, _ = _SCHEDULES[type(whole.then if isinstance(whole, kernels.Choice) else whole)]
    ways = (
        [(whole.condition, whole.then), (1 - whole.condition, whole.otherwise)]
        if isinstance(whole, kernels.Choice)
        else None
    )
    with mlir.new_context(_DIALECTS), ir.Location.fused([ir.Location.name(name) for name in origins or [kind]]):
        builder = KernelBuilder(kind, spec, target)
        for condition, way in ways or [(ONE, whole)]:
            for _ in builder.alternative(spec.only_if * condition):
                _SCHEDULES[type(way)][1](builder, way)
        return builder.finish()
