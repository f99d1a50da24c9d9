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


def pack_weights(jobs: list[Job], storage: dict[Tensor, DType], fixed: Collection[Tensor], target: Target) -> list[Job]:
    """Into panels: [along / width][across][width]. Updates `storage`.

    A weight that something else reads too, such as a tied embedding, stays as it is rather than exist twice.
    """
    if target.weight_panels is None:
        return jobs
    direction, width = target.weight_panels
    read_elsewhere = {
        s
        for job in jobs
        if not isinstance(job.computation, Contraction) and job.result not in fixed
        for s in job.sources
    }
    packed: dict[Scalar, Tensor] = {}
    result: list[Job] = []
    for job in jobs:
        own = job.computation
        result.append(job)
        if not isinstance(own, Contraction) or own.batch.extent is not ONE:
            continue
        load, (along, across) = own.right.unwidened, (own.depth, own.column)[:: 1 if direction == "depth" else -1]
        is_weight = load.op == "load" and load.detail in fixed and load.detail not in read_elsewhere
        is_static = all(s.extent and s.extent.constant for s in load.symbols | along.symbols | across.symbols)
        is_for_this_unit = (own.operand_type is DType.F32) == target.is_serial
        if not (is_weight and is_static and is_for_this_unit) or along.extent % width is not ZERO:
            continue
        if load not in packed:
            shape = (along.extent // width, across.extent, expr(width))
            panel, line, position = axes(shape)
            body = load.substitute(binding([along, across], [panel * width + position, line]))
            packed[load] = Tensor(shape, load.dtype, body, job.origins[0])
            storage[packed[load]] = storage[load.detail]
            result.insert(-1, Job(plain_map(packed[load]), packed[load], job.origins[:1]))
        right = packed[load].load([along // width, across, along % width])
        result[-1] = dataclasses.replace(job, computation=dataclasses.replace(own, right=right))
    return result
