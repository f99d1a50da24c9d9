"""Repacks a GEMM's weights at load time, into the order in which the target reads them.

    weights[column, depth]    becomes    packed[column // width, depth, column % width]

The CPU target has such panels along the columns, and the Intel targets along the depth. Others need none, but a GEMV
reads along the depth. So weights that lie as [depth, column], as in most ONNX files, are transposed.
"""

from __future__ import annotations

import dataclasses

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Contraction, Job, plain_map
from ov_mlir_ext.compiler.ir.runs import advances_along
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.ir.views import offset_of
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import axes, binding
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, expr


def pack_weights(function: Function, options: Options) -> None:
    packer, gemvs = _Packer(function, options), (job.computation for job in function.jobs)
    operands = ((x, right) for x in gemvs if isinstance(x, Contraction) and x.is_gemv for right in x.rights)
    # A tiled GEMM of the same weights takes the same copy.
    turned = {load for gemv, right in operands for load in right.find("load") if _lies_across(load, gemv)}
    for job in function.jobs:
        gemm = job.computation
        if isinstance(gemm, Contraction) and gemm.batch.extent is ONE:
            rights = tuple(packer.repacked(right, gemm, turned, job.origins[0]) for right in gemm.rights)
            gemm = dataclasses.replace(gemm, rights=rights)
        packer.jobs.append(dataclasses.replace(job, computation=gemm))
    function.jobs = packer.jobs


def _lies_across(load: Scalar, gemv: Contraction) -> bool:
    """Whether the load reads a whole matrix, in whole bytes, whose columns are neighbours."""
    is_whole = (gemv.column.extent * gemv.depth.extent).bounds[1] <= load.detail.elements.bounds[0]
    is_along_columns = advances_along(offset_of(load), gemv.column) and load.depends_on(gemv.depth)
    return is_whole and is_along_columns and load.dtype.bits >= 8


class _Packer:
    """Collects the new list of jobs, with each copy right before its first reader."""

    def __init__(self, function: Function, options: Options) -> None:
        self.jobs: list[Job] = []
        self._target, self._storage = options.target, function.storage
        self._weights = function.fixed_tensors() - function.shared_weights(options.shared)
        self._copies: dict[Scalar, Tensor] = {}

    def repacked(self, right: Scalar, gemm: Contraction, turned: set[Scalar], origin: str) -> Scalar:
        panels, load = self._target.weight_panels, right.unwidened
        if panels and (gemm.operand_type is DType.F32) == self._target.is_serial:
            along, across = (gemm.depth, gemm.column)[:: 1 if panels[0] == "depth" else -1]
            if self._is_weight(load, gemm) and along.extent % panels[1] is ZERO:
                return self._in_panels(load, along, across, expr(panels[1]), origin)
        if self._target.is_serial:
            return right
        for load in (x for x in right.find("load") if x in turned - right.guarded_loads() and self._is_weight(x, gemm)):
            right = right.replace(load, self._in_panels(load, gemm.depth, gemm.column, gemm.depth.extent, origin))
        return right

    def _is_weight(self, load: Scalar, gemm: Contraction) -> bool:
        own = (gemm.column + gemm.depth).symbols
        is_static = load.symbols <= own and all(symbol.extent and symbol.extent.constant for symbol in own)
        return load.op == "load" and load.detail in self._weights and is_static

    def _in_panels(self, load: Scalar, along: Expr, across: Expr, width: Expr, origin: str) -> Scalar:
        if load not in self._copies:
            shape = (along.extent // width, across.extent, width)
            panel, line, position = axes(shape)
            body = load.substitute(binding([along, across], [panel * width + position, line]))
            copy = self._copies[load] = Tensor(shape, load.dtype, body, origin)
            self._storage[copy] = self._storage[load.detail]
            self.jobs.append(Job(plain_map(copy), copy, (origin,)))
        return self._copies[load].load([along // width, across, along % width])
