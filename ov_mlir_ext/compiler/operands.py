"""Chooses the type of each kernel's matrix operands, and has them stored in that type."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from ov_mlir_ext._dtypes import DType
from ov_mlir_ext.compiler.graph import Tensor
from ov_mlir_ext.compiler.kernels import Attention, Contraction, Job, Map, RowReduction
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.outline import plain_map
from ov_mlir_ext.compiler.scalar import Scalar
from ov_mlir_ext.compiler.targets import Tiling

# With fewer rows than this, a kernel reads its other operand about once, so converting it first only adds a pass.
_FEWEST_ROWS_WORTH_A_COPY = 256


def narrow_operands(
    jobs: list[Job],
    storage: dict[Tensor, DType],
    ports: Collection[Tensor],
    fixed: Collection[Tensor],
    options: Options,
) -> list[Job]:
    """Updates `storage`. Only matrix operands are narrowed: masks and residual streams keep their range.

    `ports` can't change their type, so they get a narrow copy, which for a constant is made just once.
    """
    result: list[Job] = []
    tilings = options.target.matrix_tilings
    copies: dict[tuple[Tensor, DType], Tensor] = {}

    def narrowed(operand: Scalar, dtype: DType, reuse: float) -> Scalar:
        load = operand.unwidened
        if load.op != "load" or storage[load.detail] is dtype:
            return operand
        source: Tensor = load.detail
        if source not in ports and storage[source] is DType.F32:
            storage[source] = dtype
            return operand
        if source not in fixed and reuse < _FEWEST_ROWS_WORTH_A_COPY:
            return operand
        if (source, dtype) not in copies:
            copy = copies[source, dtype] = source.copy()
            storage[copy] = dtype
            result.append(Job(plain_map(copy), copy, job.origins[:1]))
        return copies[source, dtype].load(load.indices)

    for job in jobs:
        own = job.computation
        if isinstance(own, Contraction):
            dtype = _operand_type([own.left, own.right], options, tilings.contraction)
            if dtype is not DType.F32:
                left = narrowed(own.left, dtype, own.column.extent.bounds[1])
                right = narrowed(own.right, dtype, own.row.extent.bounds[1])
                own = dataclasses.replace(own, left=left, right=right, operand_type=dtype)
        elif isinstance(own, Attention):
            dtype = _operand_type([own.query, own.key, own.value], options, tilings.attention)
            if dtype is not DType.F32:
                key, value = (narrowed(operand, dtype, own.row.extent.bounds[1]) for operand in (own.key, own.value))
                is_read_once = own.query.unwidened.op != "load" or own.query.unwidened.detail in ports
                query = own.query if is_read_once else narrowed(own.query, dtype, 1)
                own = dataclasses.replace(own, query=query, key=key, value=value, operand_type=dtype)
        result.append(dataclasses.replace(job, computation=own))
    if options.precision == "f16":
        _narrow_projections(result, storage, ports, fixed)
    return result


def _narrow_projections(
    jobs: list[Job], storage: dict[Tensor, DType], ports: Collection[Tensor], fixed: Collection[Tensor]
) -> None:
    """A plain projection that becomes an operand after one more kernel, such as a key before its norm."""
    feeds_an_operand = {
        source
        for job in jobs
        if storage[job.result] is DType.F16 and isinstance(job.computation, Map | RowReduction)
        for source in job.sources
    }
    for job in jobs:
        own = job.computation
        if isinstance(own, Contraction) and job.result in feeds_an_operand and job.result not in ports:
            is_plain = all(load.detail in fixed for part in own.ranges for load in part.store.value.find("load"))
            if is_plain and own.operand_type is DType.F16 and storage[job.result] is DType.F32:
                storage[job.result] = DType.F16


def _operand_type(operands: list[Scalar], options: Options, tilings: tuple[Tiling, ...]) -> DType:
    declared = {operand.unwidened.dtype for operand in operands}
    if options.precision == "f32" or not tilings:
        return DType.F32
    if len(declared) == 1 and declared <= set(options.target.matrix_types):
        return declared.pop()
    return DType.F16 if options.precision == "f16" and DType.F16 in options.target.matrix_types else DType.F32
