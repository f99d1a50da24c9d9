"""Ops that look elements up by indices."""

from __future__ import annotations

from openvino import Node

from ov_mlir_ext.converters.elements import I64
from ov_mlir_ext.converters.indexing.scattering import flat_target
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import FROM_SHAPES, INTEGER, attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import filled, generate, require_shape, reshape, sliced
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ONE, ZERO, expr, less, product, select


def _pick(x: Value, before: Indices, index: Number, after: Indices) -> Number:
    """The element at this index. A negative index counts from the end, and one out of range gives 0."""
    index, length = index.to(I64), Number.of_size(x.writer, x.shape[len(before)], I64)
    index = (index + length).where(index.compare("lt", 0), index)
    return x.at(*before, index, *after).where(index.compare("ge", 0) & index.compare("lt", length), 0)


@converts("Gather", limits="The axis is constant. An index out of range gives 0.")
def gather(node: Node, x: Value, indices: Value, axis: Value) -> Value:
    (along,), batch = axis.axes(x.rank), attribute(node, "batch_dims", 0)
    batch += indices.rank if batch < 0 else 0
    extent, picked = x.shape[along], indices.shape[batch:]
    shape = [*x.shape[:along], *picked, *x.shape[along + 1 :]]
    if extent is ZERO:
        return filled(shape, Number.constant(x.writer, 0, x.element))
    if indices.known is not None and indices.known.size == 1 and not batch:
        (position,) = indices.sizes("index")
        first = select(less(position, 0), position + extent, position)
        if less(-1, first) * less(first, extent) is ONE:
            return reshape(sliced(x, {along: (first, ONE, 1)}), shape)
    indices = require_shape(indices, [*x.shape[:batch], *picked], "a Gather's inputs differ in a batch dimension")

    def element(at: Indices) -> Number:
        index = indices.at(*at[:batch], *at[along : along + len(picked)])
        return _pick(x, at[:along], index, at[along + len(picked) :])

    return generate([x, indices], shape, x.element, element)


@converts("GatherElements", limits="An index out of range gives 0.")
def gather_elements(node: Node, x: Value, indices: Value) -> Value:
    along = attribute(node, "axis") % x.rank
    for axis in set(range(x.rank)) - {along}:
        x.writer.require(less(indices.shape[axis], x.shape[axis] + 1), "a GatherElements has more indices than data")
    return generate(
        [x, indices], indices.shape, x.element, lambda at: _pick(x, at[:along], indices.at(*at), at[along + 1 :])
    )


@converts("GatherND", limits="The length of an index is static. An index out of range gives 0.")
def gather_nd(node: Node, x: Value, indices: Value) -> Value:
    batch, (*listed, length) = attribute(node, "batch_dims"), indices.shape
    if length.constant is None:
        raise Refusal("the length of its indices is dynamic")
    listed[:batch], end = x.shape[:batch], batch + length.constant
    indices = require_shape(indices, [*listed, length], "a GatherND's inputs differ in a batch dimension")
    flat, shape = reshape(x, [*x.shape[:batch], product(x.shape[batch:end]), *x.shape[end:]]), [*listed, *x.shape[end:]]

    def element(at: Indices) -> Number:
        parts = [indices.at(*at[: len(listed)], expr(n)) for n in range(end - batch)]
        target = flat_target(parts, x.shape[batch:end], Number.constant(x.writer, 0, I64))
        return flat.at(*at[:batch], target.maximum(0), *at[len(listed) :]).where(target.compare("ge", 0), 0)

    result, joins_batches = (
        generate([flat, indices], shape, x.element, element),
        node.get_type_info().version_id == "opset5",
    )
    return reshape(result, [product(shape[:batch]), *shape[batch:]]) if joins_batches and batch > 1 else result


@converts("OneHot", types=INTEGER, limits=f"The depth {FROM_SHAPES}")
def one_hot(node: Node, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    (count,), axis = depth.sizes("depth"), attribute(node, "axis") % (indices.rank + 1)

    def element(at: Indices) -> Number:
        index, place = indices.at(*at[:axis], *at[axis + 1 :]).to(I64), Number.of_size(on.writer, at[axis], I64)
        is_hot = index.compare("eq", place)
        if mode_of(node, "negative_indices_mode") == "normalize":
            is_hot |= index.compare("eq", place - Number.of_size(on.writer, count, I64))
        return on.scalar().where(is_hot, off.scalar())

    return generate([indices, on, off], [*indices.shape[:axis], count, *indices.shape[axis:]], on.element, element)
