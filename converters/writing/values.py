"""Tensors, as converters see them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ov_mlir_ext.converters.elements import INDEX, Element
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.writing.numbers import Number, literal
from ov_mlir_ext.converters.writing.writer import Writer, tensor_type
from ov_mlir_ext.program.shapes import Shape
from ov_mlir_ext.program.symbolic import Expr, expr


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the function that is being written.

    `known` holds the elements where the host knows them: numbers, or for shape arithmetic `Expr`s.

    `define` runs when the tensor is first used as data, so axes and shapes never become inputs of the function.
    """

    writer: Writer
    element: Element
    shape: Shape
    define: Callable[[], str]
    known: np.ndarray | None = None

    @staticmethod
    def named(writer: Writer, name: str, element: Element, shape: Sequence[Expr]) -> Value:
        return Value(writer, element, tuple(shape), lambda: name)

    @cached_property
    def name(self) -> str:
        return self.define()

    @cached_property
    def type(self) -> str:
        return tensor_type(self.shape, self.element)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def at(self, *indices: Expr | Number) -> Number:
        """Reads one element. Inside a region, `name` must have been read before the region began."""
        names = [self.writer(i) if isinstance(i, Expr) else i.to(INDEX).name for i in indices]
        return Number(
            self.writer, self.writer.op(f"tensor.extract {self.name}[{', '.join(names)}] : {self.type}"), self.element
        )

    def scalar(self) -> Number:
        """Reads the tensor's only element."""
        if self.known is not None and self.known.dtype != object:
            return Number.constant(self.writer, self.known.item(), self.element)
        return self.at(*[expr(0)] * self.rank)

    def sizes(self, what: str) -> list[Expr]:
        if self.known is None or self.element.is_float:
            raise Refusal(f"its {what} depends on the data in a tensor")
        return [expr(item) for item in self.known.ravel().tolist()]

    def integers(self, what: str) -> list[int]:
        found = [size.constant for size in self.sizes(what) if size.constant is not None]
        if len(found) != len(self.sizes(what)):
            raise Refusal(f"its {what} isn't constant")
        return found

    def axes(self, rank: int) -> list[int]:
        axes = self.integers("axis")
        if any(not -max(rank, 1) <= axis < max(rank, 1) for axis in axes):
            raise Refusal("an axis is out of range")
        return [axis % max(rank, 1) for axis in axes]


def known_value(writer: Writer, known: np.ndarray, element: Element) -> Value:
    """A small tensor that the text spells out, if it is ever used as data."""
    if known.dtype == object:
        sizes = [expr(item) for item in known.ravel().tolist()]
        if all(size.constant is not None for size in sizes):
            known = np.array([size.constant for size in sizes]).astype(element.ov_type.to_dtype()).reshape(known.shape)
        else:
            known = np.array(sizes, dtype=object).reshape(known.shape)
    shape = tuple(map(expr, known.shape))

    def define() -> str:
        type_ = tensor_type(shape, element)
        if not known.size:
            return writer.op(f"tensor.empty() : {type_}")
        if known.size == 1 and known.dtype != object:
            return writer.op(f"arith.constant dense<{literal(known.item(), element)}> : {type_}")
        parts = [Number.of_size(writer, expr(item), element).name for item in known.ravel().tolist()]
        return writer.op(f"tensor.from_elements {', '.join(parts)} : {type_}")

    return Value(writer, element, shape, define, known)
