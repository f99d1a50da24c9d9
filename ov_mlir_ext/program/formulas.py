"""Compiles size expressions into one Python function. Decoding needs them for every token, and interpreting them is too
slow. The code consists of numbers and of names made here, so no text from a model reaches it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from ov_mlir_ext.program.shapes import SIZE_FUNCTIONS, Shape
from ov_mlir_ext.program.symbolic import Atom, Expr, Symbol

Formulas = Callable[[Mapping[Symbol, int]], list[int]]
Nested: TypeAlias = "Expr | Sequence[Nested]"
_LONGEST_CHAIN = 64  # of additions, since Python's compiler recurses over them
# `SIZE_FUNCTIONS` as expressions, since a call costs Python more than the arithmetic.
_INLINE = {
    "floordiv": "{0} // {1} if {1} else 0",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "xor": "{0} ^ {1}",
    "select": "{1} if {0} else {2}",
    "nonnegative": "1 if {0} >= 0 else 0",
    "zero": "0 if {0} else 1",
}


class _Code:
    def __init__(self) -> None:
        self.names: dict[Atom | Expr, str] = {}
        self.lines: list[str] = []
        self.symbols: list[Symbol] = []

    def name(self, value: Atom | Expr) -> str:
        """The Python name that holds a value. Each value is computed once."""
        if value not in self.names:
            if isinstance(value, Symbol):
                code = f"sizes[symbols[{len(self.symbols)}]]"
                self.symbols.append(value)
            elif not isinstance(value, Expr):
                code = _call(value.function, [*map(self.name, value.arguments)])
            elif value.atom is not None or value.constant is not None:
                return self.name(value.atom) if value.atom else str(value.constant)
            else:
                terms = [_term(k, [*map(self.name, atoms)]) for atoms, k in value.terms]
                code = " + ".join(terms) if len(terms) <= _LONGEST_CHAIN else f"sum({_tuple(terms)})"
            self.names[value] = f"v{len(self.names)}"
            self.lines.append(f"{self.names[value]} = {code}")
        return self.names[value]

    def nested(self, values: Nested) -> str:
        return self.name(values) if isinstance(values, Expr) else _tuple(map(self.nested, values))

    def returning(self, result: str) -> Any:
        scope: dict[str, Any] = {}
        source = "\n    ".join(["def evaluate(sizes):", *self.lines, f"return {result}"])
        exec(source, {**SIZE_FUNCTIONS, "symbols": self.symbols}, scope)
        return scope["evaluate"]


def _call(function: str, arguments: Sequence[str]) -> str:
    if function == "broadcast":
        return f"{arguments[0]} if {arguments[0]} != 1 else broadcast{_tuple(arguments[1:])}"
    return _INLINE[function].format(*arguments)


def _term(coefficient: int, factors: Sequence[str]) -> str:
    return "*".join(factors if coefficient == 1 and factors else [str(coefficient), *factors])


def _tuple(parts: Iterable[str]) -> str:
    return "(" + "".join(f"{part}, " for part in parts) + ")"


def formulas(values: Sequence[Expr]) -> Formulas:
    code = _Code()
    function: Formulas = code.returning(f"[{', '.join(map(code.name, values))}]")
    return function


def formulas_of_shapes(shapes: Sequence[Shape], values: Nested) -> Callable[[Sequence[Sequence[int]]], Any]:
    """A function of actual shapes, which must have these ranks. Each dimension here is a symbol or a constant.

    It gives `values` as nested tuples, or None if a constant dimension differs.
    """
    code = _Code()
    places = [[f"d{n}_{axis}" for axis in range(len(shape))] for n, shape in enumerate(shapes)]
    pairs = [pair for both in zip(shapes, places, strict=True) for pair in zip(*both, strict=True)]
    code.names = {extent.symbol: place for extent, place in pairs if extent.constant is None}
    differences = " or ".join(f"{place} != {extent.constant}" for extent, place in pairs if extent.constant is not None)
    code.lines += [f"{_tuple(map(_tuple, places))} = sizes", f"if {differences or False}: return None"]
    function: Callable[[Sequence[Sequence[int]]], Any] = code.returning(code.nested(values))
    return function
