"""Compiles size expressions into one Python function. Decoding needs them for every token, and interpreting them is too
slow.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ov_mlir_ext.program.shapes import SIZE_FUNCTIONS
from ov_mlir_ext.program.symbolic import Atom, Expr, Symbol

Formulas = Callable[[Mapping[Symbol, int]], list[int]]


def formulas(values: Sequence[Expr]) -> Formulas:
    """The code consists of numbers and of names made here, so no text from a model reaches it."""
    names: dict[Atom, str] = {}
    lines: list[str] = []
    symbols: list[Symbol] = []

    def name(atom: Atom) -> str:
        if atom not in names:
            if isinstance(atom, Symbol):
                code = f"sizes[symbols[{len(symbols)}]]"
                symbols.append(atom)
            else:
                code = f"{atom.function}({', '.join(map(spelled, atom.arguments))})"
            names[atom] = f"v{len(names)}"
            lines.append(f"    {names[atom]} = {code}")
        return names[atom]

    def spelled(value: Expr) -> str:
        return " + ".join("*".join([str(k), *map(name, atoms)]) for atoms, k in value.terms) or "0"

    results = ", ".join(map(spelled, values))
    scope: dict[str, Formulas] = {}
    exec(
        "\n".join(["def evaluate(sizes):", *lines, f"    return [{results}]"]),
        {**SIZE_FUNCTIONS, "symbols": symbols},
        scope,
    )
    return scope["evaluate"]
