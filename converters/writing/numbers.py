"""Single elements inside a linalg region. Python's operators pick the MLIR op that suits the type."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ov_mlir_ext.converters.elements import BOOL, F32, I64, INDEX, Element
from ov_mlir_ext.converters.writing.writer import Writer
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import Expr


def literal(number: float, element: Element) -> str:
    if element.dtype is DType.BOOL:
        return "true" if number else "false"
    if not element.is_float:
        half = 2 ** (element.dtype.bits - 1)
        return str((int(number) + half) % (2 * half) - half)
    if math.isfinite(number):
        return f"{number:.9e}"
    if element.dtype is DType.F16:
        return f"0x{np.float16(number).view(np.uint16):04X}"
    return f"0x{int(np.float32(number).view(np.uint32)) >> (32 - element.dtype.bits):X}"


@dataclass(frozen=True)
class Number:
    writer: Writer
    name: str
    element: Element

    @staticmethod
    def constant(writer: Writer, number: float, element: Element) -> Number:
        suffix = "" if element is BOOL else f" : {element}"
        return Number(writer, writer.op(f"arith.constant {literal(number, element)}{suffix}"), element)

    @staticmethod
    def of_size(writer: Writer, size: Expr, element: Element) -> Number:
        if size.constant is not None:
            return Number.constant(writer, size.constant, element)
        return Number(writer, writer(size), INDEX).to(element)

    @staticmethod
    def truth(writer: Writer, condition: Expr) -> Number:
        return Number(writer, writer.truth(condition), BOOL)

    def bits(self, element: Element) -> Number:
        """Reinterprets the bits as another type."""
        return Number(self.writer, self.writer.op(f"arith.bitcast {self.name} : {self.element} to {element}"), element)

    def like(self, other: Number | float) -> Number:
        return other if isinstance(other, Number) else Number.constant(self.writer, other, self.element)

    def apply(self, op: str, *others: Number | float) -> Number:
        operands = ", ".join(self.like(operand).name for operand in (self, *others))
        return Number(self.writer, self.writer.op(f"{op} {operands} : {self.element}"), self.element)

    def _by_type(self, floats: str, signed: str, unsigned: str | None = None) -> str:
        return floats if self.element.is_float else (unsigned or signed) if self.element.unsigned else signed

    def __add__(self, other: Number | float) -> Number:
        return self.apply(self._by_type("arith.addf", "arith.addi"), other)

    def __sub__(self, other: Number | float) -> Number:
        return self.apply(self._by_type("arith.subf", "arith.subi"), other)

    def __mul__(self, other: Number | float) -> Number:
        return self.apply(self._by_type("arith.mulf", "arith.muli"), other)

    def __truediv__(self, other: Number | float) -> Number:
        """Divides. Integers round towards zero."""
        return self.apply(self._by_type("arith.divf", "arith.divsi", "arith.divui"), other)

    def __floordiv__(self, other: Number | float) -> Number:
        """Divides integers, and rounds down."""
        return self.apply("arith.divui" if self.element.unsigned else "arith.floordivsi", other)

    def __rtruediv__(self, other: float) -> Number:
        return self.like(other) / self

    def __neg__(self) -> Number:
        return self.apply("arith.negf") if self.element.is_float else self.like(0) - self

    def __abs__(self) -> Number:
        return self if self.element.unsigned else self.apply("math.absf" if self.element.is_float else "math.absi")

    def __and__(self, other: Number | float) -> Number:
        return self.apply("arith.andi", other)

    def __or__(self, other: Number | float) -> Number:
        return self.apply("arith.ori", other)

    def __xor__(self, other: Number | float) -> Number:
        return self.apply("arith.xori", other)

    def __invert__(self) -> Number:
        return self ^ -1

    def __lshift__(self, other: Number | float) -> Number:
        return self.apply("arith.shli", other)

    def __rshift__(self, other: Number | float) -> Number:
        return self.apply("arith.shrui" if self.element.unsigned else "arith.shrsi", other)

    def remainder(self, other: Number) -> Number:
        """The remainder of a division, with the sign of `self`."""
        return self.apply(self._by_type("arith.remf", "arith.remsi", "arith.remui"), other)

    def maximum(self, other: Number | float) -> Number:
        return self.apply(self._by_type("arith.maximumf", "arith.maxsi", "arith.maxui"), other)

    def minimum(self, other: Number | float) -> Number:
        return self.apply(self._by_type("arith.minimumf", "arith.minsi", "arith.minui"), other)

    def compare(self, relation: str, other: Number | float) -> Number:
        """A comparison. `relation` is eq, ne, lt, le, gt or ge. NaN is unequal to everything."""
        if self.element.is_float:
            op = "arith.cmpf " + ("une" if relation == "ne" else f"o{relation}")
        else:
            op = "arith.cmpi " + ("" if relation in ("eq", "ne") else "u" if self.element.unsigned else "s") + relation
        return Number(self.writer, self.apply(op + ",", other).name, BOOL)

    def where(self, condition: Number, otherwise: Number | float) -> Number:
        """`self` where the condition holds, and `otherwise` elsewhere."""
        text = f"arith.select {condition.name}, {self.name}, {self.like(otherwise).name} : {self.element}"
        return Number(self.writer, self.writer.op(text), self.element)

    def to(self, element: Element, *, rounds: bool = True) -> Number:
        """Converts to another type.

        Unless it `rounds`, a narrowed float may keep its precision for as long as it stays in a kernel.
        """
        source, target = self.element, element
        if source.dtype is target.dtype:
            return Number(self.writer, self.name, element)
        if target is BOOL:
            return self.compare("ne", 0)
        if INDEX in (source, target):
            other = target if source is INDEX else source
            if other.is_float or other.unsigned:
                return self.to(I64).to(element)
            op = "arith.index_cast"
        elif source.is_float and target.is_float:
            if F32 not in (source, target):
                return self.to(F32).to(element, rounds=rounds)
            op = "arith.extf" if target is F32 else "arith.truncf"
        elif source.is_float:
            op = "arith.fptoui" if target.unsigned else "arith.fptosi"
        elif target.is_float:
            op = "arith.uitofp" if source.unsigned else "arith.sitofp"
        elif source is BOOL or source.dtype.bits < target.dtype.bits:
            op = "arith.extui" if source.unsigned else "arith.extsi"
        else:
            op = "arith.trunci"
        flags = " fastmath<contract>" if op == "arith.truncf" and not rounds else ""
        return Number(self.writer, self.writer.op(f"{op} {self.name}{flags} : {source} to {target}"), element)
