"""Rules for the `tensor` dialect. These ops move data, so each becomes index arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ov_mlir_ext.compiler import mlir
from ov_mlir_ext.compiler.ir import scalar
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.scalar import Scalar, choose
from ov_mlir_ext.compiler.mlir import Operation, ir
from ov_mlir_ext.compiler.read.reader import Reader, reads
from ov_mlir_ext.compiler.read.scalars import dtype_of, origin_of, refuse
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import Indices, Shape, flatten, reshape_indices
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, equal, expr, less, maximum, product, total

# A kernel takes a limited number of buffers, so longer concatenations become trees that fusion can cut.
_WIDEST_CONCAT = 8


def _result_shape(reader: Reader, operation: Operation, dynamic: Sequence[mlir.Value] = ()) -> Shape:
    shape = reader.mixed(operation, operation.results[0].type.shape, list(dynamic))
    return _valid_shape(reader, operation, shape)


def _valid_shape(reader: Reader, operation: Operation, shape: Shape) -> Shape:
    for extent in shape:
        reader.require(less(-1, extent), operation, "a size is negative")
    return shape


@reads("tensor.empty")
def _empty(reader: Reader, operation: Operation) -> Tensor:
    dtype = dtype_of(operation.results[0].type, operation)
    shape = _result_shape(reader, operation, operation.operands)
    result = reader.define(operation, shape, lambda _: scalar.constant(0, dtype))
    reader.uninitialised.add(result)
    return result


@reads("tensor.splat")
def _splat(reader: Reader, operation: Operation) -> Tensor:
    value, *sizes = operation.operands
    return reader.define(operation, _result_shape(reader, operation, sizes), lambda _: reader.scalar(value))


@reads("arith.constant")
def _constant(reader: Reader, operation: Operation) -> Tensor:
    dense, shape = operation.attributes["value"], _result_shape(reader, operation)
    dtype = dtype_of(operation.results[0].type, operation)
    if not isinstance(dense, ir.DenseElementsAttr):
        raise refuse(operation, "only dense constants are supported")
    if dense.is_splat or ZERO in shape:
        result = reader.define(operation, shape, lambda _: scalar.constant(dense.get_splat_value().value, dtype))
    elif dtype in (DType.BF16, DType.I4):
        raise refuse(operation, f"a {dtype.value} constant must be an argument, unless it is a splat")
    else:
        result = Tensor(shape, dtype, origin=origin_of(operation), data=bytes(memoryview(dense)))
    if len(shape) == 1 and dtype in (DType.INDEX, DType.I64, DType.I32) and len(dense) <= 64:
        reader.size_lists[result] = tuple(expr(dense[n]) for n in range(len(dense)))
    return result


def _pick(position: Expr, first: int, elements: Sequence[Scalar]) -> Scalar:
    if len(elements) == 1:
        return elements[0]
    half = len(elements) // 2
    low, high = _pick(position, first, elements[:half]), _pick(position, first + half, elements[half:])
    return choose(less(position, first + half), low, high)


@reads("tensor.from_elements")
def _from_elements(reader: Reader, operation: Operation) -> Tensor:
    shape, elements = _result_shape(reader, operation), [reader.scalar(value) for value in operation.operands]
    result = reader.define(operation, shape, lambda at: _pick(flatten(at, shape), 0, elements))
    sizes = tuple(found for found in map(reader.meaning, operation.operands) if isinstance(found, Expr))
    if len(sizes) == len(elements):
        reader.size_lists[result] = sizes
    return result


@reads("tensor.generate")
def _generate(reader: Reader, operation: Operation) -> Tensor:
    shape = _result_shape(reader, operation, operation.operands)
    return reader.define(operation, shape, lambda at: reader.read_region(mlir.body(operation), at, at)[0])


def _reshaped(reader: Reader, operation: Operation, shape: Shape) -> Tensor:
    source = reader.tensor(operation.operands[0])
    reader.require(equal(product(shape), source.elements), operation, "a reshape changes the number of elements")
    _valid_shape(reader, operation, shape)
    return reader.define(operation, shape, lambda at: source.load(reshape_indices(at, shape, source.shape)))


@reads("tensor.reshape")
def _reshape(reader: Reader, operation: Operation) -> Tensor:
    sizes = reader.tensor(operation.operands[1])
    if sizes not in reader.size_lists:
        raise refuse(operation, "the shape must be a constant, or tensor.from_elements of index values")
    return _reshaped(reader, operation, reader.size_lists[sizes])


@reads("tensor.expand_shape")
def _expand_shape(reader: Reader, operation: Operation) -> Tensor:
    static = list(operation.attributes["static_output_shape"])
    return _reshaped(reader, operation, reader.mixed(operation, static, list(operation.operands)[1:]))


@reads("tensor.collapse_shape")
def _collapse_shape(reader: Reader, operation: Operation) -> Tensor:
    shape, groups = reader.tensor(operation.operands[0]).shape, operation.attributes["reassociation"]
    return _reshaped(reader, operation, tuple(product(shape[axis.value] for axis in group) for group in groups))


@reads("tensor.cast")
def _cast(reader: Reader, operation: Operation) -> Tensor:
    source, declared = reader.tensor(operation.operands[0]), operation.results[0].type.shape
    shape = tuple(extent if n < 0 else expr(n) for extent, n in zip(source.shape, declared, strict=True))
    for extent, wanted in zip(source.shape, shape, strict=True):
        reader.require(equal(extent, wanted), operation, f"a dimension must be {wanted}")
    return source if shape == source.shape else reader.define(operation, shape, source.load)


def slice_limits(reader: Reader, operation: Operation, dynamic: list[mlir.Value]) -> list[Shape]:
    """A slice's offsets, sizes and strides."""
    names = ("static_offsets", "static_sizes", "static_strides")
    return [reader.mixed(operation, list(operation.attributes[name]), dynamic) for name in names]


def _window(
    reader: Reader, operation: Operation, whole: Tensor, dynamic: list[mlir.Value]
) -> tuple[Shape, Shape, Shape]:
    """A slice's offsets, sizes and strides, checked against the tensor that it lies in."""
    offsets, sizes, strides = slice_limits(reader, operation, dynamic)
    for offset, count, stride, extent in zip(
        offsets, _valid_shape(reader, operation, sizes), strides, whole.shape, strict=True
    ):
        inside = less(-1, offset) * less(0, stride) * less(offset + (count - 1) * stride, extent)
        reader.require(maximum(inside, equal(count, 0)), operation, "a slice leaves its tensor")
    return offsets, sizes, strides


def _kept_axes(sizes: Shape, declared: Sequence[int]) -> list[int]:
    """The axes of a slice that its type keeps. A slice's type may leave out dimensions of size 1."""
    kept: list[int] = []
    for axis, extent in enumerate(sizes):
        may_drop = axis - len(kept) < len(sizes) - len(declared)
        if not (may_drop and extent is ONE and (len(kept) == len(declared) or declared[len(kept)] != 1)):
            kept.append(axis)
    return kept


@reads("tensor.extract_slice")
def _extract_slice(reader: Reader, operation: Operation) -> Tensor:
    source = reader.tensor(operation.operands[0])
    offsets, sizes, strides = _window(reader, operation, source, list(operation.operands)[1:])
    kept = _kept_axes(sizes, operation.results[0].type.shape)

    def element(at: Indices) -> Scalar:
        steps = dict(zip(kept, at, strict=True))
        return source.load([offsets[n] + steps.get(n, ZERO) * strides[n] for n in range(len(sizes))])

    return reader.define(operation, [sizes[axis] for axis in kept], element)


def _inside(at: Indices, shape: Shape) -> Expr:
    return product(less(-1, index) * less(index, extent) for index, extent in zip(at, shape, strict=True))


@reads("tensor.insert_slice")
def _insert_slice(reader: Reader, operation: Operation) -> Tensor:
    part, whole = (reader.tensor(value) for value in list(operation.operands)[:2])
    offsets, sizes, strides = _window(reader, operation, whole, list(operation.operands)[2:])
    kept = _kept_axes(sizes, operation.operands[0].type.shape)
    for axis, extent in zip(kept, part.shape, strict=True):
        reader.require(equal(sizes[axis], extent), operation, "a slice differs in size from the tensor put there")

    def element(at: Indices) -> Scalar:
        shifted = [(index - offset, stride) for index, offset, stride in zip(at, offsets, strides, strict=True)]
        steps = tuple(index // stride for index, stride in shifted)
        hit = _inside(steps, sizes) * product(equal(index % stride, 0) for index, stride in shifted)
        return choose(hit, part.load([steps[axis] for axis in kept]), whole.load(at))

    return reader.define(operation, whole.shape, element)


@reads("tensor.pad")
def _pad(reader: Reader, operation: Operation) -> Tensor:
    source, dynamic = reader.tensor(operation.operands[0]), list(operation.operands)[1:]
    low, high = (reader.mixed(operation, list(operation.attributes[n]), dynamic) for n in ("static_low", "static_high"))
    shape = tuple(total(parts) for parts in zip(low, source.shape, high, strict=True))

    def element(at: Indices) -> Scalar:
        shifted = tuple(index - before for index, before in zip(at, low, strict=True))
        (padding,) = reader.read_region(mlir.body(operation), at, at)
        return choose(_inside(shifted, source.shape), source.load(shifted), padding)

    return reader.define(operation, _valid_shape(reader, operation, shape), element)


def _joined(parts: Sequence[Tensor], axis: int, at: Indices) -> Scalar:
    first, *rest = parts
    if not rest:
        return first.load(at)
    later = (*at[:axis], at[axis] - first.shape[axis], *at[axis + 1 :])
    return choose(less(at[axis], first.shape[axis]), first.load(at), _joined(rest, axis, later))


@reads("tensor.concat")
def _concat(reader: Reader, operation: Operation) -> Tensor:
    axis, parts = int(operation.attributes["dim"].value), [reader.tensor(value) for value in operation.operands]
    common = [min(extents, key=lambda e: e.constant is None) for extents in zip(*(p.shape for p in parts), strict=True)]
    for part in parts:
        for n in set(range(len(common))) - {axis}:
            reader.require(equal(part.shape[n], common[n]), operation, "the parts of a concatenation differ in size")

    def join(parts: Sequence[Tensor]) -> Tensor:
        if len(parts) > _WIDEST_CONCAT:
            parts = [join(parts[n : n + _WIDEST_CONCAT]) for n in range(0, len(parts), _WIDEST_CONCAT)]
            # Each part's offset is a sum of the sizes before it, so one kernel for all would grow quadratically.
            for part in parts:
                part.is_kept = len(part.shape[axis].symbols) >= _WIDEST_CONCAT
            return join(parts)
        shape = [*common[:axis], total(part.shape[axis] for part in parts), *common[axis + 1 :]]
        return reader.define(operation, shape, partial(_joined, parts, axis))

    result = join([part for part in parts if part.shape[axis] is not ZERO] or parts)
    result.concat_of = (tuple(parts), axis)
    return result
