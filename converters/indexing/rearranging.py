"""Ops that move an image's elements around: between space, channels and the batch, in circles, or backwards."""

from __future__ import annotations

from collections.abc import Sequence

from openvino import Node

from ov_mlir_ext.converters.elements import BOOL, I64
from ov_mlir_ext.converters.indexing.padding import NONE, padded
from ov_mlir_ext.converters.registry import CONSTANT_AXES, FROM_SHAPES, attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import generate, permuted, require_shape, reshape
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ZERO, Expr, equal, expr, maximum, minimum, product, total

_BLOCKS = f"The block is constant. Each amount at the edges {FROM_SHAPES}"


def _divided(x: Value, extent: Expr, parts: Expr | int) -> Expr:
    x.writer.require(equal(extent % parts, 0), "a dimension isn't a multiple of its block or group")
    return extent // parts


def _woven(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _in_blocks(x: Value, kept: int, blocks: Sequence[int]) -> tuple[Value, list[Expr]]:
    """Splits each axis after the first `kept` into its blocks and the place in one.

    Also returns the numbers of blocks.
    """
    counts = [_divided(x, extent, block) for extent, block in zip(x.shape[kept:], blocks, strict=True)]
    pairs = zip(counts, map(expr, blocks), strict=True)
    return reshape(x, [*x.shape[:kept], *(size for pair in pairs for size in pair)]), counts


@converts("DepthToSpace")
def depth_to_space(node: Node, x: Value) -> Value:
    (batch, channels, *space), block = x.shape, attribute(node, "block_size")
    count, blocks = len(space), [expr(block)] * len(space)
    depth, is_first = _divided(x, channels, product(blocks)), mode_of(node, "mode") == "blocks_first"
    split = reshape(x, [batch, *([*blocks, depth] if is_first else [depth, *blocks]), *space])
    within = range(2 - is_first, 2 - is_first + count)
    order = [0, 1 + count * is_first, *_woven(range(2 + count, 2 + 2 * count), within)]
    return reshape(permuted(split, order), [batch, depth, *(extent * block for extent in space)])


@converts("SpaceToDepth")
def space_to_depth(node: Node, x: Value) -> Value:
    blocks = [attribute(node, "block_size")] * (x.rank - 2)
    split, counts = _in_blocks(x, 2, blocks)
    within = range(3, split.rank, 2)
    order = [0, *([*within, 1] if mode_of(node, "mode") == "blocks_first" else [1, *within]), *range(2, split.rank, 2)]
    return reshape(permuted(split, order), [x.shape[0], x.shape[1] * product(map(expr, blocks)), *counts])


@converts("SpaceToBatch", limits=_BLOCKS)
def space_to_batch(node: Node, x: Value, block: Value, begin: Value, end: Value) -> Value:
    blocks, padding = block.integers("block")[1:], list(zip(begin.sizes("padding"), end.sizes("padding"), strict=True))
    split, counts = _in_blocks(padded(x, [NONE, *padding[1:]]), 1, blocks)
    order = [*range(2, split.rank, 2), 0, *range(1, split.rank, 2)]
    return reshape(permuted(split, order), [x.shape[0] * product(map(expr, blocks)), *counts])


@converts("BatchToSpace", limits=_BLOCKS)
def batch_to_space(node: Node, x: Value, block: Value, begin: Value, end: Value) -> Value:
    blocks, (images, *space) = [*map(expr, block.integers("block")[1:])], x.shape
    batch, count = _divided(x, images, product(blocks)), len(space)
    woven = permuted(
        reshape(x, [*blocks, batch, *space]), [count, *_woven(range(count + 1, 2 * count + 1), range(count))]
    )
    whole = reshape(woven, [batch, *(extent * size for extent, size in zip(space, blocks, strict=True))])
    crops = [(-low, -high) for low, high in zip(begin.sizes("crop"), end.sizes("crop"), strict=True)]
    return padded(whole, [NONE, *crops[1:]])


@converts("ShuffleChannels")
def shuffle_channels(node: Node, x: Value) -> Value:
    axis, groups = attribute(node, "axis") % x.rank, expr(attribute(node, "group"))
    split = reshape(x, [*x.shape[:axis], groups, _divided(x, x.shape[axis], groups), *x.shape[axis + 1 :]])
    return reshape(permuted(split, [*range(axis), axis + 1, axis, *range(axis + 2, split.rank)]), x.shape)


@converts("Roll", limits=CONSTANT_AXES)
def roll(node: Node, x: Value, shifts: Value, axes: Value) -> Value:
    along = axes.axes(x.rank)
    last = shifts.shape[0] - 1 if shifts.rank else ZERO
    x.writer.require(
        maximum(equal(last, 0), equal(last, len(along) - 1)), "a Roll needs one shift, or one for each axis"
    )
    places = [minimum(n, last) for n in range(len(along))]

    def source(index: Expr, axis: int) -> Expr | Number:
        own, extent = [place for place, other in zip(places, along, strict=True) if other == axis], x.shape[axis]
        if not own:
            return index
        if shifts.known is not None:
            return (index + -total(shifts.sizes("shift")[n.constant or 0] for n in own) % extent) % extent
        moved, size = Number.of_size(x.writer, index, I64), Number.of_size(x.writer, extent, I64)
        for n in own:
            moved = (moved + size - shifts.at(*[n] * shifts.rank).to(I64).remainder(size)).remainder(size)
        return moved

    sources = [x] if shifts.known is not None else [x, shifts]
    return generate(sources, x.shape, x.element, lambda at: x.at(*map(source, at, range(x.rank))))


def flipped(x: Value, axes: Sequence[int]) -> Value:
    return generate(
        [x], x.shape, x.element, lambda at: x.at(*(x.shape[n] - 1 - i if n in axes else i for n, i in enumerate(at)))
    )


@converts("Reverse", limits=CONSTANT_AXES)
def reverse(node: Node, x: Value, axes: Value) -> Value:
    is_mask = axes.element is BOOL
    return flipped(x, [n for n, is_set in enumerate(axes.integers("mask")) if is_set] if is_mask else axes.axes(x.rank))


@converts("ReverseSequence", limits="A length beyond the axis counts as all of it.")
def reverse_sequence(node: Node, x: Value, lengths: Value) -> Value:
    batch, axis = (attribute(node, name) % x.rank for name in ("batch_axis", "seq_axis"))
    lengths = require_shape(lengths, [x.shape[batch]], "a ReverseSequence needs a length for each sequence")

    def element(at: Indices) -> Number:
        index, length = Number.of_size(x.writer, at[axis], I64), lengths.at(at[batch]).to(I64)
        length = length.minimum(Number.of_size(x.writer, x.shape[axis], I64))
        return x.at(*at[:axis], (length - 1 - index).where(index.compare("lt", length), index), *at[axis + 1 :])

    return generate([x, lengths], x.shape, x.element, element)
