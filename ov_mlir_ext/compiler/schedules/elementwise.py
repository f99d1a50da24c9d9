"""The map kernel: each work-item computes a few runs of the result."""

from __future__ import annotations

from ov_mlir_ext._shapes import axes, unflatten
from ov_mlir_ext._symbolic import ONE, ZERO, Expr, ceil_divide, less, minimum, product
from ov_mlir_ext.compiler.kernels import Map, Store
from ov_mlir_ext.compiler.runs import advances_along, lane_of, run_width
from ov_mlir_ext.compiler.schedules.evaluate import KernelBuilder, at, held, store_at
from ov_mlir_ext.compiler.schedules.sizing import group_size_up_to, typical, widest_run

_GROUP_SIZE = 256
_ELEMENTS_TO_FILL_A_UNIT = 32 * 1024


def build(b: KernelBuilder, kernel: Map) -> None:
    varying = [axis for axis in axes(kernel.shape) if axis is not ZERO]
    read_along = _transposed_axis(kernel, varying) if b.target.max_group_size >= _GROUP_SIZE else None
    if read_along is None:
        _in_order(b, kernel)
    else:
        _in_blocks(b, kernel, varying, read_along)


def _in_order(b: KernelBuilder, kernel: Map) -> None:
    elements, size = product(kernel.shape), group_size_up_to(b, _GROUP_SIZE)
    width = run_width(elements, widest_run(b, kernel.store.value))
    runs = elements // width
    # A second run keeps more loads in flight, once there is work enough for the whole device.
    each = 2 if typical(elements) > _ELEMENTS_TO_FILL_A_UNIT * b.target.compute_units else 1
    for group in b.work_groups(ceil_divide(runs, size * each), size):
        pending = []
        for n in range(each):
            wanted = (group * each + n) * size + b.thread
            offset = b.pin(minimum(wanted, runs - 1), runs) * width + lane_of(width)
            store = store_at(kernel.store, axes(kernel.shape), unflatten(offset, kernel.shape))
            b.evaluate(store.value, width)
            pending.append((store, less(wanted, runs)))
        for store, is_inside in pending:
            b.write(store, width, is_inside)


def _transposed_axis(kernel: Map, varying: list[Expr]) -> Expr | None:
    """The axis along which a source is contiguous, if that isn't the result's last."""
    for load in kernel.store.value.find("load"):
        if len(varying) > 1 and load.depends_on(varying[-1]) and not advances_along(load.indices[0], varying[-1]):
            for axis in varying[:-1]:
                if advances_along(load.indices[0], axis) and min(typical(a.extent) for a in (axis, varying[-1])) >= 16:
                    return axis
    return None


def _in_blocks(b: KernelBuilder, kernel: Map, varying: list[Expr], read_along: Expr) -> None:
    """Each work-item reads a small square by columns and writes it by rows, so both ways move whole runs."""
    write_along, others = varying[-1], [axis for axis in varying[:-1] if axis is not read_along]
    widest = widest_run(b, kernel.store.value)
    down, across = run_width(read_along.extent, widest), run_width(write_along.extent, widest)
    blocks = [read_along.extent // down, write_along.extent // across]
    grid = [*(axis.extent for axis in others), *(ceil_divide(count, 16) for count in blocks)]
    for group in b.work_groups(product(grid), _GROUP_SIZE):
        *outer, tile_down, tile_across = (b.pin(i, n) for i, n in zip(unflatten(group, grid), grid, strict=True))
        # 32 neighbours cover 4 x 8 blocks, so that each access of theirs uses whole memory sectors.
        row = tile_down * 16 + b.thread // 64 * 4 + b.thread // 8 % 4
        column = tile_across * 16 + b.thread // 32 % 2 * 8 + b.thread % 8
        for _ in b.when(less(row, blocks[0]) * less(column, blocks[1])):
            top, left = b.pin(row, blocks[0]) * down, b.pin(column, blocks[1]) * across
            variables = [*others, read_along, write_along]
            columns = [
                b.evaluate(at(kernel.store.value, variables, [*outer, top + lane_of(down), left + n]), down)
                for n in range(across)
            ]
            for n in range(down):
                run = Store(held(b.vector([column[n] for column in columns])), kernel.store.offset)
                b.write(store_at(run, variables, [*outer, top + n, left + lane_of(across)]), across, ONE)
