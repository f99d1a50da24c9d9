"""Multiplies in int8 or fp8 where both operands of a tiled GEMM are bytes that were converted to floats.

    %1: f32 = uitofp(level)             becomes    %3: i8 = level
    %2 = %1 @ sitofp(codes)                        %2 = uitofp(%3) @ sitofp(codes), in i8

The bytes must come in whole vectors along the depth, since tiles can't transpose them.
"""

from __future__ import annotations

import dataclasses
from collections import Counter

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import (
    Attention,
    Computation,
    Contraction,
    Map,
    RowReduction,
    Store,
    Window,
    with_scalars,
)
from ov_mlir_ext.compiler.ir.runs import in_runs, lane_of
from ov_mlir_ext.compiler.ir.scalar import Scalar, node
from ov_mlir_ext.compiler.ir.scalar_ops import FP8_OPS
from ov_mlir_ext.compiler.ir.views import as_bytes, guarded_load, offset_of
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import Expr

_VECTOR = 16
_DEEPEST = 2**16  # beyond which a sum could overflow i32


def integer_operands(function: Function, options: Options) -> None:
    if not options.target.has_int8_products or options.precision == "f32":
        return
    ports, jobs = function.ports(), function.jobs
    writers = Counter(job.result for job in jobs)  # a tensor has several where sizes choose among kernels
    narrowed: dict[Tensor, tuple[Tensor, str]] = {}
    for tensor, found in ((job.result, _writing_bytes(job.computation)) for job in jobs):
        writers[tensor] -= found is not None
        if found and not writers[tensor] and tensor not in ports:
            narrowed[tensor] = Tensor(tensor.shape, DType.I8, origin=tensor.origin), found[1]
    given = set(function.inputs) - function.constants  # the plugin may hand those over at any alignment

    def from_bytes(load: Scalar) -> Scalar:
        if load.op != "load" or load.detail not in narrowed:
            return load
        stored, conversion = narrowed[load.detail]
        return node(conversion, load.dtype, [stored.load(load.indices)])

    def in_integers(kernel: Contraction) -> bool:
        if kernel.is_gemv or kernel.depth.extent.bounds[1] > _DEEPEST:
            return False
        left, *rights = (_conversion(x.rewrite(from_bytes), kernel.depth, given) for x in (kernel.left, *kernel.rights))
        if left in FP8_OPS:
            return options.target.has_fp8_products and set(rights) == {left}
        return left is not None and set(rights) == {"arith.sitofp"}

    chosen = {job: kernel for job in jobs if isinstance(kernel := job.computation, Contraction) and in_integers(kernel)}
    operands = {load.detail for gemm in chosen.values() for x in (gemm.left, *gemm.rights) for load in x.find("load")}
    operands.update(source for job in jobs if isinstance(job.computation, Window) for source in job.sources)
    narrowed = {tensor: found for tensor, found in narrowed.items() if tensor in operands}
    function.storage |= {stored: DType.I8 for stored, _ in narrowed.values()}
    for n, job in enumerate(jobs if chosen else ()):
        kernel, result = (
            dataclasses.replace(chosen[job], operand_type=DType.I8) if job in chosen else job.computation,
            job.result,
        )
        if result in narrowed and (found := _writing_bytes(kernel)):
            kernel, result = found[0], narrowed[result][0]
        jobs[n] = dataclasses.replace(
            job, computation=with_scalars(kernel, lambda x: x.rewrite(from_bytes)), result=result
        )


def _conversion(operand: Scalar, depth: Expr, given: set[Tensor]) -> str | None:
    """The op that converts the operand's bytes, if they can be copied in vectors."""
    found = as_bytes(operand.substitute(binding([depth], [in_runs(depth, _VECTOR)])))
    guard, load = (found and guarded_load(found[0])) or (depth, None)
    if found is None or load is None or load.detail in given or depth.extent.factor % _VECTOR:
        return None
    start = offset_of(load) - lane_of(_VECTOR)
    is_whole = not guard.depends_on(lane_of(_VECTOR)) and not start.depends_on(lane_of(_VECTOR))
    return found[1] if is_whole and start.factor % _VECTOR == 0 else None


def _writing_bytes(kernel: Computation) -> tuple[Computation, str] | None:
    """A kernel that stores the bytes in place of this one's floats, and the op that converts them."""
    if isinstance(kernel, Contraction) and len(kernel.ranges) == len(kernel.ranges[0].stores) == 1:
        (store,) = kernel.ranges[0].stores
    elif isinstance(kernel, Map | RowReduction | Window) or (isinstance(kernel, Attention) and not kernel.split):
        store = kernel.store
    else:
        return None
    if (found := as_bytes(store.value)) is None:
        return None
    store = Store(found[0], store.offset)
    if isinstance(kernel, Contraction):
        return dataclasses.replace(kernel, ranges=(dataclasses.replace(kernel.ranges[0], stores=(store,)),)), found[1]
    return dataclasses.replace(kernel, store=store), found[1]
