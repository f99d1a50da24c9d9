"""Rules for the ops that compute: `linalg.generic`, `linalg.softmax`, and our attention op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ov_mlir_ext.compiler import mlir
from ov_mlir_ext.compiler.ir import graph, scalar
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.scalar import PRODUCT, Scalar, arithmetic
from ov_mlir_ext.compiler.mlir import Operation, ir
from ov_mlir_ext.compiler.read.reader import Reader, reads
from ov_mlir_ext.compiler.read.scalars import affine_value, dtype_of, refuse
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import (
    LARGEST_HEAD,
    Indices,
    Shape,
    axes,
    binding,
    broadcast_index,
    broadcasts_to,
    unflatten,
)
from ov_mlir_ext.program.symbolic import ZERO, Expr, equal, less, maximum, product

ATTENTION = "ov_mlir_ext.attention"


def _reduce(combiner: str, element: Scalar, over: Expr, dtype: DType) -> Scalar:
    if over is ZERO:
        return element
    if over.extent is ZERO:
        return scalar.identity_of(combiner, dtype)
    return scalar.node("reduce", dtype, [element], [over], combiner)


def _loop_extents(reader: Reader, operation: Operation, maps: Sequence[Any], first_output: int) -> Shape:
    extents: dict[int, Expr] = {}
    pairs = list(zip(operation.operands, maps, strict=True))
    for value, affine_map in pairs[first_output:] + pairs[:first_output]:
        for axis, result in enumerate(affine_map.results):
            if isinstance(result, ir.AffineDimExpr):
                extent = reader.tensor(value).shape[axis]
                known = extents.setdefault(result.position, extent)
                reader.require(equal(known, extent), operation, "the operands of an operation differ in size")
    return tuple(extents[n] for n in range(maps[0].n_dims))


def _operand_element(
    reader: Reader, operation: Operation, value: mlir.Value, affine_map: Any, loops: Indices
) -> Scalar:
    if not isinstance(value.type, ir.RankedTensorType):
        return reader.scalar(value)
    tensor, indices = reader.tensor(value), []
    for result, extent in zip(affine_map.results, tensor.shape, strict=True):
        index = affine_value(result, loops)
        if not isinstance(result, ir.AffineDimExpr):
            last = affine_value(result, [loop.extent - 1 for loop in loops])
            no_loops = equal(product(loop.extent for loop in loops), 0)
            reader.require(maximum(less(last, extent), no_loops), operation, "an indexing map leaves its tensor")
            index = reader.clamped(index, extent, operation)
        indices.append(index)
    is_uniform = tensor.body is not None and tensor.body.op == "constant"
    return tensor.element(indices) if is_uniform else tensor.load(indices)


@reads("linalg.generic")
def _generic(reader: Reader, operation: Operation) -> list[Tensor]:
    maps = [attribute.value for attribute in operation.attributes["indexing_maps"]]
    first_output = len(maps) - len(operation.results)
    extents = _loop_extents(reader, operation, maps, first_output)
    return [_generic_result(reader, operation, maps, extents, n) for n in range(first_output, len(maps))]


def _generic_result(reader: Reader, operation: Operation, maps: Sequence[Any], extents: Shape, position: int) -> Tensor:
    first_output, init = len(maps) - len(operation.results), reader.tensor(operation.operands[position])
    if ZERO in init.shape:
        return init
    loops: dict[int, Expr] = {}
    for result, index in zip(maps[position].results, axes(init.shape), strict=True):
        if isinstance(result, ir.AffineDimExpr) and result.position not in loops:
            loops[result.position] = index
        elif index is not ZERO:
            raise refuse(operation, "a result must be indexed by distinct loops")
    reduced = [n for n in range(len(extents)) if n not in loops]
    over = reader.fresh_variable(product(extents[n] for n in reduced))
    if over.extent is ZERO:
        return init
    loops.update(zip(reduced, unflatten(over, [extents[n] for n in reduced]), strict=True))
    # All reduction loops are flattened into `over`. The bounds checks need each loop's extent, so they come first.
    variables = axes(extents, "loop")
    reader.loops = variables
    arguments = [
        _operand_element(reader, operation, v, m, variables) for v, m in zip(operation.operands, maps, strict=True)
    ]
    start = arguments[position]
    if over is not ZERO:
        arguments[first_output:] = [
            scalar.node("carried", carried.dtype, detail=n) for n, carried in enumerate(arguments[first_output:])
        ]
    yielded = reader.read_region(mlir.body(operation), arguments, variables)[position - first_output]
    to_axes = binding(variables, [loops[n] for n in range(len(extents))])
    yielded, start = yielded.substitute(to_axes), start.substitute(to_axes)
    if over is ZERO:
        return reader.define(operation, init.shape, lambda _: yielded, init.dtype)

    terms = [operand for operand in yielded.operands if operand is not arguments[position]]
    if len(yielded.operands) != 2 or len(terms) != 1 or terms[0].find("carried") or yielded.op not in scalar.COMBINERS:
        raise refuse(
            operation, "a reduction must combine its result with one term, by a sum, product, minimum or the like"
        )
    total = reader.define(operation, init.shape, lambda _: _reduce(yielded.op, terms[0], over, init.dtype), init.dtype)
    if init in reader.uninitialised or start is scalar.identity_of(yielded.op, init.dtype):
        return total
    return reader.define(operation, init.shape, lambda at: arithmetic(yielded.op, start, total.load(at)), init.dtype)


@reads("linalg.softmax")
def _softmax(reader: Reader, operation: Operation) -> Tensor:
    source, axis = reader.tensor(operation.operands[0]), int(operation.attributes["dimension"].value)
    shape = source.shape

    def row(at: Indices) -> Indices:
        return (*at[:axis], *at[axis + 1 :])

    def reduced(tensor: Tensor, combiner: str) -> Tensor:
        over = reader.fresh_variable(shape[axis])
        return reader.define(
            operation,
            row(shape),
            lambda at: _reduce(combiner, tensor.load((*at[:axis], over, *at[axis:])), over, tensor.dtype),
        )

    top = reduced(source, "arith.maxnumf")  # a NaN shows in the sum anyway
    shifted = reader.define(
        operation,
        shape,
        lambda at: arithmetic("math.exp", arithmetic("arith.subf", source.load(at), top.load(row(at)))),
    )
    sums = reduced(shifted, "arith.addf")

    def normalised(at: Indices) -> Scalar:
        inverse = arithmetic("arith.divf", scalar.constant(1, sums.dtype), sums.load(row(at)))
        return arithmetic("arith.mulf", shifted.load(at), inverse)

    result = reader.define(operation, shape, normalised)
    result.softmax_of = (source, axis)
    return result


def _attention_operands(reader: Reader, operation: Operation) -> dict[str, Tensor]:
    attributes = operation.attributes
    extras = attributes.get("extras", [])
    names = [str(name).strip('"') for name in extras] if isinstance(extras, ir.ArrayAttr | list) else ["?"]
    if names not in ([], ["mask"], ["sink"], ["mask", "sink"]) or len(operation.operands) != 5 + len(names):
        raise refuse(
            operation, "it takes query, key, value, scale and init, then the mask and sink that `extras` lists"
        )
    values = dict(zip(["query", "key", "value", "scale", "init", *names], operation.operands, strict=True))
    if "causal" not in attributes or not isinstance(attributes["causal"], ir.BoolAttr):
        raise refuse(operation, "it needs the boolean attribute `causal`")
    if len(operation.results) != 1 or operation.results[0].type != values["init"].type:
        raise refuse(operation, "its one result must have the type of init")
    for name, value in values.items():
        dtype = dtype_of(value.type, operation)
        if isinstance(value.type, ir.RankedTensorType) == (name == "scale"):
            raise refuse(operation, "the scale must be a scalar, and the other operands tensors")
        if not dtype.is_float and (name, dtype) != ("mask", DType.BOOL):
            raise refuse(operation, f"the {name} must have a float type")
    tensors = {name: reader.tensor(value) for name, value in values.items() if name != "scale"}
    for name, tensor in tensors.items():
        if not (0 if name in names else 2) <= len(tensor.shape) <= len(tensors["init"].shape):
            raise refuse(operation, f"the {name} has the wrong rank")
    return tensors


@reads(ATTENTION)
def _attention(reader: Reader, operation: Operation) -> Tensor:
    operands = _attention_operands(reader, operation)
    shape, depth_extent, keys = operands["init"].shape, operands["query"].shape[-1], operands["key"].shape[-2]
    if any(head.constant is None or head.constant > LARGEST_HEAD for head in (depth_extent, shape[-1])):
        raise refuse(operation, f"head sizes must be static, and at most {LARGEST_HEAD}")
    reader.require(equal(operands["key"].shape[-1], depth_extent), operation, "query and key differ in head size")
    reader.require(equal(operands["value"].shape[-1], shape[-1]), operation, "value and result differ in head size")
    reader.require(equal(operands["value"].shape[-2], keys), operation, "key and value differ in length")
    *batch, row, column = axes(shape)
    depth, key = reader.fresh_variable(depth_extent), reader.fresh_variable(keys)

    def element(name: str, *last: Expr) -> Scalar:
        tensor, indices = operands[name], [*batch, *last]
        indices = indices[len(indices) - len(tensor.shape) :]
        for n, (extent, index) in enumerate(zip(tensor.shape, indices, strict=True)):
            reader.require(broadcasts_to(extent, index.extent), operation, f"attention's {name} doesn't broadcast")
            is_checked_equal = name in ("key", "value") and n >= len(indices) - 2
            indices[n] = index if is_checked_equal else broadcast_index(index, extent, index.extent)
        return tensor.load(indices)

    never = scalar.constant(float("-inf"), DType.F32)
    score = arithmetic("arith.mulf", reader.scalar(operation.operands[3]), PRODUCT)
    if "mask" in operands:
        mask = element("mask", row, key)
        is_boolean = mask.dtype is DType.BOOL
        score = arithmetic("arith.select", mask, score, never) if is_boolean else arithmetic("arith.addf", mask, score)
    sink = element("sink", row, ZERO) if "sink" in operands else never
    factors = element("query", row, depth), element("key", key, depth), element("value", key, column)
    if keys is ZERO:
        return reader.define(operation, shape, lambda _: scalar.constant(0, operands["init"].dtype))
    causal = bool(operation.attributes["causal"].value)
    body = graph.attention(factors, score, sink, row=row, column=column, depth=depth, key=key, causal=causal)
    return reader.define(operation, shape, lambda _: body)
