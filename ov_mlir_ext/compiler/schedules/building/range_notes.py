"""Watches the values that a kernel rounds to f16. `program/f16_range.py` defines the notes that result.

A thread keeps the largest magnitude for each tensor in a register, and reports it when its work-group's task ends.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial, reduce

from ov_mlir_ext.compiler.schedules.building.builder import Builder
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.f16_range import LEAST_INFINITE, LEAST_NORMAL, NOTE_BYTES, Flag
from ov_mlir_ext.program.symbolic import Expr, expr

_MOST_TENSORS = 4  # in one task: attention's three operands, and its result
_WARP = 32
_GOLDEN_RATIO = 0x9E3779B1 - 2**32  # its multiples spread evenly over the 32-bit integers
_FLOAT_AT_LEAST, _UNSIGNED_LESS = 3, 6


class RangeNotes:
    """The largest magnitudes that a thread has met in one task of its work-group."""

    def __init__(self, b: Builder) -> None:
        self._b, self._peaks = b, b.registers(_MOST_TENSORS)
        self._slots: dict[Hashable, int] = {}
        for slot in range(_MOST_TENSORS):
            self._peaks[slot] = 0

    def watch(self, tensor: Hashable, run: Val) -> None:
        """Adds a run of values to the tensor's peak.

        A run that holds an infinity doesn't count: times 0 that gives NaN, which the maximum skips.
        """
        b, slot = self._b, self._slots.setdefault(tensor, len(self._slots))
        larger = partial(b.arithmetic, "arith.maxnumf")
        peak = reduce(larger, (b.arithmetic("math.absf", value) for value in run.split(1)))
        self._peaks[slot] = larger(self._peaks[slot], b.multiply_add(peak, 0, peak))

    def report(self, task: Expr, tasks: Expr) -> None:
        b = self._b
        for tensor, slot in self._slots.items():
            (notes, sample, number), peak = b.note_for(tensor), self._peaks[slot]
            is_normal, overflows = (
                b.arithmetic("arith.cmpf", peak, limit, dtype=DType.BOOL, predicate=_FLOAT_AT_LEAST)
                for limit in (LEAST_NORMAL, LEAST_INFINITE)
            )
            is_wanted = b.arithmetic("arith.ori", overflows, self._is_in(sample, task, tasks))
            for _ in b.when(b.select(is_normal, is_wanted, peak.exceeds(0))):
                flag = b.select(is_normal, b(expr(Flag.NORMAL)), b(expr(Flag.SUBNORMAL)))
                flag = b.select(overflows, b(expr(Flag.OVERFLOW)), flag)
                notes.store(number * NOTE_BYTES + b.pin(flag, NOTE_BYTES), b.number(1, DType.I8))

    def _is_in(self, sample: Val, task: Expr, tasks: Expr) -> Val:
        """Whether this warp is among about `sample` of all the launch's warps. A hash of its number decides."""
        b, warps = self._b, -(-self._b.group_size // _WARP)
        own, count = task * warps + b.thread // _WARP, tasks * warps
        own_word, count_word = (b.op("arith.index_cast", [index], DType.I32) for index in (own, count))
        fraction = b.arithmetic("arith.muli", own_word, b.number(_GOLDEN_RATIO, DType.I32))
        wide = [b.arithmetic("arith.extui", word, dtype=DType.I64) for word in (fraction, count_word)]
        rank = b.arithmetic("arith.shrui", b.arithmetic("arith.muli", *wide), b.number(32, DType.I64))
        rank = b.arithmetic("arith.trunci", rank, dtype=DType.I32)
        return b.arithmetic("arith.cmpi", rank, sample, dtype=DType.BOOL, predicate=_UNSIGNED_LESS)
