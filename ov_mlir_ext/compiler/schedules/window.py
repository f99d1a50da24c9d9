"""The window schedule, for pooling, depthwise convolution and sums over an image whose channels lie innermost.

A thread takes a vector of channels. If neighbouring windows overlap, it takes a few of them too, so that each line of
the image is loaded into registers once. A long reduction is split between the threads of a team instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ov_mlir_ext.compiler.ir.kernels import Store, Window
from ov_mlir_ext.compiler.ir.runs import WIDEST_RUN, lane_of, run_width
from ov_mlir_ext.compiler.ir.scalar import Scalar, identity_of, only_where
from ov_mlir_ext.compiler.schedules.building.builder import FULLY, Registers
from ov_mlir_ext.compiler.schedules.building.evaluate import (
    KernelBuilder,
    aligned_start,
    at,
    computed_as,
    held,
    store_at,
)
from ov_mlir_ext.compiler.schedules.building.shuffle import combine_across
from ov_mlir_ext.compiler.schedules.building.sizing import group_size_for, power_of_two_above, tiles_over, typical
from ov_mlir_ext.program.shapes import unflatten
from ov_mlir_ext.program.symbolic import ONE, Expr, ceil_divide, expr, less, minimum, product, select, variable

_GROUP_SIZE, _TEAMS_GROUP_SIZE = 128, 256
_LONGEST_LINE = 13  # of a window, that is unrolled
_LONGEST_SERIAL = 64
_NEIGHBOURS = 4
_THREADS_TO_FILL_A_UNIT = 512
_LEAST_VECTORS = 4  # that a work-group reads side by side, which is two sectors of a cache line
_STEPS_IN_FLIGHT = 4


@dataclass(frozen=True)
class _WindowShape:
    """How a window kernel divides its work.

    A thread takes `neighbours` windows of `width` channels, and unrolls `line` steps. `lanes` share a window.
    """

    width: int
    neighbours: int
    line: int
    lanes: int
    size: int


def _shape(b: KernelBuilder, kernel: Window, reductions: Sequence[Scalar]) -> _WindowShape:
    over, width = reductions[0].indices[0], run_width(kernel.channel.extent, _widest(b, reductions[0]))
    pixels, vectors = typical(kernel.pixel.extent, 32), typical(kernel.channel.extent) // width
    threads, to_fill = (
        typical(kernel.row.extent, 32) * pixels * vectors,
        _THREADS_TO_FILL_A_UNIT * b.target.compute_units,
    )
    line, steps = _line(kernel, reductions[0]), typical(over.extent)
    if line > 1:
        count = min(_NEIGHBOURS, power_of_two_above(pixels), power_of_two_above(2 * threads // to_fill))
        count = b.choose([count, 1, 2, 4, 8], "neighbouring windows a work-item: {}".format)
        return _WindowShape(width, count, line, 1, group_size_for(b, _GROUP_SIZE))
    size = group_size_for(b, _TEAMS_GROUP_SIZE)
    while size > 1 and 4 * size * width * len(reductions) > b.target.local_memory:
        size //= 2
    most = max(size // _LEAST_VECTORS, 1)
    wanted = min(tiles_over(2 * to_fill, max(threads, 1)), tiles_over(steps, _STEPS_IN_FLIGHT), most)
    lanes = 1 if steps <= _LONGEST_SERIAL and threads >= to_fill else power_of_two_above(wanted)
    lanes = b.choose([lanes, max(lanes // 2, 1), min(2 * lanes, most)], "{} work-items a window".format)
    return _WindowShape(width, 1, 1, lanes, size)


def _widest(b: KernelBuilder, reduction: Scalar) -> int:
    """The width that suits the image, whatever the types of the weights and the result."""
    image = max(reduction.find("load"), key=lambda load: len(load.symbols))
    return b.target.vector_width or min(WIDEST_RUN, 128 // image.dtype.bits)


def _line(kernel: Window, reduction: Scalar) -> int:
    """The length of the window's last axis. It is the number of steps in which neighbours share most of their loads."""
    (over,), term = reduction.indices, reduction.operands[0]
    pair = variable("pair", ceil_divide(kernel.pixel.extent, 2))

    def shared(length: int) -> float:
        lines = variable("line", over.extent // length) * length
        left, right = (
            {x for n in range(length) for x in at(term, [kernel.pixel, over], [pixel, lines + n]).find("load")}
            for pixel in (2 * pair, 2 * pair + 1)
        )
        return sum(load.depends_on(pair) for load in left & right)

    lengths = [n for n in range(2, _LONGEST_LINE + 1) if (over.extent.constant or 1) % n == 0]
    return max([1, *(n for n in lengths if shared(n))], key=lambda n: shared(n) / n if n > 1 else 0)


def build(b: KernelBuilder, kernel: Window) -> None:
    shape = _shape(b, kernel, kernel.store.value.find("reduce"))
    is_wide = less(shape.neighbours - 1, kernel.pixel.extent) if shape.neighbours > 1 else ONE
    for condition, own in ((is_wide, shape), (1 - is_wide, replace(shape, neighbours=1))):
        for _ in b.alternative(condition):
            _build(b, kernel, own)


def _build(b: KernelBuilder, kernel: Window, shape: _WindowShape) -> None:
    """Builds the kernel for one shape.

    The last windows of a line are moved back to lie inside it, so a few results are written twice.
    """
    reductions, count = kernel.store.value.find("reduce"), shape.neighbours
    width, teams, pixels = shape.width, shape.size // shape.lanes, kernel.pixel.extent
    grid = [kernel.row.extent, ceil_divide(pixels, count), kernel.channel.extent // width]
    variables = [kernel.row, kernel.pixel, kernel.channel]
    for group in b.work_groups(ceil_divide(product(grid), teams), shape.size):
        wanted = group * teams + b.thread % teams
        task = b.pin(minimum(wanted, product(grid) - 1), product(grid))
        row, block, run = (b.pin(i, n) for i, n in zip(unflatten(task, grid), grid, strict=True))
        first = b.pin(minimum(block * count, pixels - count), pixels - count + 1)
        places = [[row, first + n, run * width + lane_of(width)] for n in range(count)]
        terms = [[at(reduction.operands[0], variables, place) for reduction in reductions] for place in places]
        totals = _totals(b, shape, reductions, terms, b.thread // teams)
        for _ in b.when(less(wanted, product(grid)) * less(b.thread, teams)):
            for n, place in enumerate(places):
                value = kernel.store.value
                for reduction, total in zip(reductions, totals, strict=True):
                    value = value.replace(reduction, held(total[n]))
                for column in range(kernel.column.extent.constant or 0):
                    store = store_at(
                        Store(value, kernel.store.offset), [*variables, kernel.column], [*place, expr(column)]
                    )
                    with b.relaxed_sigmoids(value):
                        b.write(store, width, ONE)


def _steps(b: KernelBuilder, shape: _WindowShape, extent: Expr, member: Expr) -> Iterator[Expr]:
    if shape.line > 1:
        lines = extent // shape.line
        for line in b.loop(lines, unroll=FULLY if typical(extent) <= _LONGEST_LINE else 1):
            yield from (line * shape.line + n for n in range(shape.line))
    else:
        yield from b.loop(extent, member, expr(shape.lanes), unroll=_STEPS_IN_FLIGHT)


def _without_branches(term: Scalar, width: int) -> Scalar:
    """Reads padding from the buffer's start, and then discards it. The loads of a line can so be issued together."""

    def flattened(scalar: Scalar) -> Scalar:
        load = scalar.operands[0].unwidened if scalar.op == "choose" else scalar
        if load is scalar or load.op != "load" or scalar.indices[0].depends_on(lane_of(width)):
            return scalar
        if (start := aligned_start(load.indices[0], width)) is None or scalar.operands[1].op != "constant":
            return scalar
        safe = load.with_parts((), [select(scalar.indices[0], start // width, 0) * width + lane_of(width)])
        return only_where(scalar.indices[0], scalar.operands[0].replace(load, safe), scalar.operands[1])

    return term.rewrite(flattened)


def _totals(
    b: KernelBuilder, shape: _WindowShape, reductions: Sequence[Scalar], terms: Sequence[Sequence[Scalar]], member: Expr
) -> list[Registers]:
    """For each reduction, a vector for each of the thread's windows. They run in one loop, and share its loads."""
    width, extent = shape.width, reductions[0].indices[0].extent
    totals = [b.registers(len(terms), dtype=computed_as(r.dtype), width=width) for r in reductions]
    for reduction, total in zip(reductions, totals, strict=True):
        total.fill(b.evaluate(identity_of(reduction.detail, total.memory.dtype)))
    for step in _steps(b, shape, extent, member):
        for n, own in enumerate(terms):
            for reduction, term, total in zip(reductions, own, totals, strict=True):
                value = _without_branches(at(term, reduction.indices, [step]), width)
                if reduction.detail == "arith.addf" and value.op == "arith.mulf":
                    left, right = (b.evaluate(x, width) for x in value.operands)
                    total[n] = b.multiply_add(left, right, total[n])
                else:
                    total[n] = b.arithmetic(reduction.detail, total[n], b.evaluate(value, width))
    for reduction, total in zip(reductions, totals, strict=True):
        if shape.lanes > 1:
            lanes, run = b.registers(width, dtype=total.memory.dtype), total[0]
            for n in range(width):
                lanes[n] = run[n]
            combine_across(b, lanes, reduction.detail, shape.lanes, shape.size // shape.lanes)
            total[0] = b.vector([lanes[n] for n in range(width)])
    return totals
