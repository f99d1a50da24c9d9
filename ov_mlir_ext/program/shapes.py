"""Shapes made of expressions: indexing them, and giving them values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from ov_mlir_ext.program.symbolic import ONE, ZERO, Atom, Call, Expr, Symbol, equal, maximum, minimum, product, variable

Shape = tuple[Expr, ...]
Indices = tuple[Expr, ...]
LARGEST_HEAD = 512  # of attention
# Every dynamic size at one of these stands for a program's smallest calls: for one token, and for a few.
SMALL_SIZES = (1, 2)


def axes(shape: Sequence[Expr], prefix: str = "i") -> Indices:
    """An index variable for each dimension."""
    return _axes(tuple(shape), prefix)


@lru_cache(maxsize=4096)
def _axes(shape: Shape, prefix: str) -> Indices:
    return tuple(variable(f"{prefix}{n}", extent) for n, extent in enumerate(shape))


def binding(variables: Sequence[Expr], values: Sequence[Expr]) -> dict[Symbol, Expr]:
    return {v.symbol: value for v, value in zip(variables, values, strict=True) if v is not ZERO}


def flatten(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The row-major offset of these indices."""
    offset = ZERO
    for index, extent in zip(indices, shape, strict=True):
        offset = offset * extent + index
    return offset


def unflatten(offset: Expr, shape: Sequence[Expr]) -> Indices:
    """The indices at a row-major offset that lies inside the shape."""
    indices = [ZERO] * len(shape)
    varying = [n for n, extent in enumerate(shape) if extent is not ONE]
    for n in reversed(varying[1:]):
        offset, indices[n] = offset // shape[n], offset % shape[n]
    if varying:
        indices[varying[0]] = offset
    return tuple(indices)


def reshape_indices(indices: Indices, source: Shape, target: Shape) -> Indices:
    """Where the element at `indices` of `source` lies in `target`. Dimensions that both share pass untouched."""
    target_ends = {product(target[:end]): end for end in range(1, len(target))}
    for end in range(1, len(source)):
        if cut := target_ends.get(product(source[:end])):
            head = reshape_indices(indices[:end], source[:end], target[:cut])
            return head + reshape_indices(indices[end:], source[end:], target[cut:])
    return unflatten(flatten(indices, source), target)


def broadcast_index(index: Expr, extent: Expr, full: Expr) -> Expr:
    """The index into a dimension of size `extent` that broadcasts to `full`. It may turn out to be 1 only at
    run time.
    """
    if extent is ONE:
        return ZERO
    return index if extent is full else minimum(index, maximum(extent - 1, 0))


def broadcasts_to(extent: Expr, full: Expr) -> Expr:
    return maximum(equal(extent, full), equal(extent, 1))


def describe(shape: Sequence[Expr]) -> str:
    return "[" + ",".join("?" if d.constant is None else str(d.constant) for d in shape) + "]"


SIZE_FUNCTIONS: dict[str, Callable[..., int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "xor": operator.xor,
    "select": lambda condition, a, b: a if condition else b,
    "nonnegative": lambda a: int(a >= 0),
    "zero": lambda a: int(a == 0),
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}


class SizeValues:
    """Evaluates expressions for one set of run-time sizes."""

    def __init__(self, values: Mapping[Symbol, int]) -> None:
        self._atoms: dict[Atom, int] = dict(values.items())

    def __call__(self, value: Expr) -> int:
        total, known = 0, self._atoms
        for atoms, term in value.terms:
            for atom in atoms:
                if atom not in known:
                    assert isinstance(atom, Call), atom
                    known[atom] = SIZE_FUNCTIONS[atom.function](*map(self, atom.arguments))
                term *= known[atom]  # noqa: PLW2901
            total += term
        return total
