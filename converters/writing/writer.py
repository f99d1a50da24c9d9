"""Writes the text of one MLIR function. It is text, so what we store doesn't depend on MLIR's version."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ov_mlir_ext.converters.elements import Element
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.program.mlir_text import quoted
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, Symbol
from ov_mlir_ext.program.translator import Translator

_INDEX_OPS = {"add": "addi", "mul": "muli", "floordiv": "floordivsi", "min": "minsi", "max": "maxsi"}


def tensor_type(shape: Sequence[Expr], element: Element) -> str:
    return "tensor<" + "".join("?x" if d.constant is None else f"{d.constant}x" for d in shape) + f"{element}>"


class Writer(Translator[str]):
    """Collects the lines of one function. Calling it gives the name of an index value for an expression.

    The function `has_wide_inputs` if no plugin cuts the model's 64-bit inputs on their way to it.
    """

    def __init__(self, has_wide_inputs: bool = False) -> None:
        super().__init__()
        self.has_wide_inputs = has_wide_inputs
        self.lines: list[str] = []
        self.location = ""
        self.dimensions: dict[Symbol, tuple[str, str, int]] = {}
        self.required: dict[Expr, str] = {}
        self._names = 0
        self._depth = 1

    def fresh_name(self) -> str:
        self._names += 1
        return f"%{self._names - 1}"

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def op(self, text: str) -> str:
        name = self.fresh_name()
        self.line(f"{name} = {text}{self.location if self._depth == 1 else ''}")
        return name

    @contextmanager
    def region(self, opening: str, closing: str, results: int = 1) -> Iterator[str]:
        """Writes an op with a region, and gives the name of its result.

        Index values made inside aren't visible afterwards.
        """
        name, visible = self.fresh_name(), len(self.known)
        self.line(f"{name}{f':{results}' * (results > 1)} = {opening} {{")
        self._depth += 1
        try:
            yield name
        finally:
            self._depth -= 1
            while len(self.known) > visible:
                self.known.popitem()
        self.line(f"}} {closing}{self.location}")

    def require(self, condition: Expr, message: str) -> None:
        """Asserts a condition on the sizes. `message` says what is wrong if the condition fails."""
        if condition is ZERO:
            raise Refusal(message)
        if condition is not ONE and condition not in self.required:
            self.required[condition] = message
            self.line(f"cf.assert {self.truth(condition)}, {quoted(message)}{self.location}")

    def truth(self, condition: Expr) -> str:
        return self.op(f"arith.cmpi ne, {self(condition)}, {self(0)} : index")

    def constant(self, value: int) -> str:
        return self.op(f"arith.constant {value} : index")

    def symbol(self, symbol: Symbol) -> str:
        if symbol.extent is not None:
            return self.op(f"linalg.index {symbol.name.removeprefix('i')} : index")
        if symbol not in self.dimensions:  # only while surveying, when the text is thrown away
            return "%unknown"
        name, type_, axis = self.dimensions[symbol]
        return self.op(f"tensor.dim {name}, {self(axis)} : {type_}")

    def apply(self, function: str, *arguments: Expr) -> str:
        if function == "select":
            return self.op(
                f"arith.select {self.truth(arguments[0])}, {self(arguments[1])}, {self(arguments[2])} : index"
            )
        if function in ("zero", "nonnegative"):
            holds = self.op(
                f"arith.cmpi {'eq' if function == 'zero' else 'sge'}, {self(arguments[0])}, {self(0)} : index"
            )
            return self.op(f"arith.select {holds}, {self(1)}, {self(0)} : index")
        return self.op(f"arith.{_INDEX_OPS[function]} {self(arguments[0])}, {self(arguments[1])} : index")
