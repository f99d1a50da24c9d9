"""Our three ops that work along the lines of a matrix: scan, sort and scatter. docs/architecture.md defines them."""

from __future__ import annotations

from collections.abc import Sequence

from ov_mlir_ext.converters.elements import F32, I32, I64, Element
from ov_mlir_ext.converters.writing.linalg import permuted, reshape
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.mlir_text import quoted
from ov_mlir_ext.program.symbolic import Expr, product


def widened(element: Element) -> Element:
    """The type, of those that these ops take, that holds all values of this one. A u64 keeps its bits."""
    if element.is_float:
        return F32
    return I32 if element.dtype.bits + element.unsigned <= 32 else I64


def as_lines(x: Value, axis: int) -> Value:
    others = [n for n in range(x.rank) if n != axis]
    return reshape(permuted(x, [*others, axis]), [product(x.shape[n] for n in others), x.shape[axis]])


def from_lines(lines: Value, shape: Sequence[Expr], axis: int) -> Value:
    """Undoes `as_lines` for a tensor of this shape. The lines may have another length now."""
    last = len(shape) - 1
    split = reshape(lines, [*shape[:axis], *shape[axis + 1 :], lines.shape[1]])
    return permuted(split, [*range(axis), last, *range(axis, last)])


def _line_op(name: str, operands: Sequence[Value], attributes: str = "") -> Value:
    """Writes a scan, sort or scatter. The result has the type and the shape of the last operand."""
    like, names, types = operands[-1], ", ".join(x.name for x in operands), ", ".join(x.type for x in operands)
    text = f'"ov_mlir_ext.{name}"({names}) {attributes} : ({types}) -> {like.type}'
    return Value.named(like.writer, like.writer.op(text), like.element, like.shape)


def scan(lines: Value) -> Value:
    return _line_op("scan", [lines])


def sort(lines: Value) -> Value:
    return _line_op("sort", [lines])


def scatter(targets: Value, values: Value, init: Value, combiner: str) -> Value:
    return _line_op("scatter", [targets, values, init], f"{{combiner = {quoted(combiner)}}}")
