"""Repacks a GEMM's weights at load time, into the order in which the target reads them.

    weights[column, depth]    becomes    packed[column // width, depth, column % width]

The CPU target has such panels along the columns, and the Intel targets along the depth. Others need none, but a GEMV
reads along the depth. So weights that lie as [depth, column], as in most ONNX files, are transposed, and so is each
matrix of a stack of experts.
"""

from __future__ import annotations

import dataclasses
from functools import partial, reduce

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Contraction, Job, Map, Store, plain_map
from ov_mlir_ext.compiler.ir.runs import advances_along
from ov_mlir_ext.compiler.ir.scalar import Scalar, arithmetic, constant, node
from ov_mlir_ext.compiler.ir.views import offset_of
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import Indices, axes, binding, flatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, expr, product, variable

_NIBBLES = 8  # in a word


def pack_weights(function: Function, options: Options) -> None:
    packer = _Packer(function, options)
    for job in function.jobs:
        if isinstance(gemm := job.computation, Contraction):
            rights = tuple(packer.repacked(right, gemm, job.origins[0]) for right in gemm.rights)
            gemm = dataclasses.replace(gemm, rights=rights)
        packer.jobs.append(dataclasses.replace(job, computation=gemm))
    function.jobs = packer.jobs


class _Packer:
    """Collects the new list of jobs, with each copy right before its first reader."""

    def __init__(self, function: Function, options: Options) -> None:
        self.jobs: list[Job] = []
        self._options, self._storage = options, function.storage
        self._weights = function.fixed_tensors() - function.shared_weights(options.shared)
        self._copies: dict[Scalar, Tensor] = {}
        gemms = (job.computation for job in function.jobs if isinstance(job.computation, Contraction))
        # All GEMMs of these weights take the same copy.
        self._to_transpose = {
            _in_a_stack(load, matrix)
            for gemm in gemms
            for right in gemm.rights
            for load, matrix in self._loads_of_weights(right, gemm)
            if self._lies_across(load, matrix, gemm)
        }

    def repacked(self, right: Scalar, gemm: Contraction, origin: str) -> Scalar:
        target, loads = self._options.target, self._loads_of_weights(right, gemm)
        panels, whole = target.weight_panels, right.unwidened
        if panels and (gemm.operand_type is DType.F32) == target.is_serial and gemm.batch.extent is ONE:
            along, across = (gemm.depth, gemm.column)[:: 1 if panels[0] == "depth" else -1]
            if (whole, ZERO) in loads and along.extent % panels[1] is ZERO:
                return self._in_panels(whole, along, across, expr(panels[1]), origin)
        for load, matrix in loads:
            if (stacked := _in_a_stack(load, matrix)) in self._to_transpose:
                variables = [variable("matrix", matrix.extent), gemm.column, gemm.depth]
                shape = tuple(index.extent for index in variables)
                copy = self._copy(stacked, shape, variables, axes(shape), origin)
                right = right.replace(load, copy.load([matrix, gemm.column, gemm.depth]))
        return right

    def _loads_of_weights(self, right: Scalar, gemm: Contraction) -> list[tuple[Scalar, Expr]]:
        """The loads that can be copied, each with the variable that picks its matrix from a stack, or else 0."""
        let = gemm.lookup_in(right)
        matrix, element = (let.indices[0], let.operands[1]) if let else (ZERO, right)
        own, guarded = (matrix + gemm.column + gemm.depth).symbols, element.guarded_loads()
        if not all(symbol.extent and symbol.extent.constant for symbol in own):
            return []
        loads = (x for x in element.find("load") if x.detail in self._weights and x.symbols <= own and x not in guarded)
        return [(load, matrix if load.depends_on(matrix) else ZERO) for load in loads]

    def _lies_across(self, load: Scalar, matrix: Expr, gemm: Contraction) -> bool:
        """Whether the load reads whole matrices, in an order that doesn't suit the kernel."""
        offset, count = offset_of(load), product(index.extent for index in (matrix, gemm.column, gemm.depth))
        if count.bounds[1] > load.detail.elements.bounds[0] or not load.depends_on(gemm.depth):
            return False
        if load.dtype is DType.I4 and (self._options.inside_plugin or gemm.depth.extent % _NIBBLES is not ZERO):
            return False
        wants_the_depth = gemm.is_gemv and not self._options.target.is_serial
        return not advances_along(offset, gemm.depth) and (wants_the_depth or not advances_along(offset, gemm.column))

    def _in_panels(self, load: Scalar, along: Expr, across: Expr, width: Expr, origin: str) -> Scalar:
        shape = (along.extent // width, across.extent, width)
        panel, line, position = axes(shape)
        copy = self._copy(load, shape, [along, across], (panel * width + position, line), origin)
        return copy.load([along // width, across, along % width])

    def _copy(self, load: Scalar, shape: Indices, variables: list[Expr], values: Indices, origin: str) -> Tensor:
        """The tensor that has the load's element for these values of its variables."""
        body = load.substitute(binding(variables, values))
        if body not in self._copies:
            copy = self._copies[body] = Tensor(shape, load.dtype, body, origin)
            self._storage[copy] = self._storage[load.detail]
            self.jobs.append(
                Job(_in_words(copy) if self._storage[copy] is DType.I4 else plain_map(copy), copy, (origin,))
            )
        return self._copies[body]


def _in_a_stack(load: Scalar, matrix: Expr) -> Scalar:
    """The load with a variable for its matrix that all GEMMs share. Each lookup has one of its own."""
    return load.substitute(binding([matrix], [variable("matrix", matrix.extent)]))


def _in_words(copy: Tensor) -> Map:
    """The kernel that writes 4-bit values, a whole word at a time."""
    shape = (*copy.shape[:-1], copy.shape[-1] // _NIBBLES)
    *outer, word = axes(shape)
    nibbles = (node("nibble", DType.I32, [copy.element([*outer, word * _NIBBLES + n])]) for n in range(_NIBBLES))
    placed = (arithmetic("arith.shli", nibble, constant(4 * n, DType.I32)) for n, nibble in enumerate(nibbles))
    return Map(shape, Store(reduce(partial(arithmetic, "arith.ori"), placed), flatten(axes(shape), shape)))
