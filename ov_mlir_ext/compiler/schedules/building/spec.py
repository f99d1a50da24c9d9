"""Prepares a job for scheduling. Its tensors become numbered flat buffers, so equal layers get equal specs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import Argument, Attention, Computation, Job, substituted, with_scalars
from ov_mlir_ext.compiler.ir.scalar import Scalar, node, resize
from ov_mlir_ext.compiler.schedules.building.algebra import cheaper
from ov_mlir_ext.compiler.schedules.building.size_names import SizeNames
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding, flatten
from ov_mlir_ext.program.symbolic import Expr, variable


@dataclass(frozen=True)
class KernelSpec:
    """All that a schedule is told, and so the key under which its kernel is cached.

    `sizes` is the number of run-time sizes, which formulas know as `size_argument(n)`. A kernel with
    `watched` takes notes of f16's range: for the operands that it rounds, and for each output that is True there.
    A phase of a chain has `settled`, which is True for the inputs that no phase writes.
    """

    computation: Computation
    inputs: tuple[DType, ...]
    output: DType
    output_is_unsigned: bool
    sizes: int
    only_if: Expr
    variant: int = 0  # see `Builder.choose`
    more_outputs: tuple[DType, ...] = ()
    case: int | None = None  # see `Builder.case_among`. None if the job must be one kernel.
    watched: tuple[bool, ...] = ()
    settled: tuple[bool, ...] | None = None
    is_exact: bool = False  # a later kernel may make an index of its result
    may_draft: bool = False  # see `Builder.drafts`


def bind_arguments(
    job: Job, storage: Mapping[Tensor, DType], is_unsigned: bool
) -> tuple[KernelSpec, list[Tensor], tuple[Expr, ...]]:
    """The spec, the tensor for each of its inputs, and the value of each of its sizes."""
    positions: dict[Tensor, int] = {}
    renamed: list[Scalar] = []

    def bind(scalar: Scalar) -> Scalar:
        if scalar.bound:
            (old,) = scalar.bound
            new = variable(f"inner{len(renamed)}", old.extent)
            renamed.append(scalar)
            *outside, inside = scalar.operands
            indices = [index.substitute({old.symbol: new}) for index in scalar.indices]
            return scalar.with_parts([*outside, inside.substitute({old.symbol: new})], indices)
        if scalar.op != "load":
            return cheaper(scalar)
        tensor: Tensor = scalar.detail
        argument = Argument(positions.setdefault(tensor, len(positions)), _addressable(storage[tensor]))
        offset = flatten(scalar.indices, tensor.shape)
        if storage[tensor] is DType.I4:
            word = node("load", DType.I32, indices=[offset // 8], detail=argument)
            return node("field", DType.I32, [word], [offset % 8])
        load = node("load", argument.dtype, indices=[offset], detail=argument)
        return load if tensor.dtype.is_float or tensor.dtype is DType.I4 else resize(load, tensor.dtype)

    done: dict[Scalar, Scalar] = {}
    computation = with_scalars(_with_plain_lookups(job.computation), lambda value: value.rewrite(bind, done))
    names = SizeNames([extent for tensor in (*job.results, *positions) for extent in tensor.shape])
    if job.depends_on_sizes:
        computation = with_scalars(computation, lambda value: value, names)
        named: dict[Scalar, Scalar] = {}

        def rename(scalar: Scalar) -> Scalar:
            return scalar.with_parts(scalar.operands, [*map(names, scalar.indices)]) if scalar.indices else scalar

        computation = with_scalars(computation, lambda value: value.rewrite(rename, named))
    inputs, output = tuple(_addressable(storage[tensor]) for tensor in positions), _addressable(storage[job.result])
    only_if, more = names(job.only_if), tuple(_addressable(storage[tensor]) for tensor in job.more_results)
    return (
        KernelSpec(computation, inputs, output, is_unsigned, len(names.sizes), only_if, more_outputs=more),
        list(positions),
        (*names.sizes,),
    )


def _with_plain_lookups(kernel: Computation) -> Computation:
    """Names the variables of paged attention alike in every layer."""
    if not isinstance(kernel, Attention) or kernel.sequences is None:
        return kernel
    old = kernel.sequences.variables
    return substituted(kernel, binding(old, [variable(f"looked_up{n}", x.extent) for n, x in enumerate(old)]))


def _addressable(dtype: DType) -> DType:
    return {DType.BOOL: DType.I8, DType.I4: DType.I32}.get(dtype, dtype)
