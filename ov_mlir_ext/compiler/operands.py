"""Chooses the type of each kernel's matrix operands, and has them stored in that type."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from functools import partial

from ov_mlir_ext._dtypes import DType
from ov_mlir_ext._shapes import axes
from ov_mlir_ext._symbolic import ONE, Expr, expr
from ov_mlir_ext.compiler.graph import Tensor
from ov_mlir_ext.compiler.kernels import FEW_ROWS, Attention, Choice, Computation, Contraction, Job, Map, RowReduction
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.outline import plain_map
from ov_mlir_ext.compiler.scalar import Scalar, choose
from ov_mlir_ext.compiler.targets import Tiling

# With fewer rows than this, a kernel reads its other operand about once, so converting it first only adds a pass.
_FEWEST_ROWS_WORTH_A_COPY = 256
_NARROW_TYPES = {"f16": DType.F16, "bf16": DType.BF16}


def narrow_operands(
    jobs: list[Job],
    storage: dict[Tensor, DType],
    ports: Collection[Tensor],
    fixed: Collection[Tensor],
    kept: Collection[Tensor],
    options: Options,
) -> list[Job]:
    """Updates `storage`. Only matrix operands are narrowed: masks and residual streams keep their range.

    `ports` can't change their type, so they get a narrow copy, which for a constant is made just once.
    The weights in `kept` get none.
    """
    result: list[Job] = []
    tilings = options.target.matrix_tilings
    copies: dict[tuple[Tensor, DType, Expr], Tensor] = {}
    joined: set[Tensor] = set()

    def narrowed(operand: Scalar, dtype: DType, reuse: float, job: Job, only_if: Expr) -> Scalar:
        load = operand.unwidened
        if load.op != "load" or storage[load.detail] is dtype:
            return operand
        source: Tensor = load.detail
        if source not in ports and storage[source] is DType.F32:
            storage[source] = dtype
            return operand
        if source in kept or (source not in fixed and reuse < _FEWEST_ROWS_WORTH_A_COPY):
            return operand
        key = (source, dtype, ONE if source in fixed else only_if)
        if key not in copies:
            copy = copies[key] = source.copy()
            storage[copy] = dtype
            result.append(Job(plain_map(copy), copy, job.origins[:1], only_if=key[2]))
        return copies[key].element(load.indices) if copies[key] in joined else copies[key].load(load.indices)

    def visit(own: Computation, job: Job, only_if: Expr) -> Computation:
        narrow = partial(narrowed, job=job, only_if=only_if)
        if isinstance(own, Choice):
            return dataclasses.replace(own, then=visit(own.then, job, only_if * own.condition))
        if isinstance(own, Contraction):
            dtype = _operand_type([own.left, *own.rights], options, tilings.contraction)
            if dtype is not DType.F32:
                reuse = own.column.extent.bounds[1] if own.row.extent.bounds[1] > FEW_ROWS else 0
                left = narrow(own.left, dtype, reuse)
                rights = tuple(narrow(right, dtype, own.row.extent.bounds[1]) for right in own.rights)
                return dataclasses.replace(own, left=left, rights=rights, operand_type=dtype)
        elif isinstance(own, Attention):
            dtype = _operand_type([own.query, own.key, own.value], options, tilings.attention)
            if dtype is not DType.F32:
                reuse = 0 if own.split else own.row.extent.bounds[1]
                before = len(result)
                key, value = (narrow(operand, dtype, reuse) for operand in (own.key, own.value))
                if only_if is not ONE and len(result) == before + 2 and (both := _as_one(*result[before:])):
                    joined.update(copy.result for copy in result[before:])
                    result[before:], storage[both.result] = [both], dtype
                    key, value = (x.detail.element(x.indices) for x in (key, value))
                is_read_once = own.query.unwidened.op != "load" or own.query.unwidened.detail in ports
                query = own.query if is_read_once else narrow(own.query, dtype, 1)
                return dataclasses.replace(own, query=query, key=key, value=value, operand_type=dtype)
        return own

    for job in jobs:
        narrowed_job = dataclasses.replace(job, computation=visit(job.computation, job, job.only_if))
        result.append(narrowed_job)
    if options.precision in _NARROW_TYPES and not options.activation_scale:
        _narrow_projections(result, storage, ports, fixed, _NARROW_TYPES[options.precision])
    return result


def _as_one(first: Job, second: Job) -> Job | None:
    """Two copies in one launch, for where most calls need neither. They become views of its result."""
    a, b = first.result, second.result
    if a.shape != b.shape or a.dtype is not b.dtype or first.only_if is not second.only_if:
        return None
    *outer, side, last = axes(shape := (*a.shape[:-1], expr(2), a.shape[-1]))
    both = Tensor(shape, a.dtype, choose(side, b.element([*outer, last]), a.element([*outer, last])), a.origin)
    for n, copy in enumerate((a, b)):
        copy.redefine(both.load([*copy.axes[:-1], expr(n), copy.axes[-1]]))
    return Job(plain_map(both), both, first.origins, first.only_if)


def _narrow_projections(
    jobs: list[Job], storage: dict[Tensor, DType], ports: Collection[Tensor], fixed: Collection[Tensor], narrow: DType
) -> None:
    """A plain projection that becomes an operand after one more kernel, such as a key before its norm."""
    feeds_an_operand = {
        source
        for job in jobs
        if storage[job.result] is narrow and isinstance(job.computation, Map | RowReduction)
        for source in job.sources
    }
    for job in jobs:
        own = job.computation
        if isinstance(own, Contraction) and job.result in feeds_an_operand and job.result not in ports:
            values = (store.value for part in own.ranges for store in part.stores)
            is_plain = all(load.detail in fixed for value in values for load in value.find("load"))
            if is_plain and own.operand_type is narrow and storage[job.result] is DType.F32:
                storage[job.result] = narrow


def _operand_type(operands: list[Scalar], options: Options, tilings: tuple[Tiling, ...]) -> DType:
    declared = {operand.unwidened.dtype for operand in operands}
    if options.precision == "f32" or not tilings:
        return DType.F32
    if len(declared) == 1 and declared <= set(options.target.matrix_types):
        return declared.pop()
    allowed = _NARROW_TYPES.get(options.precision or "", DType.F32)
    return allowed if allowed in options.target.matrix_types else DType.F32
