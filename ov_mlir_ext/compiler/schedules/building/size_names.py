"""Renames a kernel's run-time sizes to numbered arguments, so that equal layers of different functions share
a source.
"""

from __future__ import annotations

from collections.abc import Sequence

from ov_mlir_ext.program.symbolic import LARGEST_SIZE, Atom, Call, Expr, call, from_atom, product, size, total, variable


def size_argument(position: int) -> Expr:
    return size(f"own{position}")  # terms are ordered by a hash of this name, so changing it changes the kernels


def _is_a_size(atom: Atom) -> bool:
    """Whether an atom is a run-time size.

    A choice between sizes, as broadcasting makes, counts too, and the host computes it once.
    """
    if not isinstance(atom, Call):
        return atom.extent is None
    return atom.bounds == (0, LARGEST_SIZE) and all(symbol.extent is None for symbol in atom.symbols)


class SizeNames:
    """Calling it renames the sizes in an expression. `sizes[n]` is what `size_argument(n)` stands for.

    Sizes that turn up together are numbered as in `dimensions`, and not by their old names.
    """

    def __init__(self, dimensions: Sequence[Expr]) -> None:
        self.sizes: list[Expr] = []
        self._rank = {extent.atom: n for n, extent in reversed(list(enumerate(dimensions)))}
        self._done: dict[Expr, Expr] = {}

    def __call__(self, value: Expr) -> Expr:
        if not value.symbols:
            return value
        if value not in self._done:
            atoms = dict.fromkeys(atom for atoms, _ in value.terms for atom in atoms)
            new = {a: self._atom(a) for a in sorted(atoms, key=lambda a: self._rank.get(a, len(self._rank)))}
            self._done[value] = total(product(new[atom] for atom in atoms) * k for atoms, k in value.terms)
        return self._done[value]

    def _atom(self, atom: Atom) -> Expr:
        if _is_a_size(atom):
            if from_atom(atom) not in self.sizes:
                self.sizes.append(from_atom(atom))
            return size_argument(self.sizes.index(from_atom(atom)))
        if isinstance(atom, Call):
            return call(atom.function, *map(self, atom.arguments))
        return variable(atom.name, self(from_atom(atom).extent))
