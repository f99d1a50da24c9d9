"""Pooling, and the padding that it shares with convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence

from openvino import Node

from ov_mlir_ext.converters.elements import element_of
from ov_mlir_ext.converters.linalg import empty, filled, generic, loop_names, mixed
from ov_mlir_ext.converters.numbers import Number
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import NUMERIC, attribute, converts
from ov_mlir_ext.converters.values import Value
from ov_mlir_ext.converters.writer import tensor_type
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide, expr, less, maximum


def padding_of(
    node: Node, extents: Sequence[Expr], spans: Sequence[int], strides: Sequence[int]
) -> list[tuple[Expr, Expr]]:
    mode = str(attribute(node, "auto_pad")).lower()
    if mode == "valid":
        return [(ZERO, ZERO)] * len(extents)
    if not mode.startswith("same"):
        return [
            (expr(a), expr(b)) for a, b in zip(attribute(node, "pads_begin"), attribute(node, "pads_end"), strict=True)
        ]
    totals = [maximum((ceil_divide(n, s) - 1) * s + k - n, 0) for n, k, s in zip(extents, spans, strides, strict=True)]
    return [(t // 2, t - t // 2) if mode == "same_upper" else (t - t // 2, t // 2) for t in totals]


def padded(x: Value, padding: Sequence[tuple[Expr, Expr]], fill: float = 0) -> Value:
    if all(amount is ZERO for pair in padding for amount in pair):
        return x
    writer, shape = x.writer, [extent + low + high for extent, (low, high) in zip(x.shape, padding, strict=True)]
    filler, (lows, highs) = Number.constant(writer, fill, x.element), zip(*padding, strict=True)
    opening = f"tensor.pad {x.name} low{mixed(writer, lows)} high{mixed(writer, highs)}"
    with writer.region(opening, f": {x.type} to {tensor_type(shape, x.element)}") as name:
        writer.line(f"^bb0({', '.join(writer.fresh_name() + ': index' for _ in shape)}):")
        writer.line(f"tensor.yield {filler.name} : {x.element}")
    return Value.named(writer, name, x.element, shape)


def _window_count(extent: Expr, padding: tuple[Expr, Expr], span: int, stride: int, rounding: str) -> Expr:
    low, high = padding
    room = low + extent + high - span
    if rounding == "floor":
        return room // stride + 1
    steps = ceil_divide(room, stride)
    return steps + (less(steps * stride, low + extent) if rounding == "ceil_torch" else 1)


@converts("MaxPool", types=NUMERIC, limits="Nothing reads the indices. Rounding up needs explicit padding.")
def max_pool(node: Node, x: Value) -> list[Value]:
    indices, rounding = node.outputs()[1:], str(attribute(node, "rounding_type")).lower()
    if any(port.get_target_inputs() for port in indices):
        raise Refusal("another node reads its indices")
    if rounding != "floor" and str(attribute(node, "auto_pad")).lower() not in ("explicit", "notset"):
        raise Refusal("it rounds its size up, but its padding is automatic")
    window, strides, extents = attribute(node, "kernel"), attribute(node, "strides"), x.shape[2:]
    dilations = attribute(node, "dilations") or [1] * len(window)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    counts, padding = [], [(ZERO, ZERO)] * 2
    for extent, (low, high), span, stride in zip(
        extents, padding_of(node, extents, spans, strides), spans, strides, strict=True
    ):
        x.writer.require(less(span - 1, low + extent + high), "a MaxPool's input is smaller than its window")
        counts.append(_window_count(extent, (low, high), span, stride, rounding))
        padding.append((low, high if rounding == "floor" else high + stride - 1))  # the last window may stick out
    least = -math.inf if x.element.is_float else x.element.limits[0]
    shape, loops = [*x.shape[:2], *counts], loop_names(x.rank + len(window))
    (image, channel, *places), taps = loops[: x.rank], loops[x.rank :]
    reads = [f"{p} * {s} + {t} * {d}" for p, s, t, d in zip(places, strides, taps, dilations, strict=True)]
    # As in linalg's pooling ops, an operand that isn't read gives the window's size.
    operands = [
        (padded(x, padding, least), [image, channel, *reads]),
        (empty(x.writer, [*map(expr, window)], x.element), taps),
    ]
    start = filled(shape, Number.constant(x.writer, least, x.element)), loops[: x.rank]
    largest = generic(operands, start, len(loops), lambda value, _, so_far: so_far.maximum(value))
    return [largest, *(empty(x.writer, shape, element_of(port.get_element_type())) for port in indices)]
