"""Schedules decide how a kernel runs: its tiles, threads and loops. Each kind of kernel has a module that builds it as
MLIR.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ov_mlir_ext.compiler import mlir
from ov_mlir_ext.compiler.ir import kernels
from ov_mlir_ext.compiler.ir.recurrences import Recurrence
from ov_mlir_ext.compiler.mlir import ir
from ov_mlir_ext.compiler.schedules import attention, elementwise, lines, recurrence, rows, short_attention, window
from ov_mlir_ext.compiler.schedules.building.broadcasts import with_equal_sizes
from ov_mlir_ext.compiler.schedules.building.builder import Scheduled
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder
from ov_mlir_ext.compiler.schedules.building.sizing import group_size_for
from ov_mlir_ext.compiler.schedules.building.spec import KernelSpec
from ov_mlir_ext.compiler.schedules.products import gemm
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.program.symbolic import ONE, Expr

_DIALECTS = ("arith", "func", "gpu", "math", "memref", "scf", "vector")
_SCHEDULES: dict[type, tuple[str, Callable[[KernelBuilder, Any], None]]] = {
    kernels.Map: ("map", elementwise.build),
    kernels.RowReduction: ("rows", rows.build),
    kernels.Window: ("window", window.build),
    kernels.Lines: ("lines", lines.build),
    Recurrence: ("recurrence", recurrence.build),
    kernels.Contraction: ("contraction", gemm.build),
    kernels.Attention: (
        "attention",
        lambda b, kernel: (short_attention if kernel.is_short else attention).build(b, kernel),
    ),
}
_SHARED_GROUP_SIZE = 256  # of short kernels side by side


def schedule(spec: KernelSpec, target: Target, origins: Sequence[str] = ()) -> Scheduled:
    kind = _kind(spec.computation)
    with mlir.new_context(_DIALECTS), ir.Location.fused([ir.Location.name(name) for name in origins or [kind]]):
        builder = KernelBuilder(kind, spec, target)
        _build(builder, spec.computation, spec.only_if)
        return builder.finish()


def _kind(kernel: kernels.Computation) -> str:
    if isinstance(kernel, kernels.HorizontalFusion):
        return _kind(kernel.parts[0])
    return _kind(kernel.then) if isinstance(kernel, kernels.Choice) else _SCHEDULES[type(kernel)][0]


def _build(b: KernelBuilder, kernel: kernels.Computation, only_if: Expr) -> None:
    if isinstance(kernel, kernels.HorizontalFusion):
        _side_by_side(b, kernel)
        return
    whole = with_equal_sizes(kernel)
    ways = [(ONE, whole)]
    if isinstance(whole, kernels.Choice):
        ways = [(whole.condition, whole.then), (1 - whole.condition, whole.otherwise)]
    for condition, way in ways:
        for _ in b.alternative(only_if * condition):
            _SCHEDULES[type(way)][1](b, way)


def _side_by_side(b: KernelBuilder, kernel: kernels.HorizontalFusion) -> None:
    products = [part for part in kernel.parts if isinstance(part, kernels.Contraction)]
    if products and products[0].is_tiled:
        gemm.build_side_by_side(b, products)
        return
    if not products:
        b.group_size = group_size_for(b, _SHARED_GROUP_SIZE)
    for output, part in zip(b.outputs, kernel.parts, strict=True):
        b.output = output
        _build(b, part, ONE)
