"""Stores weights, once, in the order in which the target's contraction reads them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from ov_mlir_ext._dtypes import DType
from ov_mlir_ext._shapes import axes, binding
from ov_mlir_ext._symbolic import ONE, ZERO, expr
from ov_mlir_ext.compiler.graph import Tensor
from ov_mlir_ext.compiler.kernels import Contraction, Job
from ov_mlir_ext.compiler.outline import plain_map
from ov_mlir_ext.compiler.scalar import Scalar
from ov_mlir_ext.compiler.targets import Target


def pack_weights(
    jobs: list[Job], storage: dict[Tensor, DType], fixed: Collection[Tensor], kept: Collection[Tensor], target: Target
) -> list[Job]:
    """Into panels: [along / width][across][width]. Updates `storage`. The weights in `kept` stay as they are."""
    if target.weight_panels is None:
        return jobs
    direction, width = target.weight_panels
    packed: dict[Scalar, Tensor] = {}
    result: list[Job] = []

    def in_panels(right: Scalar, own: Contraction, origins: tuple[str, ...]) -> Scalar:
        load, (along, across) = right.unwidened, (own.depth, own.column)[:: 1 if direction == "depth" else -1]
        is_weight = load.op == "load" and load.detail in fixed and load.detail not in kept
        is_static = all(s.extent and s.extent.constant for s in load.symbols | along.symbols | across.symbols)
        if not (is_weight and is_static) or along.extent % width is not ZERO:
            return right
        if load not in packed:
            shape = (along.extent // width, across.extent, expr(width))
            panel, line, position = axes(shape)
            body = load.substitute(binding([along, across], [panel * width + position, line]))
            packed[load] = Tensor(shape, load.dtype, body, origins[0])
            storage[packed[load]] = storage[load.detail]
            result.append(Job(plain_map(packed[load]), packed[load], origins[:1]))
        return packed[load].load([along // width, across, along % width])

    for job in jobs:
        own = job.computation
        if (
            isinstance(own, Contraction)
            and own.batch.extent is ONE
            and (own.operand_type is DType.F32) == target.is_serial
        ):
            own = dataclasses.replace(own, rights=tuple(in_panels(right, own, job.origins) for right in own.rights))
        result.append(dataclasses.replace(job, computation=own))
    return result
