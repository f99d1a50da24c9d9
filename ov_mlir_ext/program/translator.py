"""Rebuilds size expressions in another language: numbers, MLIR, or OpenVINO nodes."""

from __future__ import annotations

import math
from typing import Generic, TypeVar

from ov_mlir_ext.program.symbolic import Expr, Monomial, Symbol, broadcast, equal, expr, from_atom, polynomial

T = TypeVar("T")
_LONGEST_CHAIN = 16  # of additions. A longer sum, as a wide Concat has, becomes a tree, which bounds the recursion.


class Translator(Generic[T]):
    """Translates each part of an expression once.

    `apply` gets "add", "mul" and the functions of `Call`, except that "broadcast" arrives as selects.
    """

    def __init__(self) -> None:
        self.known: dict[Expr, T] = {}

    def constant(self, value: int) -> T:
        raise NotImplementedError

    def symbol(self, symbol: Symbol) -> T:
        raise NotImplementedError

    def apply(self, function: str, *arguments: Expr) -> T:
        raise NotImplementedError

    def __call__(self, value: Expr | int) -> T:
        value = expr(value)
        if value not in self.known:
            self.known[value] = self._translate(value)
        return self.known[value]

    def _translate(self, value: Expr) -> T:
        if value.constant is not None:
            return self.constant(value.constant)
        atom = value.atom
        if isinstance(atom, Symbol):
            return self.symbol(atom)
        if atom is not None and atom.function == "broadcast":
            half = len(atom.arguments) // 2
            first, second = broadcast(*atom.arguments[:half]), broadcast(*atom.arguments[half:])
            return self.apply("select", equal(first, 1), second, first)
        if atom is not None:
            return self.apply(atom.function, *atom.arguments)
        if len(value.terms) > _LONGEST_CHAIN:
            terms = sorted(value.terms, key=self.lateness)
            return self.apply("add", polynomial(terms[: len(terms) // 2]), polynomial(terms[len(terms) // 2 :]))
        if len(value.terms) > 1:
            last = polynomial([max(value.terms, key=self.lateness)])
            return self.apply("add", value - last, last)
        ((atoms, k),) = value.terms
        last = expr(k) if k != 1 else from_atom(atoms[-1])
        return self.apply("mul", polynomial([(atoms if k != 1 else atoms[:-1], 1)]), last)

    def lateness(self, term: tuple[Monomial, int]) -> float:
        """A term's rank in a sum: the one for which this is largest is added last."""
        return 0 if term[0] else math.inf
