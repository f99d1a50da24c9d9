"""A GEMV on NVIDIA's tensor cores, for compressed weights or several rows, where plain FMAs can't keep up with memory.

The weights of 16 columns are mma's left operand, and our up to 8 rows its right one. A sum's terms may come in any
order, so each lane multiplies the weights in the order in which it has loaded them, and nothing is repacked:

    lane 4g + t    loads the t-th quarter of a step's depth, for the columns g and g + 8, and for row g

A step lies within one group of scales, so those are applied to its sums. The warps of a work-group split the depth.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce

from ov_mlir_ext.compiler.ir.kernels import Contraction
from ov_mlir_ext.compiler.ir.runs import lane_of
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.schedules.builder import Registers
from ov_mlir_ext.compiler.schedules.epilogue import store_epilogue
from ov_mlir_ext.compiler.schedules.evaluate import KernelBuilder, at, held
from ov_mlir_ext.compiler.schedules.ops import Val
from ov_mlir_ext.compiler.schedules.packed_weights import PackedWeights, as_packed, in_pairs
from ov_mlir_ext.compiler.schedules.sizing import tiles_over, typical, widest_run
from ov_mlir_ext.compiler.schedules.team import Team
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import unflatten
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide, expr, less, minimum, product

_COLUMNS, _ROWS, _QUARTERS = 16, 8, 4
_MOST_ROWS_FOR_FMAS = 4  # with f16 weights
_MOST_STAGED = 32 * 1024  # elements of a single row
_WARPS_TO_FILL_A_UNIT = 24


@dataclass(frozen=True)
class Shape:
    """A work-group takes `blocks` of 16 columns from each right operand. A warp loads `ahead` steps early."""

    blocks: int
    warps: int
    ahead: int

    def __str__(self) -> str:
        return f"tensor cores: {_COLUMNS * self.blocks} columns, {self.warps} warps, {self.ahead} steps ahead"


def choose_shape(b: KernelBuilder, kernel: Contraction) -> Shape | None:
    """None if plain FMAs are to do the work."""
    shapes: list[Shape | None] = [*_shapes(b, kernel), None]
    return b.choose(shapes, lambda shape: str(shape or "plain FMAs")) if shapes[0] else None


def _shapes(b: KernelBuilder, kernel: Contraction) -> list[Shape]:
    """The best guess first. There are none if this schedule doesn't suit the kernel."""
    rows, depth = kernel.row.extent.bounds[1], kernel.depth.extent.constant or 0
    is_possible = b.target.matrix_unit == "mma.sync" and kernel.operand_type is DType.F16 and b.group_size % 32 == 0
    if not (is_possible and depth and kernel.is_gemv) or (kernel.left.find("reduce") and not _is_staged(kernel)):
        return []
    forms = {(form.bits, form.run) if form else None for form in _forms(kernel)}
    if len(forms) > 1 or (form := forms.pop()) is None or (form[0] == 16 and rows <= _MOST_ROWS_FOR_FMAS):
        return []
    steps, count = depth // (_QUARTERS * form[1]), len(kernel.rights)
    tiles = typical(kernel.batch.extent, 4) * tiles_over(typical(kernel.column.extent), _COLUMNS)
    blocks = 2 if count == 1 and tiles >= 4 * b.target.compute_units else 1
    sizes = [b.group_size // 32] if b.group_size else [n for n in (4, 8, 16) if n == 4 or 2 * n <= steps]
    fills = (n for n in sizes if tiles // blocks * n >= _WARPS_TO_FILL_A_UNIT * b.target.compute_units)
    best = Shape(blocks, next(fills, sizes[-1]), 2 if blocks * count == 1 else 1)
    return [
        best,
        *(Shape(n, warps, ahead) for n in (1, 2) for warps in sizes for ahead in (1, 2, 4) if n * count * ahead <= 4),
    ]


def _is_staged(kernel: Contraction) -> bool:
    """Whether the left operand goes through shared memory. A single row would otherwise be computed 8 times."""
    return kernel.row is ZERO and typical(kernel.depth.extent) <= _MOST_STAGED


def _forms(kernel: Contraction) -> list[PackedWeights | None]:
    plain = (let.operands[1] if (let := kernel.lookup_in(right)) else right for right in kernel.rights)
    return [as_packed(right, kernel.depth, _QUARTERS) for right in plain]


def build(b: KernelBuilder, kernel: Contraction, shape: Shape) -> None:
    across = shape.blocks * _COLUMNS
    grid = [kernel.batch.extent, ceil_divide(kernel.column.extent, across)]
    for group in b.work_groups(product(grid), 32 * shape.warps):
        batch, tile = (b.pin(i, n) for i, n in zip(unflatten(group, grid), grid, strict=True))
        sums = _sums(b, b.for_batch(kernel, batch), shape, batch, tile * across)
        for row, column, products in _added_up(b, kernel, shape, sums):
            store_epilogue(b, kernel, batch, row, tile * across + column, products)


class _Stream:
    """One column's weights, as a lane reads them: a few steps early, with their scales and zero points."""

    def __init__(self, b: KernelBuilder, weights: PackedWeights, ahead: int) -> None:
        self._b, self._weights = b, weights
        self._words = b.registers(ahead, dtype=DType.I32, width=weights.words)
        self._others = {load: b.registers(ahead, dtype=load.dtype) for load in weights.other_loads}

    def fetch(self, slot: int, step: Expr) -> None:
        """It converts nothing, since the first use of a load waits for it."""
        b, weights = self._b, self._weights.at(step, self._b.thread % _QUARTERS)
        self._words[slot] = weights.load_words(b)
        for registers, load in zip(self._others.values(), self._weights.other_loads, strict=True):
            offset = at(load, [self._weights.step], [step]).indices[0]
            registers[slot] = b.inputs[load.detail.position].load(offset)

    def take(self, slot: int) -> tuple[Val, dict[Scalar, Val]]:
        return self._words[slot], {load: registers[slot] for load, registers in self._others.items()}

    def unpacked(self, words: Val, raw: dict[Scalar, Val], step: Expr) -> tuple[list[Val], Val | None]:
        """Pairs of f16 weights, and the scale that is left to apply."""
        b, weights = self._b, self._weights
        known = {x: held(b.convert_float(v, DType.F32) if v.dtype.is_float else v) for x, v in raw.items()}

        def evaluated(formula: Scalar | None) -> Val | None:
            return (
                b.evaluate(at(formula.rewrite(lambda s: known.get(s, s)), [weights.step], [step])) if formula else None
            )

        return weights.unpacked(b, words, evaluated(weights.zero)), evaluated(weights.scale)


def _sums(b: KernelBuilder, kernel: Contraction, shape: Shape, batch: Expr, first: Expr) -> Registers:
    """This warp's part, for each right operand and block."""
    forms, columns, warp = [form for form in _forms(kernel) if form], kernel.column.extent, b.thread // 32
    steps, a_round = forms[0].step.extent, shape.warps * shape.ahead
    places = [first + 8 * n + b.thread % 32 // _QUARTERS for n in range(2 * shape.blocks)]
    own = [b.pin(minimum(place, columns - 1), columns) for place in places]
    streams = [
        _Stream(b, form.of([kernel.batch, kernel.column], [batch, c]), shape.ahead) for form in forms for c in own
    ]

    def step_of(round_: Expr, slot: int) -> tuple[Expr, Expr]:
        wanted = round_ * a_round + slot * shape.warps + warp
        return b.pin(minimum(wanted, steps - 1), steps), less(wanted, steps)

    def fetch(round_: Expr, slot: int) -> None:
        step, _ = step_of(round_, slot)
        for stream in streams:
            stream.fetch(slot, step)

    for slot in range(shape.ahead):
        fetch(ZERO, slot)
    read_left = _left_reader(b, kernel, batch, forms[0].bits)
    sums, rounds = b.registers(len(streams) // 2, 4).fill(0), ceil_divide(steps, a_round)
    for round_ in b.loop(rounds, unroll=1):
        for slot in range(shape.ahead):
            step, counts = step_of(round_, slot)
            raw = [stream.take(slot) for stream in streams]
            for _ in b.when(less(round_ + 1, rounds)):
                fetch(round_ + 1, slot)
            taken = [stream.unpacked(*loaded, step) for stream, loaded in zip(streams, raw, strict=True)]
            start = (step * _QUARTERS + b.thread % _QUARTERS) * forms[0].run
            left = [word for n in range(0, forms[0].run, 8) for word in read_left(start + n).split(1)]
            for block, halves in enumerate(zip(taken[::2], taken[1::2], strict=True)):
                part = _product(b, halves[0][0], halves[1][0], left)
                for n in range(4):
                    scale, before = halves[n // 2][1], sums[block, n]
                    after = before + part[n] if scale is None else b.multiply_add(part[n], scale, before)
                    sums[block, n] = b.select(counts, after, before)
    return sums


def _product(b: KernelBuilder, upper: list[Val], lower: list[Val], left: list[Val]) -> Val:
    total = b.widen(0, 4)
    for n in range(0, len(left), 2):
        weights = b.vector([upper[n], lower[n], upper[n + 1], lower[n + 1]])
        total = b.primitive("mma_f16", [weights, left[n], left[n + 1], total], DType.F32, 4)
    return total


def _left_reader(b: KernelBuilder, kernel: Contraction, batch: Expr, bits: int) -> Callable[[Expr], Val]:
    """A function that gives this lane's 8 elements from a depth on, as pairs that match the weights'."""
    rows, depth = kernel.row.extent, kernel.depth.extent
    row = b.pin(minimum(b.thread % 32 // _QUARTERS, rows - 1), rows)
    left = at(kernel.left, [kernel.batch, kernel.row], [batch, row])

    def computed(value: Scalar, start: Expr) -> Val:
        return in_pairs(b, b.evaluate(at(value, [kernel.depth], [start + lane_of(8)]), 8), bits)

    if not _is_staged(kernel):
        return partial(computed, left)
    team, shared = Team(b.group_size, 1, b.thread, widest_run(b, left)), b.local(DType.I32, typical(depth) // 2)
    value = team.with_totals(b, left)
    for run in b.loop(depth // 8, b.thread, expr(b.group_size), unroll=4):
        shared.store(run * 4, computed(value, run * 8))
    b.barrier()
    return lambda start: shared.load(start // 2, 4)


def _added_up(
    b: KernelBuilder, kernel: Contraction, shape: Shape, sums: Registers
) -> Iterator[tuple[Expr, Expr, list[Val]]]:
    """Adds the warps' parts through shared memory, and hands each result to one thread."""
    across, rows, lane = shape.blocks * _COLUMNS, int(kernel.row.extent.bounds[1]), b.thread % 32
    a_warp = sums.shape[0] * _COLUMNS * _ROWS
    shared = b.local(DType.F32, shape.warps * a_warp)
    for block in range(sums.shape[0]):
        for half in range(2):
            place = (block * _COLUMNS + half * 8 + lane // _QUARTERS) * _ROWS + lane % _QUARTERS * 2
            shared.store(b.thread // 32 * a_warp + place, b.vector([sums[block, 2 * half + n] for n in range(2)]))
    b.barrier()
    for item in b.loop(rows * across, b.thread, expr(b.group_size), unroll=1):
        row, column = item // across, item % across
        places = [(n * across + column) * _ROWS + row for n in range(len(kernel.rights))]
        yield (
            row,
            column,
            [reduce(Val.__add__, (shared.load(w * a_warp + p) for w in range(shape.warps))) for p in places],
        )
