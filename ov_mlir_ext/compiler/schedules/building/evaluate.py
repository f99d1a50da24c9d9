"""Generates the code of a fused formula inside a kernel, for one element or for a vector of neighbours."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from ov_mlir_ext.compiler.ir.kernels import Contraction, Store, scalars_of
from ov_mlir_ext.compiler.ir.runs import is_run, lane_of
from ov_mlir_ext.compiler.ir.scalar import PRODUCTS, Scalar, arithmetic, constant, index_value, node, resize
from ov_mlir_ext.compiler.ir.scalar_ops import FP8_OPS
from ov_mlir_ext.compiler.schedules.building import fp8
from ov_mlir_ext.compiler.schedules.building.builder import Builder
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.range_notes import RangeNotes
from ov_mlir_ext.compiler.schedules.building.spec import KernelSpec
from ov_mlir_ext.compiler.schedules.building.unpack import biased, fields_of, is_small_integer
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import Expr, Symbol, expr, less, minimum

LOG2_E = math.log2(math.e)
_DISCONTINUOUS = {f"math.{name}" for name in ("floor", "ceil", "round", "roundeven", "trunc")}
_DISCONTINUOUS |= {"arith.remf", "arith.fptosi", "arith.fptoui", "arith.bitcast"}
_NIBBLES = 8  # in a word
_INTEGER_CASTS = ("arith.index_cast", "arith.index_castui", "arith.extsi", "arith.extui", "arith.trunci")


def computed_as(dtype: DType) -> DType:
    """The type in which a kernel computes values of this type.

    Narrow floats are computed in f32, and rounded only by an explicit `truncf` or a store.
    """
    return DType.F32 if dtype.is_float else {DType.INDEX: DType.I64, DType.I4: DType.I32}.get(dtype, dtype)


def is_continuous(values: Iterable[Scalar]) -> bool:
    """Whether a small error in the formulas' operands stays small. An op such as floor could amplify it."""
    return _DISCONTINUOUS.isdisjoint(scalar.op for value in values for scalar in value.walk())


def held(value: Val) -> Scalar:
    """Wraps a value that is already in a register, so that a formula can use it."""
    return node("value", value.dtype, indices=[lane_of(value.width)], detail=value)


def at(value: Scalar, variables: Sequence[Expr], indices: Sequence[Expr]) -> Scalar:
    return value.substitute(binding(variables, indices))


def store_at(store: Store, variables: Sequence[Expr], indices: Sequence[Expr], products: Sequence[Val] = ()) -> Store:
    values, sums = binding(variables, indices), dict(zip(PRODUCTS, map(held, products), strict=False))
    value = store.value.substitute(values)
    return Store(value.rewrite(lambda s: sums.get(s, s)) if sums else value, store.offset.substitute(values))


def aligned_start(offset: Expr, width: int) -> Expr | None:
    """The offset of a vector's first element, if its elements are contiguous and it is aligned to its size."""
    start = offset - lane_of(width)
    return start if is_run(offset, lane_of(width)) and start.factor % width == 0 else None


def _words_of_a_run(load: Scalar, width: int) -> Expr | None:
    """Where a run of 4-bit values starts, if it fills several aligned words."""
    start = load.indices[0] - lane_of(width) // _NIBBLES
    is_whole = width > _NIBBLES and not start.depends_on(lane_of(width)) and start.factor % (width // _NIBBLES) == 0
    return start if is_whole and load.dtype is DType.I32 else None


def free_loads(value: Scalar) -> list[Scalar]:
    """The loads that are valid outside the formula's branches and reductions."""
    guarded = value.guarded_loads()
    return [load for load in value.find("load") if load not in guarded and load.symbols <= value.symbols]


def _lanes(width: int) -> list[dict[Symbol, Expr]]:
    return [binding([lane_of(width)], [expr(n)]) for n in range(width)]


class KernelBuilder(Builder):
    """A builder that can evaluate formulas. One that depends on `lane_of(width)` gives a vector.

    Common subexpressions are computed once in each scope.
    """

    def __init__(self, kind: str, spec: KernelSpec, target: Target) -> None:
        super().__init__(kind, spec, target)
        self.is_relaxed = False  # whether exponentials and divisions may be a few bits off
        self.reads_once = False  # whether loads should pass the first-level cache by
        self._computed: dict[Scalar, Val] = {}
        self._loaded: dict[Scalar, Val] = {}
        self.scoped += [self._computed, self._loaded]
        self.range_notes: RangeNotes | None = None  # of the present task

    def work_groups(self, count: Expr, size: int, loads_early: bool = False) -> Iterator[Expr]:
        for task in super().work_groups(count, size, loads_early):
            self.range_notes = RangeNotes(self) if self.spec.watched else None
            yield task
            if self.range_notes:
                self.range_notes.report(task, count)

    def watch_operand(self, name: Hashable, formula: Scalar, run: Val) -> None:
        """Notes the range of a run of a matrix operand. Call it before rounding the run to f16."""
        if self.range_notes and run.dtype is DType.F32 and formula.unwidened.dtype is not DType.F16:
            self.range_notes.watch(name, run)

    def evaluate(self, value: Scalar, width: int = 1) -> Val:
        return self.widen(self._value(value, width), width)

    def are_settled(self, values: Iterable[Scalar]) -> bool:
        """Whether the formulas can be computed before `wait`."""
        return all(self.inputs[load.detail.position].is_settled for value in values for load in value.find("load"))

    def load_early(self, value: Scalar, width: int) -> None:
        """Starts the loads of a formula that needn't wait any more. `evaluate` then finds them in registers."""
        for load in free_loads(value):
            if self.has_waited or self.inputs[load.detail.position].is_settled:
                self._load(load, width if load.depends_on(lane_of(width)) else 1)

    def prefetch(self, values: Iterable[Scalar], width: int) -> None:
        """Asks for the formulas' runs in the last-level cache. All phases share it, so this may come before `wait`."""
        if self.has_waited or not self.target.has_prefetch:
            return
        for load in (load for value in values for load in free_loads(value)):
            if start := aligned_start(load.indices[0], width):
                memory = replace(self.inputs[load.detail.position], is_settled=True)
                self.primitive("prefetch", [memory, start], of_type=memory.dtype)

    def _load(self, load: Scalar, width: int) -> Val | None:
        """A run as it lies in memory, or None unless one access gives it."""
        if load not in self._loaded:
            memory = self.inputs[load.detail.position]
            if start := aligned_start(load.indices[0], width):
                self._loaded[load] = memory.load(start, width, self.reads_once)
            elif words := _words_of_a_run(load, width):
                self._loaded[load] = memory.load(words, width // _NIBBLES)
        return self._loaded.get(load)

    def stored_value(self, store: Store, width: int) -> Val:
        """The value that a store writes, in the output's type."""
        value, dtype = store.value, self.output.dtype
        if value.op == "arith.truncf" and value.dtype is dtype:
            value = value.operands[0]
        if dtype.is_float:
            run = self.evaluate(value, width)
            if self.range_notes and self.spec.watched[number := self.outputs.index(self.output)]:
                self.range_notes.watch(number, run)
            return self.convert_float(run, dtype)
        return self.evaluate(resize(value, dtype, self.spec.output_is_unsigned), width)

    def write(self, store: Store, width: int, only_if: Expr) -> None:
        """Computes a store's value, and writes it.

        Computes first and then branches, so the indices must be valid even where nothing is stored.
        """
        if store.value.op == "placed":
            self._write_placed(store, width, only_if)
            return
        result = self.stored_value(store, width)
        for _ in self.when(only_if):
            if start := aligned_start(store.offset, width):
                self.output.store(start, result)
            else:
                for n, lane in enumerate(_lanes(width)):
                    self.output.store(store.offset.substitute(lane), result[n])

    def _write_placed(self, store: Store, width: int, only_if: Expr) -> None:
        (position, value), (index, distance) = store.value.operands, store.value.indices
        if position.depends_on(lane_of(width)):
            for lane in _lanes(width):
                self._write_placed(Store(store.value.substitute(lane), store.offset.substitute(lane)), 1, only_if)
            return
        wanted = self.index_from(position, index.extent + 1)
        nearest = self.pin(minimum(wanted, index.extent - 1), index.extent)
        moved = store_at(Store(value, store.offset + distance), [index], [nearest])
        self.write(moved, width, only_if * less(wanted, index.extent))

    def index_from(self, value: Scalar, extent: Expr) -> Expr:
        """Computes an i32 formula as an index. One that is negative, or not below `extent`, gives the last."""
        last = self.op("arith.index_cast", [extent - 1], DType.I32)
        limited = self.arithmetic("arith.minui", self._value(value, 1), last)
        return self.pin(self.op("arith.index_cast", [limited], DType.INDEX), extent)

    @contextmanager
    def relaxed_sigmoids(self, value: Scalar) -> Iterator[None]:
        """Allows approximate exponentials and reciprocals, where storing the value in 16 bits hides their error."""
        is_hidden = self.output.dtype in self.target.matrix_types and is_continuous([value])
        self.is_relaxed = is_hidden and all(x.operands[0].unwidened.number == 1 for x in value.find("arith.divf"))
        yield
        self.is_relaxed = False

    def arithmetic(
        self, name: str, *operands: Val | float, dtype: DType | None = None, predicate: int | None = None
    ) -> Val:
        if name not in ("arith.maximumf", "arith.minimumf") or not self.target.has_nan_extremes:
            return super().arithmetic(name, *operands, dtype=dtype, predicate=predicate)
        width = max(operand.width if isinstance(operand, Val) else 1 for operand in operands)
        return self.each_lane(name.removeprefix("arith."), *(self.widen(operand, width) for operand in operands))

    def each_lane(self, primitive: str, *runs: Val) -> Val:
        lanes = zip(*(run.split(1) for run in runs), strict=True)
        return self.vector([self.primitive(primitive, parts, DType.F32) for parts in lanes])

    def _value(self, value: Scalar, width: int) -> Val:
        if value not in self._computed:
            self._computed[value] = self._compute(value, width if value.depends_on(lane_of(width)) else 1)
        return self._computed[value]

    def _lane_by_lane(self, value: Scalar, width: int) -> Val:
        return self.vector([self._value(value.substitute(lane), 1) for lane in _lanes(width)])

    def _compute(self, value: Scalar, width: int) -> Val:
        lane, dtype = lane_of(width), computed_as(value.dtype)
        match value.op:
            case "constant":
                return self.number(float(value.detail) if dtype.is_float else int(value.detail), dtype)
            case "value":
                register: Val = value.detail
                return register if width > 1 else register[value.indices[0].constant or 0]
            case "index" if width == 1:
                return self.op("arith.index_cast", value.indices, dtype)
            case "load" if loaded := self._load(value, width):
                if loaded.width < width:
                    return self.vector([loaded[n // _NIBBLES] for n in range(width)])
                return self.convert_float(loaded, dtype) if dtype.is_float else loaded
            case "choose" if not value.indices[0].depends_on(lane):
                then, otherwise = value.operands
                sides = lambda: self._value(then, width), lambda: self._value(otherwise, width)
                return self.branch(value.indices[0], *sides, dtype, width)
            case "let" | "placed" if not value.operands[0].depends_on(lane):
                return self._value(self.looked_up(value), width)
            case "index" | "load" | "choose" | "let" | "placed":
                return self._lane_by_lane(value, width)
            case "field":
                shifted = arithmetic("arith.shrui", value.operands[0], index_value(value.indices[0] * 4, DType.I32))
                return self._value(arithmetic("arith.andi", shifted, constant(15, DType.I32)), width)
        if unpacked := self._unpacked(value, width):
            return unpacked
        operands = [self._value(operand, width) for operand in value.operands]
        if value.op in ("arith.extf", "retype", "nibble") or (
            value.op in _INTEGER_CASTS and operands[0].dtype is dtype
        ):
            return operands[0]
        if self.is_relaxed and value.op in ("math.exp", "math.exp2"):
            return self.each_lane("fast_exp2", operands[0] * LOG2_E if value.op == "math.exp" else operands[0])
        if self.is_relaxed and value.op == "arith.divf":
            return operands[0] * self.each_lane("fast_reciprocal", operands[1])
        if value.op in ("arith.divf", "math.sqrt") and self._amplifies_errors:
            return self._exactly(value.op, *operands)
        if value.op in FP8_OPS:
            return fp8.decoded(self, value.op, operands[0])
        if value.op == "multiply_add":
            return self.multiply_add(*operands)
        if value.op == "arith.truncf":
            return self.convert_float(self.convert_float(operands[0], value.dtype), dtype)
        if value.op.startswith("arith.index_cast"):
            widening = "arith.extui" if value.op.endswith("ui") else "arith.extsi"
            return self.arithmetic(widening if dtype is DType.I64 else "arith.trunci", *operands, dtype=dtype)
        return self.arithmetic(value.op, *operands, dtype=dtype, predicate=value.detail)

    @cached_property
    def _amplifies_errors(self) -> bool:
        return self.spec.is_exact or not is_continuous(scalars_of(self.spec.computation))

    def _exactly(self, op: str, a: Val, *divisor: Val) -> Val:
        """A quotient or a square root. One that may be a few bits off is corrected by its remainder, from an FMA."""
        rough = self.arithmetic(op, a, *divisor)
        if self.target.has_exact_division:
            self.divides_exactly = True
            return rough
        factor, slope = (*divisor, *divisor) if divisor else (rough, rough + rough)
        correction = self.arithmetic("math.fma", -rough, factor, a) / slope
        is_off = self.arithmetic("math.absf", correction).exceeds(0)
        is_finite = self.arithmetic("math.isfinite", correction, dtype=DType.BOOL)
        return self.select(self.arithmetic("arith.andi", is_off, is_finite), rough + correction, rough)

    def _unpacked(self, value: Scalar, width: int) -> Val | None:
        """The fast conversion of 4-bit or 8-bit weights to f32, minus their zero point if they have one. It
        is exact.
        """
        has_zero = value.op == "arith.subf" and is_small_integer(value.operands[1].unwidened)
        fields = fields_of(value.operands[0].unwidened if has_zero else value, width)
        if fields is None or self.target.is_serial:
            return None
        floats, bias = biased(self, fields, width, self.evaluate)
        return floats - (bias + self._value(value.operands[1], width) if has_zero else bias)

    def looked_up(self, let: Scalar) -> Scalar:
        """Computes a lookup's position here, and gives the element at that position."""
        (position, element), index = let.operands, let.indices[0]
        last = self.op("arith.index_cast", [index.extent - 1], DType.I64)
        clamped = self.arithmetic(
            "arith.minsi", self._value(resize(position, DType.I64) if let.op == "placed" else position, 1), last
        )
        clamped = self.arithmetic("arith.maxsi", clamped, self.number(0, DType.I64))
        pinned = self.pin(self.op("arith.index_cast", [clamped], DType.INDEX), index.extent)
        return at(element, [index], [pinned])

    def for_batch(self, kernel: Contraction, batch: Expr) -> Contraction:
        """Looks up, once, the matrices that this batch has chosen. The main loop then has plain addresses."""

        def chosen(right: Scalar) -> Scalar:
            let = kernel.lookup_in(right)
            return right.replace(let, self.looked_up(at(let, [kernel.batch], [batch]))) if let else right

        return replace(kernel, rights=tuple(map(chosen, kernel.rights)))
