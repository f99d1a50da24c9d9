"""How one element of a tensor is computed: the regions of linalg ops, in a form that fusion can substitute into.

Besides the `arith` and `math` ops, under their MLIR names, a node is one of:

    constant      `detail` is its value as text, so that NaN and -0.0 intern properly
    index         the value of `indices[0]`
    load          the element of `detail` at `indices`
    choose        `operands[0]` if `indices[0]` holds, else `operands[1]`; only the chosen one is computed
    let           `operands[1]`, with the variable `indices[0]` set to `operands[0]`, clamped to its range
    placed        as `let`, but only as a whole stored value: it moves the store by `indices[1]`, and drops it if
                  `operands[0]` is out of the variable's range
    reduce        `operands[0]` combined by the op `detail` over the variable `indices[0]`
    retype        a float that is declared narrower than `operands[0]`, but needn't be rounded
    multiply_add  a * b + c, fused or not
    field         the 4 bits number `indices[0]` of the word `operands[0]`
    nibble        the 4-bit `operands[0]` as an i32 from 0 to 15
    from_e4m3, from_e5m2   the 8-bit float whose bits are the i8 `operands[0]`
    attention     see `graph.attention`
    scan, sort, scatter   see `kernels.Lines`; `indices[0]` is the position, and `detail` the combiner
    recurrence, part, slot   see `recurrences.py`; a slot's number is its `detail`, and its position `indices[0]`
    product       the matrix product's element, inside an epilogue or a score
    value         something that a schedule already holds in a register
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ZERO, Expr, Symbol, intern

LINE_OPS = ("scan", "sort", "scatter")
_BOUND_VARIABLES = dict.fromkeys(("let", "placed", "reduce", "part", *LINE_OPS), slice(0, 1))
_BOUND_VARIABLES |= {"attention": slice(2, None), "recurrence": slice(1, None)}


class Scalar:
    """A formula for one element. It is interned: equal computations are the same object."""

    def __init__(
        self, op: str, dtype: DType, operands: tuple[Scalar, ...], indices: tuple[Expr, ...], detail: Any
    ) -> None:
        self.op, self.dtype, self.operands, self.indices, self.detail = op, dtype, operands, indices, detail
        self.bound = [v for v in indices[_BOUND_VARIABLES.get(op, slice(0))] if v is not ZERO]
        mentioned = frozenset().union(*(part.symbols for part in operands), *(i.symbols for i in indices))
        self.symbols: frozenset[Symbol] = mentioned - {v.symbol for v in self.bound}

    def depends_on(self, variable: Expr) -> bool:
        return not self.symbols.isdisjoint(variable.symbols)

    def with_parts(self, operands: Sequence[Scalar], indices: Sequence[Expr] | None = None) -> Scalar:
        indices = self.indices if indices is None else indices
        if self.op == "choose":
            return choose(indices[0], *operands)
        return node(self.op, self.dtype, operands, indices, self.detail)

    def substitute(self, values: Mapping[Symbol, Expr]) -> Scalar:
        """Replaces free variables. A bound variable's name is used by no other binder, so none is captured."""
        done: dict[Scalar, Scalar] = {}

        def visit(scalar: Scalar) -> Scalar:
            if scalar.symbols.isdisjoint(values):
                return scalar
            if scalar not in done:
                indices = [index.substitute(values) for index in scalar.indices]
                done[scalar] = scalar.with_parts([visit(operand) for operand in scalar.operands], indices)
            return done[scalar]

        return visit(self)

    def rewrite(self, rule: Callable[[Scalar], Scalar], done: dict[Scalar, Scalar] | None = None) -> Scalar:
        """Applies `rule` to every node, operands first."""
        done = {} if done is None else done
        if self not in done:
            operands = [operand.rewrite(rule, done) for operand in self.operands]
            done[self] = rule(self if tuple(operands) == self.operands else self.with_parts(operands))
        return done[self]

    def replace(self, old: Scalar, new: Scalar) -> Scalar:
        return self.rewrite(lambda scalar: new if scalar is old else scalar)

    def walk(self) -> Iterator[Scalar]:
        """Each node once, users first."""
        seen, stack = {self}, [self]
        while stack:
            scalar = stack.pop()
            yield scalar
            fresh = [operand for operand in dict.fromkeys(scalar.operands) if operand not in seen]
            seen.update(fresh)
            stack.extend(reversed(fresh))

    def find(self, op: str) -> list[Scalar]:
        return [scalar for scalar in self.walk() if scalar.op == op]

    def guarded_loads(self) -> set[Scalar]:
        """The loads whose indices are valid only inside a `choose` or a `let`, so that they can't be moved out."""
        inner = [*self.find("choose"), *(let.operands[1] for let in self.find("let"))]
        return {load for part in inner for load in part.find("load")}

    @property
    def unwidened(self) -> Scalar:
        """The formula without its outer float extensions, which are free: kernels compute in f32."""
        return self.operands[0].unwidened if self.op == "arith.extf" else self

    @property
    def number(self) -> float | int | None:
        if self.op != "constant":
            return None
        return float(self.detail) if self.dtype.is_float else int(self.detail)


def node(
    op: str, dtype: DType, operands: Sequence[Scalar] = (), indices: Sequence[Expr] = (), detail: Hashable = None
) -> Scalar:
    return intern(Scalar, op, dtype, tuple(operands), tuple(indices), detail)


def constant(value: float, dtype: DType) -> Scalar:
    return node("constant", dtype, detail=repr(float(value) if dtype.is_float else int(value)))


def arithmetic(op: str, *operands: Scalar) -> Scalar:
    """An op whose result has the type of its last operand."""
    return node(op, operands[-1].dtype, operands)


def is_equal(a: Scalar, b: Scalar) -> Scalar:
    """Compares two floats for equality."""
    return node("arith.cmpf", DType.BOOL, [a, b], detail=_FLOAT_EQUAL)


def signed_nibble(nibble: Scalar) -> Scalar:
    eight = constant(8, DType.I32)
    return arithmetic("arith.subi", arithmetic("arith.xori", nibble, eight), eight)


def index_value(value: Expr, dtype: DType = DType.INDEX) -> Scalar:
    if value.constant is not None:
        return constant(value.constant, dtype)
    index = node("index", DType.INDEX, indices=[value])
    return index if dtype is DType.INDEX else node("arith.index_cast", dtype, [index])


def choose(condition: Expr, then: Scalar, otherwise: Scalar) -> Scalar:
    if condition.constant is not None or then is otherwise:
        return otherwise if condition is ZERO else then
    return node("choose", then.dtype, [then, otherwise], [condition])


def only_where(condition: Expr, then: Scalar, otherwise: Scalar) -> Scalar:
    """As `choose`, but both sides are computed, so it needs no branch."""
    if condition.constant is not None:
        return choose(condition, then, otherwise)
    return arithmetic("arith.select", resize(index_value(condition, DType.I32), DType.BOOL), then, otherwise)


def resize(value: Scalar, dtype: DType, unsigned: bool = False) -> Scalar:
    """Converts an integer or a boolean to another width."""
    if value.dtype is dtype:
        return value
    if dtype is DType.BOOL:
        return node("arith.cmpi", dtype, [value, constant(0, value.dtype)], detail=NOT_EQUAL)
    if DType.INDEX in (value.dtype, dtype):
        return node("arith.index_cast", dtype, [value])
    if value.dtype is DType.BOOL or value.dtype.bits < dtype.bits:
        return node("arith.extui" if unsigned or value.dtype is DType.BOOL else "arith.extsi", dtype, [value])
    return node("arith.trunci", dtype, [value])


# What each kind of reduction starts from. Infinity stands for the limit of a signed integer type too.
COMBINERS: dict[str, float] = {
    **dict.fromkeys(["arith.addf", "arith.addi", "arith.ori", "arith.xori", "arith.maxui"], 0),
    **dict.fromkeys(["arith.mulf", "arith.muli"], 1),
    **dict.fromkeys(["arith.andi", "arith.minui"], -1),
    **dict.fromkeys(["arith.maximumf", "arith.maxnumf", "arith.maxsi"], float("-inf")),
    **dict.fromkeys(["arith.minimumf", "arith.minnumf", "arith.minsi"], float("inf")),
}


def identity_of(combiner: str, dtype: DType) -> Scalar:
    start, limit = COMBINERS[combiner], 2 ** (dtype.bits - 1)
    if dtype is DType.BOOL:
        return constant(start != 0, dtype)
    return constant(start if dtype.is_float else max(-limit, min(start, limit - 1)), dtype)


NOT_EQUAL = 1  # arith.cmpi's predicate
_FLOAT_EQUAL = 1  # arith.cmpf's
PRODUCT = node("product", DType.F32)
PRODUCTS = (PRODUCT, node("product", DType.F32, detail=1))  # one for each right operand of a GEMM
