"""Replaces a computation's tensors with numbered flat buffers, which makes equal layers equal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ov_mlir_ext._dtypes import DType
from ov_mlir_ext._shapes import flatten
from ov_mlir_ext._symbolic import Symbol, variable
from ov_mlir_ext.compiler.algebra import cheaper
from ov_mlir_ext.compiler.graph import Tensor
from ov_mlir_ext.compiler.kernels import Argument, Computation, Job, with_scalars
from ov_mlir_ext.compiler.scalar import Scalar, arithmetic, constant, index_value, node, resize


@dataclass(frozen=True)
class Request:
    """All that a schedule is told. `sizes` is the layout of the sizes buffer."""

    computation: Computation
    inputs: tuple[DType, ...]
    output: DType
    output_is_unsigned: bool
    sizes: tuple[Symbol, ...]


def bind_arguments(
    job: Job, storage: Mapping[Tensor, DType], is_unsigned: bool, sizes: tuple[Symbol, ...]
) -> tuple[Request, list[Tensor]]:
    """The request, and the tensor for each of its inputs."""
    positions: dict[Tensor, int] = {}
    renamed: list[Scalar] = []

    def bind(scalar: Scalar) -> Scalar:
        if scalar.bound:
            (old,) = scalar.bound
            new = variable(f"inner{len(renamed)}", old.extent)
            renamed.append(scalar)
            *outside, inside = scalar.operands
            return scalar.with_parts([*outside, inside.substitute({old.symbol: new})], [new])
        if scalar.op != "load":
            return cheaper(scalar)
        tensor: Tensor = scalar.detail
        argument = Argument(positions.setdefault(tensor, len(positions)), _addressable(storage[tensor]))
        offset = flatten(scalar.indices, tensor.shape)
        if storage[tensor] is DType.I4:
            word = node("load", DType.I32, indices=[offset // 8], detail=argument)
            shifted = arithmetic("arith.shrui", word, index_value(offset % 8 * 4, DType.I32))
            return arithmetic("arith.andi", shifted, constant(15, DType.I32))
        load = node("load", argument.dtype, indices=[offset], detail=argument)
        return load if tensor.dtype.is_float or tensor.dtype is DType.I4 else resize(load, tensor.dtype)

    done: dict[Scalar, Scalar] = {}
    computation = with_scalars(job.computation, lambda value: value.rewrite(bind, done))
    inputs = tuple(_addressable(storage[tensor]) for tensor in positions)
    return Request(computation, inputs, _addressable(storage[job.result]), is_unsigned, sizes), list(positions)


def _addressable(dtype: DType) -> DType:
    return {DType.BOOL: DType.I8, DType.I4: DType.I32}.get(dtype, dtype)
