"""All-reduce across the threads that share a row: by warp shuffles as far as they reach, then through shared memory."""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.scalar import NOT_EQUAL
from ov_mlir_ext.compiler.schedules.building.builder import Builder, Registers
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import Expr, expr, less, minimum

_MOST_READS = 16


def combine_across(
    b: Builder, values: Registers, combiner: str, lanes: int, stride: int = 1, reach: Expr | None = None
) -> None:
    """Leaves the totals in each of `lanes` threads, which lie `stride` apart. Both numbers are powers of two.

    With a `reach`, which is one too, only threads within the same run of so many combine.
    """
    (count,), dtype = values.shape, values.memory.dtype
    while lanes > 1 and stride < b.target.exchange_width and dtype is DType.F32:
        for n in b.unrolled(count):
            other = b.primitive("exchange", [values[n], expr(stride)], dtype)
            values[n] = _combined(b, combiner, values[n], other, stride, reach)
        lanes, stride = lanes // 2, stride * 2
    for _ in b.when(less(1, lanes) * (1 if reach is None else less(stride, reach))):
        _through_memory(b, values, combiner, lanes, stride, reach)
        if reach is not None and b.target.closes_branches_with_barriers:
            b.barrier()


def combine_and_deal(b: Builder, values: Registers, combiner: str, lanes: int) -> Val:
    """A reduce-scatter across neighbours that a shuffle reaches: thread n gets the total of value `n % count`.

    Each round halves the values that a thread holds, so it takes about one shuffle for each, and not one a round.
    """
    held, stride = [values[n] for n in range(values.shape[0])], 1
    while len(held) > 1:
        is_even, pairs = less(b.thread // stride % 2, 1), zip(held[::2], held[1::2], strict=True)
        parted = [(b.select(is_even, even, odd), b.select(is_even, odd, even)) for even, odd in pairs]
        held = [
            b.arithmetic(combiner, kept, b.primitive("exchange", [sent, expr(stride)], DType.F32))
            for kept, sent in parted
        ]
        stride *= 2
    total = b.registers(1).fill(held[0])
    combine_across(b, total, combiner, lanes // stride, stride)
    return total[0]


def _combined(b: Builder, combiner: str, own: Val, other: Val, distance: int, reach: Expr | None) -> Val:
    both = b.arithmetic(combiner, own, other)
    return both if reach is None else b.select(less(distance, reach), both, own)


def _through_memory(b: Builder, values: Registers, combiner: str, lanes: int, stride: int, reach: Expr | None) -> None:
    (count,), dtype = values.shape, values.memory.dtype
    stored_as = DType.I8 if dtype is DType.BOOL else dtype
    shared = b.local(stored_as, count * b.group_size)
    while lanes > 1:
        reads = min(lanes, _MOST_READS)
        first = b.thread - b.thread // stride % reads * stride
        first = first if reach is None else b.thread - b.thread // stride * stride % minimum(reach, reads * stride)
        b.barrier()
        for n in b.unrolled(count):
            stored = b.arithmetic("arith.extui", values[n], dtype=stored_as) if dtype is DType.BOOL else values[n]
            shared.store(n * b.group_size + b.thread, stored)
        b.barrier()
        for n in b.unrolled(count):
            total = shared.load(n * b.group_size + first)
            for distance in range(stride, reads * stride, stride):
                other = first + distance if reach is None else minimum(first + distance, b.group_size - 1)
                total = _combined(b, combiner, total, shared.load(n * b.group_size + other), distance, reach)
            if dtype is DType.BOOL:
                total = b.arithmetic("arith.cmpi", total, b.number(0, stored_as), dtype=dtype, predicate=NOT_EQUAL)
            values[n] = total
        lanes, stride = lanes // reads, stride * reads
