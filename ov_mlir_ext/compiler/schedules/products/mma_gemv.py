"""A GEMV on NVIDIA's tensor cores, for compressed weights or several rows, where plain FMAs can't keep up with memory.

The weights of 16 columns are mma's left operand, and our up to 8 rows its right one. A sum's terms may come in any
order, so each lane multiplies the weights in the order in which it has loaded them, and nothing is repacked:

    lane 4g + t    loads the t-th quarter of a step's depth, for the columns g and g + 8, and for row g

A step lies within one group of scales, so those are applied to its sums. The warps of a work-group split the depth.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from ov_mlir_ext.compiler.ir.kernels import Contraction
from ov_mlir_ext.compiler.ir.runs import lane_of
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.schedules.building.builder import FULLY, Registers
from ov_mlir_ext.compiler.schedules.building.epilogue import store_epilogue
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, aligned_start, at
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.sizing import typical
from ov_mlir_ext.compiler.schedules.building.team import Team
from ov_mlir_ext.compiler.schedules.operands.packed_weights import PackedWeights, Stream, in_pairs
from ov_mlir_ext.compiler.schedules.products.factor_table import FactorTable
from ov_mlir_ext.compiler.schedules.products.mma_gemv_shapes import (
    COLUMNS,
    QUARTERS,
    ROW_PADDING,
    ROWS,
    MmaGemvShape,
    is_staged,
    packed_rights,
)
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import unflatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, expr, less, minimum, product

_MOST_HELD = 64  # elements of a single row that a thread loads early
_MOST_PREFETCHED = 64 * 1024  # bytes for a work-group. Those of all that wait must fit in the cache.
_MOST_UNROLLED = 32  # steps of a block


def build(b: KernelBuilder, kernel: Contraction, shape: MmaGemvShape) -> None:
    across = shape.blocks * COLUMNS
    b.occupancy = shape.occupancy(len(kernel.rights))
    grid = [kernel.batch.extent, ceil_divide(kernel.column.extent, across)]
    for group in b.work_groups(product(grid), 32 * shape.warps, loads_early=True):
        if not b.are_settled(kernel.rights):
            b.wait()
        batch, tile = (b.pin(i, n) for i, n in zip(unflatten(group, grid), grid, strict=True))
        sums = _sums(b, b.for_batch(kernel, batch), shape, batch, tile * across)
        for row, column, products in _added_up(b, kernel, shape, sums):
            store_epilogue(b, kernel, batch, row, tile * across + column, products)


def _sums(b: KernelBuilder, kernel: Contraction, shape: MmaGemvShape, batch: Expr, first: Expr) -> Registers:
    """This warp's partial sums, for each right operand and block."""
    forms, columns, warp = packed_rights(kernel), kernel.column.extent, b.thread // 32
    steps, a_round, across = forms[0].step.extent, shape.warps * shape.ahead, shape.blocks * COLUMNS
    forms = [form.of([kernel.batch], [batch]) for form in forms]
    tables = [FactorTable(b, form, kernel.column, first, across) for form in forms if shape.has_tables]
    lines = [8 * n + b.thread % 32 // QUARTERS for n in range(2 * shape.blocks)]
    own = [b.pin(minimum(first + line, columns - 1), columns) for line in lines]
    streams = [
        Stream(b, form.of([kernel.column], [column]), shape.ahead, partial(tables[n].at, line) if tables else None)
        for n, form in enumerate(forms)
        for line, column in zip(lines, own, strict=True)
    ]

    def step_of(round_: Expr, slot: int) -> tuple[Expr, Expr]:
        wanted = round_ * a_round + slot * shape.warps + warp
        if steps % shape.warps is ZERO:
            return b.pin(wanted, steps), ONE
        return b.pin(minimum(wanted, steps - 1), steps), less(wanted, steps)

    def fetch(own: Sequence[Stream], round_: Expr, slot: int) -> None:
        for _ in b.when(is_used(round_, slot)):
            step, _counts = step_of(round_, slot)
            for stream in own:
                stream.fetch(slot, step, b.thread % QUARTERS)

    def is_used(round_: Expr, slot: int) -> Expr:
        """Whether any warp has a step in this slot of this round."""
        return less(round_ * a_round + slot * shape.warps, steps)

    def used_slots(round_: Expr) -> Iterator[int]:
        return (slot for slot in range(shape.ahead) for _ in b.when(is_used(round_, slot)))

    rows = None if b.is_phase else _Rows(b, kernel, batch, forms[0].bits)
    for slot in range(shape.ahead):
        fetch(streams, ZERO, slot)
    _prefetch(b, kernel, forms, (first, across), a_round)
    b.wait()
    rows = rows or _Rows(b, kernel, batch, forms[0].bits)
    rows.stage()
    for table in tables:
        table.fill()
    if tables or is_staged(kernel):
        b.barrier()
    sums, rounds = b.registers(len(streams) // 2, 4).fill(0), typical(ceil_divide(steps, a_round))
    for round_ in b.loop(rounds, unroll=FULLY if rounds * shape.ahead * sums.shape[0] <= _MOST_UNROLLED else 1):
        for slot in used_slots(round_):
            step, counts = step_of(round_, slot)
            start = (step * QUARTERS + b.thread % QUARTERS) * forms[0].run
            left = [word for n in range(0, forms[0].run, 8) for word in rows.read(start + n).split(1)]
            for block, both in enumerate(zip(streams[::2], streams[1::2], strict=True)):
                (upper, lower), scales = zip(*(stream.unpacked(slot) for stream in both), strict=True)
                part = _product(b, upper, lower, left)
                for n in range(4):
                    scale, before = scales[n // 2], sums[block, n]
                    after = before + part[n] if scale is None else b.multiply_add(part[n], scale, before)
                    sums[block, n] = b.select(counts, after, before)
                fetch(both, round_ + 1, slot)
    return sums


def _prefetch(
    b: KernelBuilder, kernel: Contraction, forms: list[PackedWeights], tile: tuple[Expr, int], held: int
) -> None:
    """While a phase waits, the steps behind those that its registers hold come into the cache."""
    (first, across), columns, steps = tile, kernel.column.extent, forms[0].step.extent
    a_step = forms[0].words * 4 * QUARTERS  # bytes
    count = min(typical(steps) - held, _MOST_PREFETCHED // (len(forms) * across * a_step))
    for item in b.loop(0 if b.has_waited else max(count, 0) * across, b.thread, expr(b.group_size), unroll=1):
        place = [b.pin(minimum(first + item // count, columns - 1), columns), b.pin(held + item % count, steps), ZERO]
        b.prefetch([at(form.first, [kernel.column, form.step, form.part], place) for form in forms], 1)


def _product(b: KernelBuilder, upper: Iterator[Val], lower: Iterator[Val], left: list[Val]) -> Val:
    """Multiplies packed weights by a part of the rows.

    It unpacks just what the next mma needs, which keeps few registers in use.
    """
    total = b.widen(0, 4)
    for n in range(0, len(left), 2):
        weights = b.vector([next(half) for half in (upper, lower, upper, lower)])
        total = b.primitive("mma_f16", [weights, left[n], left[n + 1], total], DType.F32, 4)
    return total


class _Rows:
    """The left operand. A single row's loads start here, so that they don't queue up behind the weights.

    All threads stage a single row together. Of several, each warp takes its own.
    """

    def __init__(self, b: KernelBuilder, kernel: Contraction, batch: Expr, bits: int) -> None:
        self._b, self._kernel, self._depth, self._bits = b, kernel, kernel.depth, bits
        rows, depth = kernel.row.extent, typical(kernel.depth.extent)
        self._row = b.pin(minimum(b.thread % 32 // QUARTERS, rows - 1), rows)
        self._team = Team(b.group_size, 1, b.thread, 8) if rows is ONE else Team(32, 1, b.thread % 32, 8)
        self._left = at(kernel.left, [kernel.batch], [batch])
        self._value = at(self._left, [kernel.row], [self._row])
        self._pitch = depth // 2 + ROW_PADDING * (rows is not ONE)
        self._shared = b.local(DType.I32, typical(rows) * self._pitch) if is_staged(kernel) else None
        has_guarded_loads = self._value.find("choose") or self._value.find("let")
        if self._shared and rows is ONE and depth <= _MOST_HELD * b.group_size and not has_guarded_loads:
            loads = [load for load in self._value.find("load") if load.depends_on(kernel.depth)]
            for index, width, _ in self._team.runs(b, kernel.depth, ()):
                for load in loads:
                    b.evaluate(at(load, [kernel.depth], [index]), width)

    def stage(self) -> None:
        """Copies the rows into shared memory. A barrier must follow."""
        if not self._shared:
            return
        b, rows, teams = self._b, self._kernel.row.extent, self._b.group_size // self._team.lanes
        for round_ in b.loop(ceil_divide(rows, teams), unroll=1):
            row = b.pin(minimum(round_ * teams + b.thread // self._team.lanes, rows - 1), rows)
            value = self._team.with_totals(b, at(self._left, [self._kernel.row], [row]))
            for index, width, _ in self._team.runs(b, self._depth, ()):
                start = index - lane_of(width)
                self._shared.store(row * self._pitch + start // 2, self._computed(value, start))

    def read(self, start: Expr) -> Val:
        """This lane's 8 elements from that depth on, as pairs that match the weights'."""
        if self._shared:
            return self._shared.load(self._row * self._pitch + start // 2, 4)
        return self._computed(self._value, start)

    def _computed(self, value: Scalar, start: Expr) -> Val:
        b, run = self._b, at(value, [self._depth], [start + lane_of(8)]).unwidened
        is_plain = run.op == "load" and run.dtype is DType.F16 and not self._shared
        if is_plain and (offset := aligned_start(run.indices[0], 8)):
            return in_pairs(b, b.inputs[run.detail.position].load(offset, 8), self._bits)
        b.watch_operand(self._value, run, values := b.evaluate(run, 8))
        return in_pairs(b, values, self._bits)


def _added_up(
    b: KernelBuilder, kernel: Contraction, shape: MmaGemvShape, sums: Registers
) -> Iterator[tuple[Expr, Expr, list[Val]]]:
    """Adds the warps' parts through shared memory, and hands each result to one thread."""
    across, rows, lane = shape.blocks * COLUMNS, int(kernel.row.extent.bounds[1]), b.thread % 32
    a_warp = sums.shape[0] * COLUMNS * ROWS
    shared = b.local(DType.F32, shape.warps * a_warp)
    for block in range(sums.shape[0]):
        for half in range(2):
            place = (block * COLUMNS + half * 8 + lane // QUARTERS) * ROWS + lane % QUARTERS * 2
            shared.store(b.thread // 32 * a_warp + place, b.vector([sums[block, 2 * half + n] for n in range(2)]))
    b.barrier()
    for item in b.loop(rows * across, b.thread, expr(b.group_size), unroll=1):
        row, column = item // across, item % across
        places = [(n * across + column) * ROWS + row for n in range(len(kernel.rights))]
        yield (
            row,
            column,
            [reduce(Val.__add__, (shared.load(w * a_warp + p) for w in range(shape.warps))) for p in places],
        )
