"""Pad, and the padding that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from openvino import Node

from ov_mlir_ext.converters.registry import FROM_SHAPES, attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import generate, mixed, sliced
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.converters.writing.writer import tensor_type
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide, expr, less, maximum, minimum

Padding = Sequence[tuple[Expr, Expr]]
NONE = (ZERO, ZERO)


def padding_of(node: Node, extents: Sequence[Expr], spans: Sequence[Expr], strides: Sequence[int]) -> Padding:
    mode = mode_of(node, "auto_pad")
    if mode == "valid":
        return [NONE] * len(extents)
    if not mode.startswith("same"):
        return given_padding(node, len(extents))
    totals = [maximum((ceil_divide(n, s) - 1) * s + k - n, 0) for n, k, s in zip(extents, spans, strides, strict=True)]
    return [(t // 2, t - t // 2) if mode == "same_upper" else (t - t // 2, t // 2) for t in totals]


def given_padding(node: Node, count: int) -> Padding:
    """The padding in the node's attributes. A list that is too short goes on with zeros."""
    lows, highs = ([*(attribute(node, name) or []), *[0] * count][:count] for name in ("pads_begin", "pads_end"))
    return [(expr(low), expr(high)) for low, high in zip(lows, highs, strict=True)]


def padded(x: Value, padding: Padding, fill: Number | float = 0) -> Value:
    """The tensor with `fill` around it. A negative amount crops."""
    added = [(maximum(low, 0), maximum(high, 0)) for low, high in padding]
    shape = [extent + low + high for extent, (low, high) in zip(x.shape, padding, strict=True)]
    for extent in shape:
        x.writer.require(less(-1, extent), "more is cropped than a tensor has")
    if any(pair != NONE for pair in added):
        writer, (lows, highs) = x.writer, zip(*added, strict=True)
        filler = fill if isinstance(fill, Number) else Number.constant(writer, fill, x.element)
        grown = [extent + low + high for extent, (low, high) in zip(x.shape, added, strict=True)]
        opening = f"tensor.pad {x.name} low{mixed(writer, lows)} high{mixed(writer, highs)}"
        with writer.region(opening, f": {x.type} to {tensor_type(grown, x.element)}") as name:
            writer.line(f"^bb0({', '.join(writer.fresh_name() + ': index' for _ in shape)}):")
            writer.line(f"tensor.yield {filler.name} : {x.element}")
        x = Value.named(writer, name, x.element, grown)
    cropped = (n for n, pair in enumerate(padding) if tuple(pair) != added[n])
    windows = {n: (added[n][0] - padding[n][0], shape[n], 1) for n in cropped}
    return sliced(x, windows) if windows else x


def _mirrored(index: Expr, extent: Expr, repeats_edge: int) -> Expr:
    return minimum(maximum(index, -index - repeats_edge), 2 * extent - 2 + repeats_edge - index)


_SOURCES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "edge": lambda index, extent: minimum(maximum(index, 0), extent - 1),
    "reflect": lambda index, extent: _mirrored(index, extent, 0),
    "symmetric": lambda index, extent: _mirrored(index, extent, 1),
}


@converts("Pad", limits=f"Each amount {FROM_SHAPES}")
def pad(node: Node, x: Value, begin: Value, end: Value, fill: Value | None = None) -> Value:
    padding, mode = list(zip(begin.sizes("padding"), end.sizes("padding"), strict=True)), mode_of(node, "pad_mode")
    if mode == "constant":
        return padded(x, padding, 0 if fill is None else fill.scalar())
    axes = list(zip(x.shape, padding, strict=True))
    for extent, pair in axes:
        if pair != NONE and mode != "edge":
            most = maximum(extent - (mode == "reflect"), 0)
            x.writer.require(less(maximum(*pair), most + 1), "a Pad mirrors more than its input has")

    def source(index: Expr, extent: Expr, pair: tuple[Expr, Expr]) -> Expr:
        return index if pair == NONE else _SOURCES[mode](index - pair[0], extent)

    shape = [extent + low + high for extent, (low, high) in axes]
    return generate([x], shape, x.element, lambda at: x.at(*map(source, at, x.shape, padding)))
