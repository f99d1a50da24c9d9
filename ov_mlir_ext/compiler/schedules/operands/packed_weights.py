"""Reads a GEMM's weights as words of packed values, and unpacks those straight into pairs of f16.

Writing an integer n into the mantissa of the f16 1024 gives 1024 + n. One logic op does that for both halves of a
word, and one subtraction then removes the 1024 and the zero point, exactly. A pair has one value from each half.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ov_mlir_ext.compiler.ir.runs import lane_of
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at, held
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.unpack import fields_of, is_small_integer
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ZERO, Expr, expr, variable

_MANTISSA_BITS, _EXPONENT_BIAS = 10, 15
_BOTH_HALVES = 0x10001
_F16_960 = 0x6380  # the upper 4 bits of a byte go into the mantissa of 64, which is this much less than 1024
_MOST_BITS = 128  # in one load


@dataclass(frozen=True)
class PackedWeights:
    """Weights that are (value - zero) * scale, with the depth cut into steps, and those into parts of `run` values.

    `first` loads the start of a part. The zero point and the scale are the same for a whole step.
    """

    step: Expr
    part: Expr
    run: int
    bits: int
    is_signed: bool
    first: Scalar
    zero: Scalar | None
    scale: Scalar | None

    @property
    def words(self) -> int:
        return self.run * self.bits // 32

    @property
    def other_loads(self) -> list[Scalar]:
        return list(dict.fromkeys(load for x in (self.zero, self.scale) if x for load in x.find("load")))

    def of(self, variables: Sequence[Expr], values: Sequence[Expr]) -> PackedWeights:
        zero, scale = (x and at(x, variables, values) for x in (self.zero, self.scale))
        return replace(self, first=at(self.first, variables, values), zero=zero, scale=scale)

    def load_words(self, b: KernelBuilder) -> Val:
        count = self.words * 32 // self.first.dtype.bits
        loaded = b.inputs[self.first.detail.position].load(self.first.indices[0], count, is_read_once=True)
        return loaded if loaded.dtype is DType.I32 else b.op("vector.bitcast", [loaded], DType.I32, self.words)

    @property
    def _sign(self) -> int:
        return self.is_signed << self.bits - 1

    def offset(self, b: KernelBuilder, zero: Val | None) -> Val:
        """The pair that is subtracted from the lowest values of a word."""
        total = b.widen(zero or 0, 1) + (2**_MANTISSA_BITS + self._sign)
        pair: Val = b.primitive("pack_f16", [total, total], DType.I32)
        return pair

    def unpacked(self, b: KernelBuilder, words: Val, offset: Val) -> Iterator[Val]:
        if self.bits == 16:
            return iter(words.split(1))
        sign, places, offsets = self._sign, range(0, 8, self.bits), [offset]

        def both(half: int) -> Val:
            return b.number(half * _BOTH_HALVES, DType.I32)

        masks = [both(2**self.bits - 1 << place) for place in places]
        powers = [both(_EXPONENT_BIAS + _MANTISSA_BITS - place << _MANTISSA_BITS | sign << place) for place in places]
        if self.bits == 4:
            offsets.append(b.primitive("subtract_pairs", [offset, both(_F16_960)], DType.I32))
        return (
            b.primitive("subtract_pairs", [b.primitive("and_xor", [bytes_, mask, power], DType.I32), own], DType.I32)
            for word in words.split(1)
            for bytes_ in (word, b.arithmetic("arith.shrui", word, b.number(8, DType.I32)))
            for mask, power, own in zip(masks, powers, offsets, strict=True)
        )


class Factors:
    """Registers for scales and zero points as they lie in memory. The first use of a load waits for it, so they are
    converted only when they are read.
    """

    def __init__(self, b: KernelBuilder, weights: PackedWeights, variables: Sequence[Expr], slots: int) -> None:
        self._b, self._weights, self._variables = b, weights, variables
        self._raw = {load: b.registers(slots, dtype=load.dtype) for load in weights.other_loads}

    def fetch(self, slot: Expr | int, place: Sequence[Expr]) -> None:
        for load, registers in self._raw.items():
            registers[slot] = self._b.inputs[load.detail.position].load(at(load, self._variables, place).indices[0])

    def read(self, slot: Expr | int, place: Sequence[Expr]) -> tuple[Val, Val | None]:
        """A slot's offset and scale. It needs the place again, since a 4-bit zero point is a part of a word."""
        b, weights = self._b, self._weights
        raw = {load: registers[slot] for load, registers in self._raw.items()}
        known = {x: held(b.convert_float(v, DType.F32) if v.dtype.is_float else v) for x, v in raw.items()}
        zero, scale = (
            b.evaluate(at(x.rewrite(lambda s: known.get(s, s)), self._variables, place)) if x else None
            for x in (weights.zero, weights.scale)
        )
        return weights.offset(b, zero), scale


class Stream:
    """One column's weights, as a thread reads them some steps early. Their factors come along, unless `factors_at`
    gives those of a step.
    """

    def __init__(
        self,
        b: KernelBuilder,
        weights: PackedWeights,
        slots: int,
        factors_at: Callable[[Expr], tuple[Val, Val | None]] | None = None,
    ) -> None:
        self._b, self._weights, self._factors_at = b, weights, factors_at
        self._words = b.registers(slots, dtype=DType.I32, width=weights.words)
        self._factors, self._steps = Factors(b, weights, [weights.step], slots), b.registers(slots, dtype=DType.INDEX)

    def fetch(self, slot: int, step: Expr, part: Expr = ZERO) -> None:
        b, weights = self._b, self._weights
        self._words[slot] = weights.of([weights.step, weights.part], [step, part]).load_words(b)
        self._steps[slot] = b(step)
        if not self._factors_at:
            self._factors.fetch(slot, [step])

    def unpacked(self, slot: int) -> tuple[Iterator[Val], Val | None]:
        """A slot's weights as pairs of f16, and the scale that is left to apply."""
        step = self._b.pin(self._steps[slot], self._weights.step.extent)
        offset, scale = self._factors_at(step) if self._factors_at else self._factors.read(slot, [step])
        return self._weights.unpacked(self._b, self._words[slot], offset), scale


def _paired_order(bits: int) -> list[int]:
    each = 16 // bits
    return [start + n + side * each for start in range(0, 8, 2 * each) for n in range(each) for side in range(2)]


def _picked(b: KernelBuilder, words: Sequence[Val], order: Sequence[int]) -> Val:
    """Four words of f16, whose halves are picked from `words` in this order."""
    if list(order) == sorted(order):
        return b.vector(words)
    pairs = zip(order[::2], order[1::2], strict=True)
    operands = ((words[low // 2], words[high // 2], expr(low % 2), expr(high % 2)) for low, high in pairs)
    return b.vector([b.primitive("pick_halves", own, DType.I32) for own in operands])


def in_pairs(b: KernelBuilder, run: Val, bits: int) -> Val:
    """Eight floats as four words of f16, paired as weights of this many bits are."""
    order = _paired_order(bits)
    if run.dtype is DType.F16:
        return _picked(b, b.in_words(run).split(1), order)
    pairs = zip(order[::2], order[1::2], strict=True)
    return b.vector([b.primitive("pack_f16", [run[low], run[high]], DType.I32) for low, high in pairs])


def in_order(b: KernelBuilder, pairs: Sequence[Val], bits: int) -> Val:
    """Undoes `in_pairs`."""
    order = _paired_order(bits)
    return b.op("vector.bitcast", [_picked(b, pairs, [*map(order.index, range(8))])], DType.F16, 8)


def as_packed(weights: Scalar, depth: Expr, parts: int) -> PackedWeights | None:
    """The weights as packed values, with the longest run that the groups of scales allow.

    None unless the values lie along the depth.
    """
    runs = (run for run in (32, 16, 8) if depth.extent.factor % (parts * run) == 0)
    return next(filter(None, (_in_runs(weights, depth, parts, run) for run in runs)), None)


def _in_runs(weights: Scalar, depth: Expr, parts: int, run: int) -> PackedWeights | None:
    step, part, lane = variable("step", depth.extent // (parts * run)), variable("quarter", parts), lane_of(run)
    values, scale, zero = at(weights.unwidened, [depth], [(step * parts + part) * run + lane]), None, None
    if values.op == "arith.mulf":
        values, scale = sorted((x.unwidened for x in values.operands), key=lambda x: not x.depends_on(lane))
    if values.op == "arith.subf" and is_small_integer(values.operands[1].unwidened):
        values, zero = (x.unwidened for x in values.operands)
    fields = fields_of(values, run)
    load, bits = (fields.source, fields.bits) if fields else (values, 16)
    is_plain = load.op == "load" and (fields or (load.dtype is DType.F16 and zero is None)) and run * bits <= _MOST_BITS
    is_shared = all(not x.depends_on(lane + part) and not x.find("let") + x.find("choose") for x in (zero, scale) if x)
    if not is_plain or not is_shared:
        return None
    each = load.dtype.bits // bits
    start = load.indices[0] - lane // each
    if start.depends_on(lane) or start.factor % (run // each):
        return None
    return PackedWeights(
        step, part, run, bits, bool(fields and fields.is_signed), load.with_parts((), [start]), zero, scale
    )
