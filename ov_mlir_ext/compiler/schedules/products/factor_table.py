"""Keeps a work-group's scales and zero points in shared memory, for a GEMV whose weights have them in groups.

Read step by step, those of each column would be a memory access of their own, twice as many as the weights need.
"""

from __future__ import annotations

from collections.abc import Iterator

from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.sizing import tiles_over, typical
from ov_mlir_ext.compiler.schedules.operands.packed_weights import Factors, PackedWeights
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import Expr, minimum


class FactorTable:
    """The scales and zero points of `count` columns, from `first` on.

    It starts its loads, and `fill` must follow before a barrier.
    """

    def __init__(self, b: KernelBuilder, weights: PackedWeights, column: Expr, first: Expr, count: int) -> None:
        self._b, self._column, self._first, self._steps = b, column, first, typical(weights.step.extent)
        self._entries, self._pitch = count * self._steps, self._steps | 1  # odd, so that columns lie in different banks
        self._rounds = tiles_over(self._entries, b.group_size)
        self._shared = b.local(DType.I32, 2 * count * self._pitch)
        self._factors = Factors(b, weights, [column, weights.step], self._rounds)
        for n, _, place in self._own_entries():
            self._factors.fetch(n, place)

    def _own_entries(self) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
        b, columns = self._b, self._column.extent
        for n in b.unrolled(self._rounds):
            entry = b.pin(minimum(n * b.group_size + b.thread, self._entries - 1), self._entries)
            line, step = entry // self._steps, entry % self._steps
            yield n, line * self._pitch + step, [b.pin(minimum(self._first + line, columns - 1), columns), step]

    def fill(self) -> None:
        b = self._b
        for n, offset, place in self._own_entries():
            pair, scale = self._factors.read(n, place)
            bits = b.arithmetic("arith.bitcast", b.widen(scale or 1, 1), dtype=DType.I32)
            self._shared.store(2 * offset, b.vector([pair, bits]))

    def at(self, line: Expr, step: Expr) -> tuple[Val, Val]:
        """The offset and the scale of the column `first + line`, at this step."""
        pair, bits = self._shared.load(2 * (line * self._pitch + step), 2).split(1)
        return pair, self._b.arithmetic("arith.bitcast", bits, dtype=DType.F32)
