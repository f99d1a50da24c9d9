"""Scan, sort and scatter. A work-group owns a line of the result, or a part of one, so barriers are enough."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ov_mlir_ext.compiler.ir.kernels import Lines, Store
from ov_mlir_ext.compiler.ir.scalar import identity_of
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at, computed_as, held
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.sizing import group_size_for, power_of_two_above, tiles_over, typical
from ov_mlir_ext.compiler.schedules.building.team import Team
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, expr, less, maximum, minimum, xor

_LONGEST_RANKED = 256
_GREATER, _AT_LEAST = 4, 5  # arith.cmpi's signed predicates
_GROUP_SIZE, _SORTING_GROUP_SIZE, _LEAST_GROUP_SIZE = 256, 512, 32
_RUN = 8  # neighbours that a thread scans by itself
_LEAST_PART = 1024  # of a line, for one work-group of a scatter
_SIGNED_AT_LEAST, _SIGNED_LESS = 5, 2


def build(b: KernelBuilder, kernel: Lines) -> None:
    {"scan": _scan, "sort": _sort, "scatter": _scatter}[kernel.op](b, kernel)


def _group_size(b: KernelBuilder, work: int, most: int = _GROUP_SIZE) -> int:
    return group_size_for(b, min(max(power_of_two_above(work), _LEAST_GROUP_SIZE), most))


def _element(b: KernelBuilder, kernel: Lines, line: Expr, position: Expr, operand: int = 0) -> Val:
    return b.evaluate(at(kernel.operands[operand], [kernel.line, kernel.position], [line, position]))


def _shared_out(b: KernelBuilder, count: Expr) -> Iterator[Expr]:
    return b.loop(count, b.thread, expr(b.group_size))


def _scan(b: KernelBuilder, kernel: Lines) -> None:
    """Builds a prefix sum.

    At each step, every thread sums a run, and the work-group scans those sums in shared memory (Hillis-Steele).
    """
    length, dtype = kernel.length, computed_as(kernel.operands[0].dtype)
    size = _group_size(b, tiles_over(typical(length), _RUN))
    for line in b.work_groups(kernel.line.extent, size):
        zero = b.number(0, dtype)
        before, sums, shared = (
            b.registers(1, dtype=dtype).fill(zero),
            b.registers(_RUN, dtype=dtype),
            b.local(dtype, size),
        )
        for step in b.loop(ceil_divide(length, size * _RUN), unroll=1):
            total, wanted = zero, [(step * size + b.thread) * _RUN + n for n in range(_RUN)]
            places = [b.pin(minimum(place, length - 1), length) for place in wanted]
            for n, place in enumerate(places):
                value = b.select(less(wanted[n], length), _element(b, kernel, line, place), zero)
                total = sums[n] = b.arithmetic(kernel.combiner, total, value)
            for distance in (1 << n for n in range(size.bit_length())):
                b.barrier()
                shared.store(b.thread, total)
                b.barrier()
                if distance < size:
                    earlier = b.select(less(b.thread, distance), zero, shared.load(maximum(b.thread - distance, 0)))
                    total = b.arithmetic(kernel.combiner, earlier, total)
            start = b.select(less(b.thread, 1), zero, shared.load(maximum(b.thread - 1, 0)))
            start = b.arithmetic(kernel.combiner, before[0], start)
            for n, place in enumerate(places):
                value = b.arithmetic(kernel.combiner, start, sums[n])
                b.write(Store(held(value), line * length + place), 1, less(wanted[n], length))
            before[0] = b.arithmetic(kernel.combiner, before[0], shared.load(expr(size - 1)))


def _power_of_two(b: KernelBuilder, exponent: Expr) -> Expr:
    return b.pin(b.op("arith.shli", [ONE, exponent], DType.INDEX), 2**30 + 1)


def _sorted_elements(b: KernelBuilder, kernel: Lines, line: Expr) -> Iterator[tuple[Expr, Val]]:
    """This thread's share of what is to be sorted, after the work-group has run any prologue."""
    value = Team(b.group_size, 1, b.thread, 1).with_totals(b, at(kernel.operands[0], [kernel.line], [line]))
    return ((place, b.evaluate(at(value, [kernel.position], [place]))) for place in _shared_out(b, kernel.length))


def _sort_by_rank(b: KernelBuilder, kernel: Lines) -> None:
    """Each element of a short line counts those that belong before it. That takes one barrier."""
    length = kernel.length
    for line in b.work_groups(kernel.line.extent, _group_size(b, typical(length))):
        shared = b.local(DType.I64, max(typical(length), 1))
        for place, element in _sorted_elements(b, kernel, line):
            shared.store(place, element)
        b.barrier()
        for place in _shared_out(b, length):
            own, rank = shared.load(place), b.registers(1, dtype=DType.INDEX).fill(0)
            for other in b.loop(length, unroll=8):
                compare = partial(b.arithmetic, "arith.cmpi", shared.load(other), own, dtype=DType.BOOL)
                is_before = b.select(less(other, place), compare(predicate=_AT_LEAST), compare(predicate=_GREATER))
                rank[0] = b.arithmetic("arith.addi", rank[0], b.select(is_before, b(ONE), b(ZERO)))
            b.output.store(line * length + b.pin(rank[0], length), own)


def _sort(b: KernelBuilder, kernel: Lines) -> None:
    """A bitonic sort in which every comparison has one direction. The line so needs no padding to a power of two."""
    length = kernel.length
    if length.bounds[1] <= _LONGEST_RANKED and not b.target.is_serial:
        _sort_by_rank(b, kernel)
        return
    stages = max(int(min(length.bounds[1], 2**31)) - 1, 0).bit_length()
    for line in b.work_groups(kernel.line.extent, _group_size(b, typical(length) // 2, _SORTING_GROUP_SIZE)):
        for place, element in _sorted_elements(b, kernel, line):
            b.output.store(line * length + place, element)
        for stage in b.loop(stages, unroll=1):
            for _ in b.when(less(_power_of_two(b, stage), length)):
                for step in b.loop(stage + 1, unroll=1):
                    distance = _power_of_two(b, stage - step)
                    # A stage's first step compares mirror images.
                    flips = b.pin(distance + less(step, 1) * (distance - 1), 2**31)
                    b.barrier(is_global=True)
                    _compare_and_swap(b, line * length, length, distance, flips)


def _compare_and_swap(b: KernelBuilder, start: Expr, length: Expr, distance: Expr, flips: Expr) -> None:
    for pair in _shared_out(b, minimum(length // 2 + distance, length)):
        below = b.pin(b.op("arith.andi", [pair, distance - 1], DType.INDEX), length)
        first = b.pin(2 * pair - below, 2 * length)
        second = b.pin(xor(first, flips), 2**32)
        for _ in b.when(less(second, length)):
            values = [b.output.load(start + place) for place in (first, second)]
            b.output.store(start + first, b.arithmetic("arith.maxsi", *values))
            b.output.store(start + second, b.arithmetic("arith.minsi", *values))


def _scatter(b: KernelBuilder, kernel: Lines) -> None:
    """Builds a scatter.

    Each work-group reads all targets of its line, and applies those in its own part with atomics.
    """
    length, lines, count = kernel.length, kernel.line.extent, kernel.position.extent
    parts = minimum(ceil_divide(length, _LEAST_PART), ceil_divide(b.target.compute_units, maximum(lines, 1)))
    for group in b.work_groups(lines * parts, _group_size(b, max(typical(length), typical(count)))):
        line, chunk = b.pin(group // parts, lines), ceil_divide(length, parts)
        first = b.pin(minimum(group % parts * chunk, length), length + 1)
        own = b.pin(minimum(chunk, length - first), length + 1)
        for place in _shared_out(b, own):
            b.output.store(line * length + first + place, b.evaluate(identity_of(kernel.combiner, b.output.dtype)))
        b.barrier(is_global=True)
        low, high = (b.op("arith.index_cast", [limit], DType.I64) for limit in (first, first + own))
        for position in _shared_out(b, count):
            target = _element(b, kernel, line, position)
            limits = ((low, _SIGNED_AT_LEAST), (high, _SIGNED_LESS))
            tests = (b.arithmetic("arith.cmpi", target, x, dtype=DType.BOOL, predicate=p) for x, p in limits)
            for _ in b.when(b.arithmetic("arith.andi", *tests)):
                place = b.pin(b.op("arith.index_cast", [target], DType.INDEX), length)
                b.combine_atomically(line * length + place, _element(b, kernel, line, position, 1), kernel.combiner)
