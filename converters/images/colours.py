"""From a video's NV12 or I420 planes to RGB or BGR, by BT.601 with its limited range."""

from __future__ import annotations

from openvino import Node

from ov_mlir_ext.converters.elements import F32
from ov_mlir_ext.converters.registry import FLOAT, converts
from ov_mlir_ext.converters.writing.linalg import generate, require_shape, reshape, sliced
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ONE, ZERO, equal, expr

_WRONG_SIZE = "a video's planes don't fit an image of even height and width"


def _planes(node: Node, first: Value, others: tuple[Value, ...]) -> list[Value]:
    """Y, and then either U and V, or both in one."""
    (images, rows, width, _), channels = first.shape, [2] if node.get_type_name().startswith("NV12") else [1, 1]
    height = rows if others else rows // 3 * 2
    first.writer.require(equal(rows % (2 if others else 3) + width % 2, 0), _WRONG_SIZE)
    shapes = [[images, height, width, ONE], *([images, height // 2, width // 2, expr(n)] for n in channels)]
    if others:
        return [require_shape(x, shape, _WRONG_SIZE) for x, shape in zip((first, *others), shapes, strict=True)]
    flat, start, planes = reshape(first, [images, rows * width]), ZERO, []
    for shape in shapes:
        size = shape[1] * shape[2] * shape[3]
        planes.append(reshape(sliced(flat, {1: (start, size, 1)}), shape))
        start += size
    return planes


@converts("NV12toRGB", "NV12toBGR", "I420toRGB", "I420toBGR", types=(*FLOAT, "u8"))
def from_yuv(node: Node, first: Value, *others: Value) -> Value:
    luma, *chroma = planes = _planes(node, first, others)

    def element(at: Indices) -> Number:
        image, row, column, channel = at
        y = (luma.at(image, row, column, ZERO).to(F32) - 16) * 1.164
        sides = [(chroma[0], ZERO), (chroma[-1], chroma[-1].shape[3] - 1)]
        u, v = (plane.at(image, row // 2, column // 2, n).to(F32) - 128 for plane, n in sides)
        colours = [y + v * 1.596, y - u * 0.391 - v * 0.813, y + u * 2.018]
        start, green, end = colours[::-1] if node.get_type_name().endswith("BGR") else colours
        is_first, is_second = (Number.truth(first.writer, equal(channel, n)) for n in range(2))
        value = start.where(is_first, green.where(is_second, end)).maximum(0).minimum(255)
        return (value if first.element.is_float else value + 0.5).to(first.element, rounds=False)

    return generate(planes, [*luma.shape[:3], expr(3)], first.element, element)
