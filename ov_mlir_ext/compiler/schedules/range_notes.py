"""Watches the values that a kernel rounds to f16. `program/f16_range.py` defines the notes that result.

A thread keeps the largest magnitude for each tensor in a register, and reports it when its work-group's task ends.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from ov_mlir_ext.compiler.schedules.builder import Builder
from ov_mlir_ext.compiler.schedules.ops import Val
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.f16_range import LEAST_INFINITE, LEAST_NORMAL, NOTE_BYTES, Flag
from ov_mlir_ext.program.symbolic import Expr, expr

_MOST_TENSORS = 4  # in one task: attention's three operands, and its result
_EXPONENT_UNIT = 1 << 24
_GOLDEN_RATIO = 0x9E3779B1 - 2**32  # its multiples spread evenly over the 32-bit integers
_UNSIGNED_LESS, _UNSIGNED_GREATER, _UNSIGNED_AT_LEAST = 6, 8, 9
# Nearly every thread finds normal values, and their stores to one flag would queue up. So about this many tasks report.
SAMPLED_TASKS = 32


def _key_of(magnitude: float) -> int:
    key = (int(np.float32(magnitude).view(np.uint32)) << 1) + _EXPONENT_UNIT
    return key - (key >> 31 << 32)


class RangeNotes:
    """For one task of a work-group. `sampled` must be larger where a task has only a few results."""

    def __init__(self, b: Builder) -> None:
        self._b, self.sampled = b, SAMPLED_TASKS
        self._peaks = b.registers(_MOST_TENSORS, dtype=DType.I32)
        self._slots: dict[Hashable, int] = {}
        self._results: set[Hashable] = set()
        for slot in range(_MOST_TENSORS):
            self._peaks[slot] = 0

    def _word(self, number: int) -> Val:
        return self._b.number(number, DType.I32)

    def watch(self, tensor: Hashable, run: Val, is_result: bool = False) -> None:
        """Compares magnitudes as integers, with the exponent raised by one: infinity and NaN wrap to below zero."""
        b, slot = self._b, self._slots.setdefault(tensor, len(self._slots))
        self._results |= {tensor} if is_result else set()
        peak = self._peaks[slot]
        for value in run.split(1):
            doubled = b.arithmetic("arith.shli", b.arithmetic("arith.bitcast", value, dtype=DType.I32), self._word(1))
            peak = b.arithmetic("arith.maxui", peak, b.arithmetic("arith.addi", doubled, self._word(_EXPONENT_UNIT)))
        self._peaks[slot] = peak

    def report(self, task: Expr, tasks: Expr) -> None:
        b = self._b
        for tensor, slot in self._slots.items():
            notes, number = b.note_for(tensor)
            peak, is_sampled = self._peaks[slot], self._is_sampled(task, tasks, tensor in self._results)
            is_normal, overflows = (
                self._compare(peak, _UNSIGNED_AT_LEAST, _key_of(limit)) for limit in (LEAST_NORMAL, LEAST_INFINITE)
            )
            flag = b.select(is_normal, b(expr(Flag.NORMAL.value)), b(expr(Flag.SUBNORMAL.value)))
            flag = b.select(overflows, b(expr(Flag.OVERFLOW.value)), flag)
            is_news = b.select(is_normal, b.arithmetic("arith.ori", overflows, is_sampled), self._is_nonzero(peak))
            for _ in b.when(is_news):
                notes.store(number * NOTE_BYTES + b.pin(flag, NOTE_BYTES), b.number(1, DType.I8))

    def _compare(self, value: Val, predicate: int, limit: int) -> Val:
        number = self._b.number(limit, value.dtype)
        return self._b.arithmetic("arith.cmpi", value, number, dtype=DType.BOOL, predicate=predicate)

    def _is_nonzero(self, peak: Val) -> Val:
        return self._compare(peak, _UNSIGNED_GREATER, _key_of(0))

    def _is_sampled(self, task: Expr, tasks: Expr, is_result: bool) -> Val:
        b = self._b
        number, count = (b.op("arith.index_cast", [index], DType.I32) for index in (task, tasks))
        fraction = b.arithmetic("arith.muli", number, self._word(_GOLDEN_RATIO))
        wide = (b.arithmetic("arith.extui", x, dtype=DType.I64) for x in (fraction, count))
        sampled = self.sampled if is_result else SAMPLED_TASKS
        return self._compare(b.arithmetic("arith.muli", *wide), _UNSIGNED_LESS, sampled << 32)
