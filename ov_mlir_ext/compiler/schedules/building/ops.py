"""Creates a kernel's MLIR ops one at a time. Data is a `Val`. An index stays an `Expr` until an op needs its value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ov_mlir_ext.compiler import mlir
from ov_mlir_ext.compiler.mlir import ir
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import (
    ONE,
    ZERO,
    Call,
    Expr,
    Monomial,
    Symbol,
    equal,
    maximum,
    variable,
)
from ov_mlir_ext.program.translator import Translator

_INDEX_OPS = {"add": "arith.addi", "mul": "arith.muli", "min": "arith.minsi", "max": "arith.maxsi", "xor": "arith.xori"}
_EQUAL, _NOT_EQUAL, _AT_LEAST, _FLOAT_EQUAL, _FLOAT_GREATER = 0, 1, 5, 1, 2


@dataclass(frozen=True, eq=False)
class Val:
    """A scalar or vector SSA value. Python's operators build float arithmetic."""

    builder: OpBuilder
    value: mlir.Value
    dtype: DType
    width: int = 1

    def __add__(self, other: Val | float) -> Val:
        return self.builder.arithmetic("arith.addf", self, other)

    def __sub__(self, other: Val | float) -> Val:
        return self.builder.arithmetic("arith.subf", self, other)

    def __mul__(self, other: Val | float) -> Val:
        return self.builder.arithmetic("arith.mulf", self, other)

    def __truediv__(self, other: Val | float) -> Val:
        return self.builder.arithmetic("arith.divf", self, other)

    def __rtruediv__(self, other: float) -> Val:
        return self.builder.arithmetic("arith.divf", other, self)

    def __neg__(self) -> Val:
        return self.builder.arithmetic("arith.negf", self)

    def equals(self, number: float) -> Val:
        return self.builder.arithmetic("arith.cmpf", self, number, dtype=DType.BOOL, predicate=_FLOAT_EQUAL)

    def exceeds(self, number: float) -> Val:
        return self.builder.arithmetic("arith.cmpf", self, number, dtype=DType.BOOL, predicate=_FLOAT_GREATER)

    def split(self, width: int) -> list[Val]:
        if width == self.width:
            return [self]
        return [self.builder.vector([self[start + n] for n in range(width)]) for start in range(0, self.width, width)]

    def __getitem__(self, lane: int) -> Val:
        if self.width == 1:
            return self
        return self.builder.op("vector.extract", [self], self.dtype, static_position=ir.DenseI64ArrayAttr.get([lane]))


@dataclass(frozen=True)
class Memory:
    """A flat buffer in global or shared memory. Other phases of a chain may use one that isn't `is_settled`."""

    builder: OpBuilder
    value: mlir.Value
    dtype: DType
    is_settled: bool = True

    def load(self, offset: Expr, width: int = 1, is_read_once: bool = False) -> Val:
        """Loads a vector. `offset` must be a multiple of `width`."""
        hint = {"nontemporal": ir.BoolAttr.get(True)} if is_read_once and self.is_settled else {}
        name = "vector.load" if width > 1 else "memref.load"
        return self.builder.op(name, [self, offset], self.dtype, width, **hint)

    def store(self, offset: Expr, value: Val) -> None:
        self.builder.statement("vector.store" if value.width > 1 else "memref.store", [value, self, offset])


Operand = Val | Memory | Expr


class OpBuilder(Translator[Val]):
    """Appends ops to the current block. Calling it with an `Expr` gives that index's value."""

    def __init__(self) -> None:
        super().__init__()
        self._block: Any = None
        self._types: dict[tuple[DType, int], Any] = {}
        self._symbols: dict[Symbol, Val] = {}
        self._ages: dict[Symbol, int] = {}  # higher for a variable of a deeper loop

    def _type(self, dtype: DType, width: int = 1) -> Any:
        if (key := (dtype, width)) not in self._types:
            self._types[key] = ir.Type.parse(dtype.value if width == 1 else f"vector<{width}x{dtype.value}>")
        return self._types[key]

    def statement(
        self, name: str, operands: Sequence[Operand], results: Sequence[Any] = (), regions: int = 0, **attributes: Any
    ) -> mlir.Operation:
        values = [(self(operand) if isinstance(operand, Expr) else operand).value for operand in operands]
        return ir.Operation.create(
            name, results, values, attributes, regions=regions, ip=ir.InsertionPoint(self._block)
        )

    def op(self, name: str, operands: Sequence[Operand], dtype: DType, width: int = 1, **attributes: Any) -> Val:
        return Val(
            self, self.statement(name, operands, [self._type(dtype, width)], **attributes).results[0], dtype, width
        )

    def number(self, value: float, dtype: DType = DType.F32) -> Val:
        type_ = self._type(dtype)
        attribute = ir.FloatAttr.get(type_, value) if dtype.is_float else ir.IntegerAttr.get(type_, int(value))
        return self.op("arith.constant", [], dtype, value=attribute)

    def widen(self, value: Val | float, width: int, dtype: DType = DType.F32) -> Val:
        value = value if isinstance(value, Val) else self.number(value, dtype)
        return value if value.width == width else self.op("vector.broadcast", [value], value.dtype, width)

    def vector(self, parts: Sequence[Val]) -> Val:
        return parts[0] if len(parts) == 1 else self.op("vector.from_elements", parts, parts[0].dtype, len(parts))

    def in_words(self, run: Val) -> Val:
        """Reinterprets a vector's bits as i32 words."""
        count = run.width * run.dtype.bits // 32
        if count > 1:
            return self.op("vector.bitcast", [run], DType.I32, count)
        (word,) = self.statement("vector.bitcast", [run], [ir.Type.parse("vector<1xi32>")]).results
        place = ir.DenseI64ArrayAttr.get([0])
        return self.op("vector.extract", [Val(self, word, DType.I32)], DType.I32, static_position=place)

    def joined(self, runs: Sequence[Val]) -> Val:
        return runs[0] if len(runs) == 1 else self.vector([part for run in runs for part in run.split(1)])

    def arithmetic(
        self, name: str, *operands: Val | float, dtype: DType | None = None, predicate: int | None = None
    ) -> Val:
        """Builds an elementwise op.

        Scalars are broadcast. Unless given, the result's type is that of the last operand.
        """
        width = max(operand.width if isinstance(operand, Val) else 1 for operand in operands)
        values = [self.widen(operand, width) for operand in operands]
        attributes = {} if predicate is None else {"predicate": ir.IntegerAttr.get(self._type(DType.I64), predicate)}
        return self.op(name, values, dtype or values[-1].dtype, width, **attributes)

    def multiply_add(self, a: Val | float, b: Val | float, c: Val | float) -> Val:
        """An FMA where the hardware has one, and a multiply and an add elsewhere. It is never emulated."""
        width = max(operand.width if isinstance(operand, Val) else 1 for operand in (a, b, c))
        flags = ir.Attribute.parse("#arith.fastmath<contract>")
        return self.op(
            "math.fma", [self.widen(operand, width) for operand in (a, b, c)], DType.F32, width, fastmath=flags
        )

    def dot(self, left: Val, right: Val, start: Val | float = 0) -> Val:
        total = self.widen(start, 1)
        for lane in range(left.width):
            total = self.multiply_add(left[lane], right[lane], total)
        return total

    def select(self, condition: Val | Expr, then: Val | float, otherwise: Val | float) -> Val:
        return self.arithmetic("arith.select", self.truth(condition), then, otherwise)

    def convert_float(self, value: Val, dtype: DType) -> Val:
        """Converts a narrow float to f32, or f32 to a narrow float."""
        if value.dtype is dtype:
            return value
        return self.arithmetic("arith.extf" if dtype is DType.F32 else "arith.truncf", value, dtype=dtype)

    # Index expressions become ops here.

    def constant(self, value: int) -> Val:
        return self.number(value, DType.INDEX)

    def symbol(self, symbol: Symbol) -> Val:
        return self._symbols[symbol]

    def apply(self, function: str, *arguments: Expr) -> Val:
        first = arguments[0]
        if function == "floordiv":
            divisor = arguments[1]
            is_signed = first.bounds[0] < 0 or divisor.bounds[0] < 0
            # Index arithmetic may be hoisted out of the loop that an empty dimension skips, so 0 never divides.
            safe = maximum(divisor, 1) if divisor.bounds[0] >= 0 else divisor + equal(divisor, 0)
            return self.op("arith.floordivsi" if is_signed else "arith.divui", [first, safe], DType.INDEX)
        if function == "select":
            return self.op("arith.select", [self.truth(first), *arguments[1:]], DType.INDEX)
        if function in ("zero", "nonnegative"):
            holds = self._compare_to_zero(first, _EQUAL if function == "zero" else _AT_LEAST)
            return self.op("arith.select", [holds, ONE, ZERO], DType.INDEX)
        return self.op(_INDEX_OPS[function], arguments, DType.INDEX)

    def lateness(self, term: tuple[Monomial, int]) -> float:
        """Ranks the terms of inner loops last, so that the sum of the others is loop-invariant."""
        return max((self._ages.get(s, -1) for atom in term[0] for s in atom.symbols), default=math.inf)

    def _compare_to_zero(self, value: Expr, predicate: int) -> Val:
        return self.arithmetic("arith.cmpi", self(value), self(0), dtype=DType.BOOL, predicate=predicate)

    def truth(self, condition: Val | Expr) -> Val:
        if isinstance(condition, Val):
            return condition
        if len(condition.terms) == 1 and condition.terms[0][1] == 1 and condition.terms[0][0]:
            atoms = condition.terms[0][0]
            if all(isinstance(atom, Call) and atom.function == "nonnegative" for atom in atoms):
                tests = [
                    self._compare_to_zero(atom.arguments[0], _AT_LEAST) for atom in atoms if isinstance(atom, Call)
                ]
                return reduce(lambda a, b: self.arithmetic("arith.andi", a, b), tests)
        return self._compare_to_zero(condition, _NOT_EQUAL)

    def pin(self, value: Val | Expr, extent: Expr | int) -> Expr:
        """Wraps a run-time value in a new index variable, with the promise that it lies from 0 up to `extent`.

        The index algebra uses that range to drop bounds checks and divisions. The value is also computed only once.
        """
        if isinstance(value, Expr) and value.constant is not None:
            return value
        pinned = variable(f"k{len(self._symbols)}", extent)
        if pinned is not ZERO:
            known = self(value) if isinstance(value, Expr) else value
            self._ages[pinned.symbol] = len(self._symbols)
            self._symbols[pinned.symbol] = known
        return pinned
