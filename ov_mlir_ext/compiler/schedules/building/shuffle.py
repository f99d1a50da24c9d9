"""All-reduce across the threads that share a row: by warp shuffles as far as they reach, then through shared memory."""

from __future__ import annotations

from functools import reduce

from ov_mlir_ext.compiler.ir.scalar import NOT_EQUAL
from ov_mlir_ext.compiler.schedules.building.builder import Builder, Registers
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.symbolic import expr

_MOST_READS = 16


def combine_across(b: Builder, values: Registers, combiner: str, lanes: int, stride: int = 1) -> None:
    """Leaves the totals in each of `lanes` threads, which lie `stride` apart. Both numbers are powers of two."""
    (count,), dtype = values.shape, values.memory.dtype
    while lanes > 1 and stride < b.target.exchange_width and dtype is DType.F32:
        for n in b.unrolled(count):
            values[n] = b.arithmetic(combiner, values[n], b.primitive("exchange", [values[n], expr(stride)], dtype))
        lanes, stride = lanes // 2, stride * 2
    if lanes == 1:
        return
    stored_as = DType.I8 if dtype is DType.BOOL else dtype
    shared = b.local(stored_as, count * b.group_size)
    while lanes > 1:
        reads = min(lanes, _MOST_READS)
        first = b.thread - b.thread // stride % reads * stride
        b.barrier()
        for n in b.unrolled(count):
            stored = b.arithmetic("arith.extui", values[n], dtype=stored_as) if dtype is DType.BOOL else values[n]
            shared.store(n * b.group_size + b.thread, stored)
        b.barrier()
        for n in b.unrolled(count):
            parts = [shared.load(n * b.group_size + first + k * stride) for k in range(reads)]
            total = reduce(lambda x, y: b.arithmetic(combiner, x, y), parts)
            if dtype is DType.BOOL:
                total = b.arithmetic("arith.cmpi", total, b.number(0, stored_as), dtype=dtype, predicate=NOT_EQUAL)
            values[n] = total
        lanes, stride = lanes // reads, stride * reads
