"""One module for each kind of kernel builds it as MLIR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ov_mlir_ext._symbolic import ONE
from ov_mlir_ext.compiler import kernels, mlir
from ov_mlir_ext.compiler.arguments import Request
from ov_mlir_ext.compiler.mlir import ir
from ov_mlir_ext.compiler.schedules import attention, contraction, elementwise, rows
from ov_mlir_ext.compiler.schedules.builder import Scheduled
from ov_mlir_ext.compiler.schedules.evaluate import KernelBuilder
from ov_mlir_ext.compiler.targets import Target

_SCHEDULES: dict[type, tuple[str, Callable[[KernelBuilder, Any], None]]] = {
    kernels.Map: ("map", elementwise.build),
    kernels.RowReduction: ("rows", rows.build),
    kernels.Contraction: ("contraction", contraction.build),
    kernels.Attention: ("attention", attention.build),
}


def schedule(request: Request, target: Target, origins: Sequence[str] = ()) -> Scheduled:
    own = request.computation
    kind, _ = _SCHEDULES[type(own.then if isinstance(own, kernels.Choice) else own)]
    ways = [(own.condition, own.then), (1 - own.condition, own.otherwise)] if isinstance(own, kernels.Choice) else None
    with mlir.new_context(), ir.Location.fused([ir.Location.name(name) for name in origins or [kind]]):
        builder = KernelBuilder(kind, request, target)
        for condition, way in ways or [(ONE, own)]:
            for _ in builder.alternative(request.only_if * condition):
                _SCHEDULES[type(way)][1](builder, way)
        return builder.finish()
