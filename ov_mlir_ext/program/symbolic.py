"""Integer expressions for sizes and indices.

An `Expr` is a polynomial over atoms, kept in one normal form and interned, so `is` tells equality. A remainder
is spelled `x - c * (x // c)`: splitting an index and flattening it again then cancels by plain arithmetic, also
where `c` is a run-time size, which MLIR's affine maps can't express.
"""

from __future__ import annotations

import math
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeVar

T = TypeVar("T")
Bounds = tuple[float, float]
LARGEST_SIZE = 2**31 - 1

_interned: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_intern_lock = threading.RLock()
_remembered = lru_cache(maxsize=32768)  # the layers of a model, and the lines of a tile, repeat the same arithmetic


def intern(kind: Callable[..., T], *fields: Hashable) -> T:
    """The one live `kind(*fields)`."""
    key = (kind, *fields)
    with _intern_lock:
        found: T | None = _interned.get(key)
        if found is None:
            found = _interned[key] = kind(*fields)
        return found


class Symbol:
    """A value from 0 up to `extent`, exclusive. One with no extent is a tensor's size."""

    def __init__(self, name: str, extent: Expr | None) -> None:
        self.name, self.extent = name, extent
        # Terms are sorted by `order`, so it must be the same in every process.
        self.order = hash((zlib.crc32(name.encode()), extent.order if extent else 0))
        self.bounds: Bounds = (0, max(extent.bounds[1] - 1, 0) if extent else LARGEST_SIZE)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset([self])

    def __reduce__(self) -> tuple[Any, ...]:
        return intern, (Symbol, self.name, self.extent)

    def __repr__(self) -> str:
        return self.name


class Call:
    """An operation that is no polynomial: one of the keys of `_CALLS`."""

    def __init__(self, function: str, arguments: tuple[Expr, ...]) -> None:
        self.function, self.arguments = function, arguments
        self.order = hash((zlib.crc32(function.encode()), *(a.order for a in arguments)))
        self.symbols: frozenset[Symbol] = frozenset().union(*(a.symbols for a in arguments))
        self.bounds = _call_bounds(function, [a.bounds for a in arguments])

    def __reduce__(self) -> tuple[Any, ...]:
        return intern, (Call, self.function, self.arguments)

    def __repr__(self) -> str:
        return f"{self.function}({', '.join(map(repr, self.arguments))})"


Atom = Symbol | Call
Monomial = tuple[Atom, ...]


class Expr:
    """A sum of integer multiples of products of atoms. Conditions are expressions that are 0 or 1."""

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.order: int = hash(tuple((*(a.order for a in atoms), k, k < 0, abs(k)) for atoms, k in terms))
        self.symbols: frozenset[Symbol] = frozenset().union(*(a.symbols for atoms, _ in terms for a in atoms))
        self.constant: int | None = None if any(atoms for atoms, _ in terms) else sum(k for _, k in terms)
        is_an_atom = len(terms) == 1 and len(terms[0][0]) == 1 and terms[0][1] == 1
        self.atom: Atom | None = terms[0][0][0] if is_an_atom else None

    @property
    def symbol(self) -> Symbol:
        atom = self.atom
        assert isinstance(atom, Symbol), self
        return atom

    @cached_property
    def extent(self) -> Expr:
        """How many values an index variable takes. `variable` gives 0 for one that takes a single value."""
        return ONE if self is ZERO else self.symbol.extent or ZERO

    @cached_property
    def factor(self) -> int:
        """A number that always divides the value; 0 for zero."""
        return math.gcd(*(k for _, k in self.terms))

    @cached_property
    def bounds(self) -> Bounds:
        low, high = _interval(self)
        tighter = _interval(_name_remainders(self))
        return max(low, tighter[0]), min(high, tighter[1])

    def depends_on(self, variable: Expr) -> bool:
        return not self.symbols.isdisjoint(variable.symbols)

    def substitute(self, values: Mapping[Symbol, Expr]) -> Expr:
        if self.symbols.isdisjoint(values):
            return self
        return _substituted(self, tuple(map(values.get, self.symbols)))

    def __add__(self, other: Expr | int) -> Expr:
        return _sum(self, other)

    def __mul__(self, other: Expr | int) -> Expr:
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr | int) -> Expr:
        return _difference(self, other)

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __floordiv__(self, other: Expr | int) -> Expr:
        return _floor_divide(self, expr(other))

    def __mod__(self, other: Expr | int) -> Expr:
        return self - (self // other) * other

    def __reduce__(self) -> tuple[Any, ...]:
        return intern, (Expr, self.terms)

    def __repr__(self) -> str:
        terms = ("*".join(map(repr, [k, *atoms] if k != 1 or not atoms else atoms)) for atoms, k in self.terms)
        return " + ".join(terms) or "0"


def _monomial(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.order))


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Expr:
    summed: dict[Monomial, int] = {}
    for atoms, k in terms:
        summed[atoms] = summed.get(atoms, 0) + k
    kept = [term for term in summed.items() if term[1]]
    kept.sort(key=lambda term: (-len(term[0]), [atom.order for atom in term[0]]))
    return intern(Expr, tuple(kept))


def expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else _number(value)


@_remembered
def _number(value: int) -> Expr:
    return polynomial([((), int(value))])


@_remembered
def _sum(left: Expr, right: Expr | int) -> Expr:
    return polynomial([*left.terms, *expr(right).terms])


@_remembered
def _difference(left: Expr, right: Expr | int) -> Expr:
    return polynomial([*left.terms, *((atoms, -k) for atoms, k in expr(right).terms)])


@_remembered
def _product(left: Expr, right: Expr | int) -> Expr:
    return polynomial((_monomial(a + b), j * k) for a, j in left.terms for b, k in expr(right).terms)


@_remembered
def _substituted(value: Expr, replacements: tuple[Expr | None, ...]) -> Expr:
    """The value with its symbols replaced. `replacements` are in the order of the value's symbols."""
    values = {symbol: new for symbol, new in zip(value.symbols, replacements, strict=True) if new is not None}

    def replaced(atom: Atom) -> Expr:
        if isinstance(atom, Symbol):
            return values.get(atom) or from_atom(atom)
        return call(atom.function, *(a.substitute(values) for a in atom.arguments))

    return total(product(map(replaced, atoms)) * k for atoms, k in value.terms)


@_remembered
def from_atom(atom: Atom) -> Expr:
    return intern(Expr, (((atom,), 1),))


ZERO, ONE = expr(0), expr(1)


def size(name: str) -> Expr:
    return from_atom(intern(Symbol, name, None))


@_remembered
def variable(name: str, extent: Expr | int) -> Expr:
    return ZERO if expr(extent) is ONE else from_atom(intern(Symbol, name, expr(extent)))


def total(values: Iterable[Expr]) -> Expr:
    return polynomial(term for value in values for term in value.terms)


def product(values: Iterable[Expr]) -> Expr:
    result = ONE
    for value in values:
        result = result * value
    return result


def ceil_divide(value: Expr | int, divisor: Expr | int) -> Expr:
    return (expr(value) + divisor - 1) // divisor


def truncating_divide(value: Expr, divisor: Expr) -> Expr:
    return select(less(value * divisor, 0), -(-value // divisor), value // divisor)


def _call(function: str, *arguments: Expr) -> Expr:
    atom = intern(Call, function, arguments)
    low, high = atom.bounds
    return expr(int(low)) if low == high else from_atom(atom)


# Division


def _divide_monomial(atoms: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(atoms)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _split_multiples(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """`(q, r)` with `value = q * divisor + r`, where `q` takes the multiples that can be seen term by term."""
    lead, lead_factor = divisor.terms[0]
    quotient, rest = ZERO, value
    for atoms, k in value.terms:
        others = _divide_monomial(atoms, lead)
        if others is not None and k % lead_factor == 0:
            part = polynomial([(others, k // lead_factor)])
            smaller = rest - part * divisor
            if len(smaller.terms) < len(rest.terms):
                quotient, rest = quotient + part, smaller
    return quotient, rest


def _drop_low_digits(value: Expr, divisor: int) -> tuple[Expr, int]:
    """Simplifies a division: `(a, g)` with `value // g == a`, for the largest `g` found that divides `divisor`.

    For example, (8 * x + y) // 32 with y below 8 is x // 4. Any `g` divides a `divisor` of 0.
    """
    candidates, common = [], divisor
    for k in sorted((abs(k) for atoms, k in value.terms if atoms), reverse=True):
        common = math.gcd(common, k)
        candidates.append(common)
    for g in dict.fromkeys(g for g in candidates if g > 1):
        high_part, low_part = _split_multiples(value, expr(g))
        low, high = low_part.bounds
        if low // g == high // g:
            return high_part + int(low // g), g
    return value, 1


@_remembered
def _floor_divide(value: Expr, divisor: Expr) -> Expr:
    if divisor is ZERO:  # only in the indices of an empty tensor, which nothing reads
        return ZERO
    c = divisor.constant
    if c is not None and c < 0:
        return _floor_divide(-value, -divisor)
    quotient, rest = _split_multiples(value, divisor)
    if rest is ZERO:
        return quotient
    if c is None:
        if rest.bounds[0] >= 0 and proves_less(rest, divisor):
            return quotient
        smaller, g = _drop_low_digits(rest, divisor.factor)
        return quotient + (smaller // (divisor // g) if g > 1 else _divide_once(rest, divisor))
    whole = dict(rest.terms).get((), 0) // c
    quotient, rest = quotient + whole, rest - whole * c
    low, high = rest.bounds
    if low // c == high // c:
        return quotient + int(low // c)
    smaller, g = _drop_low_digits(rest, c)
    return quotient + (smaller // (c // g) if g > 1 else _divide_once(rest, divisor))


def _divide_once(value: Expr, divisor: Expr) -> Expr:
    inner = value.atom
    if isinstance(inner, Call) and inner.function == "floordiv" and divisor.bounds[0] >= 0:
        return inner.arguments[0] // (inner.arguments[1] * divisor)
    return _call("floordiv", value, divisor)


# Ranges


def _times(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def _interval(value: Expr) -> Bounds:
    low: float = 0
    high: float = 0
    for atoms, k in value.terms:
        term: Bounds = (k, k)
        for atom in atoms:
            term = _times(term, atom.bounds)
        low, high = low + term[0], high + term[1]
    return low, high


def _call_bounds(function: str, arguments: Sequence[Bounds]) -> Bounds:
    lows, highs = zip(*arguments, strict=True)
    match function:
        case "floordiv" if lows[1] >= 0:
            corners = [x // max(d, 1) for x in arguments[0] for d in arguments[1]]
            return min(corners), max(corners)
        case "floordiv":
            largest = max(abs(lows[0]), abs(highs[0]))
            return -largest, largest
        case "min":
            return min(lows), min(highs)
        case "max":
            return max(lows), max(highs)
        case "select":
            return min(lows[1:]), max(highs[1:])
        case "broadcast":
            return 0 if min(lows) < 1 else max(lows), max(highs)
        case "xor":
            return 0, 2 ** int(max(highs)).bit_length() - 1
    return 0, 1


def _quotients(value: Expr) -> list[Call]:
    found = (atom for atoms, _ in value.terms for atom in atoms)
    return list(dict.fromkeys(a for a in found if isinstance(a, Call) and a.function == "floordiv"))


def _name_remainders(value: Expr) -> Expr:
    """Replaces each `x - c * (x // c)` with a variable below `c`, whose range a plain interval sum would lose."""
    quotients = _quotients(value)
    for quotient in sorted(quotients, key=lambda q: -q.arguments[1].bounds[1]):
        numerator, divisor = quotient.arguments
        if divisor.bounds[0] < 0:
            continue
        readings = [(numerator, divisor)]
        for other in quotients:  # x // 32 is also (x // 4) // 8
            ratio, left = _split_multiples(divisor, other.arguments[1])
            if other is not quotient and other.arguments[0] is numerator and left is ZERO:
                readings.append((from_atom(other), ratio))
        for x, c in readings:
            weight, _ = _split_multiples(-value, from_atom(quotient) * c)
            without = value - weight * (x - c * from_atom(quotient))
            if weight is not ZERO and len(without.terms) < len(value.terms) - 1:
                value = without + weight * variable(f"remainder{quotient.order}", c)
                break
    return value


def _largest(atom: Atom) -> Expr | None:
    """An upper limit of an index in terms of sizes."""
    if isinstance(atom, Symbol):
        return atom.extent - 1 if atom.extent else None
    if atom.function == "min":
        return next((a for a in atom.arguments if all(s.extent is None for s in a.symbols)), None)
    if atom.function == "floordiv" and isinstance(inner := atom.arguments[0].atom, Symbol) and inner.extent:
        count, left = _split_multiples(inner.extent, atom.arguments[1])
        return count - 1 if left is ZERO else None
    return None


@_remembered
def proves_less(a: Expr | int, b: Expr | int) -> bool:
    """Whether `a < b` always holds. False also means "can't tell"."""
    slack = expr(b) - a - 1
    if slack.bounds[0] >= 0:
        return True
    least = []
    for atoms, k in _name_remainders(slack).terms:
        limits = [_largest(atom) if k < 0 and atom.bounds[0] >= 0 else None for atom in atoms]
        if any(atom.bounds[0] < 0 for atom in atoms):
            limits = [None] * len(atoms)
        least.append(product(limit or from_atom(atom) for limit, atom in zip(limits, atoms, strict=True)) * k)
    return total(least).bounds[0] >= 0


# Conditions and choices


@_remembered
def less(a: Expr | int, b: Expr | int) -> Expr:
    if proves_less(a, b):
        return ONE
    if proves_less(b, expr(a) + 1):
        return ZERO
    return _call("nonnegative", _drop_low_digits(expr(b) - a - 1, 0)[0])


@_remembered
def equal(a: Expr | int, b: Expr | int) -> Expr:
    difference = expr(a) - b
    if difference is ZERO:
        return ONE
    if difference.bounds[0] > 0 or difference.bounds[1] < 0:
        return ZERO
    if difference.atom is not None and difference.bounds == (0, 1):
        return ONE - difference
    return _call("zero", difference if difference.terms[0][1] > 0 else -difference)


def _is_last_value(limit: Expr, of: Expr) -> bool:
    """Whether `limit` is what an index is clamped to, for an axis of just the variable's extent."""
    atom = of.atom
    return isinstance(atom, Symbol) and atom.extent is not None and limit is maximum(atom.extent - 1, 0)


@_remembered
def minimum(a: Expr | int, b: Expr | int) -> Expr:
    a, b = expr(a), expr(b)
    if proves_less(a, b + 1) or _is_last_value(b, of=a):
        return a
    return (
        b if proves_less(b, a + 1) or _is_last_value(a, of=b) else _call("min", *sorted((a, b), key=lambda e: e.order))
    )


@_remembered
def maximum(a: Expr | int, b: Expr | int) -> Expr:
    a, b = expr(a), expr(b)
    if proves_less(a, b + 1):
        return b
    return a if proves_less(b, a + 1) else _call("max", *sorted((a, b), key=lambda e: e.order))


def select(condition: Expr, then: Expr | int, otherwise: Expr | int) -> Expr:
    then, otherwise = expr(then), expr(otherwise)
    if condition.constant is not None or then is otherwise:
        return otherwise if condition is ZERO else then
    if then is ONE and otherwise is ZERO:
        return condition
    return _call("select", condition, then, otherwise)


def xor(a: Expr, b: Expr) -> Expr:
    """Bitwise exclusive or, for values that aren't negative."""
    if a.constant is not None and b.constant is not None:
        return expr(a.constant ^ b.constant)
    return _call("xor", a, b)


def broadcast(*sizes: Expr) -> Expr:
    """The size that NumPy's rule gives, provided that each of `sizes` is that or 1."""
    members: set[Expr] = set()
    for value in sizes:
        atom = value.atom
        members.update(atom.arguments if isinstance(atom, Call) and atom.function == "broadcast" else [value])
    ordered = sorted(members - {ONE}, key=lambda e: e.order)
    fixed = [value for value in ordered if value.constant is not None]
    if fixed or len(ordered) < 2:
        return (fixed or ordered or [ONE])[0]
    return _call("broadcast", *ordered)


_CALLS: dict[str, Callable[..., Expr]] = {
    "floordiv": _floor_divide,
    "min": minimum,
    "max": maximum,
    "select": select,
    "xor": xor,
    "broadcast": broadcast,
    "nonnegative": lambda value: less(-1, value),
    "zero": lambda value: equal(value, 0),
}


def call(function: str, *arguments: Expr) -> Expr:
    return _CALLS[function](*arguments)
