"""The map kernel, for elementwise work and data movement. Each thread computes a few vectors of the result."""

from __future__ import annotations

from collections.abc import Iterator

from ov_mlir_ext.compiler.ir.kernels import Map, Store
from ov_mlir_ext.compiler.ir.runs import advances_along, lane_of, run_width
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at, computed_as, held, store_at
from ov_mlir_ext.compiler.schedules.building.sizing import (
    group_size_for,
    resident_tasks,
    tiles_over,
    typical,
    widest_run,
)
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import Indices, axes, binding, flatten, unflatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, expr, less, minimum, product

_MOST_RUNS_ALONE = 8
_GROUP_SIZE = 256
_SQUARE, _FEWEST_TO_TRANSPOSE = 64, 16
_SERIAL_RUNS = 512
_FEWEST_WITH_A_REST = 1024  # elements
_ELEMENTS_TO_FILL_A_UNIT = 32 * 1024


def build(b: KernelBuilder, kernel: Map) -> None:
    varying = [axis for axis in axes(kernel.shape) if axis is not ZERO]
    dtype = computed_as(kernel.store.value.dtype)
    fits = dtype.bytes_for(_SQUARE * (_SQUARE + 1)) <= b.target.local_memory
    may_transpose = fits and dtype is not DType.BOOL and kernel.store.value.op != "placed"
    read_along = _transposed_axis(kernel, varying) if may_transpose else None
    if read_along is None:
        _in_order(b, kernel)
    else:
        _in_blocks(b, kernel, varying, read_along)


def _in_order(b: KernelBuilder, kernel: Map) -> None:
    """Builds a map that walks its result in memory order.

    Vectors run across the ends of rows. The last few elements, which fill none, come singly.
    """
    elements, size, width = product(kernel.shape), group_size_for(b, _GROUP_SIZE), _width(b, kernel)
    runs, rest = elements // width, elements % width
    # Two vectors a thread keep more loads in flight, once there is enough work to fill the device.
    each = 2 if typical(elements) > _ELEMENTS_TO_FILL_A_UNIT * b.target.compute_units else 1
    if b.is_alone:
        each = min(tiles_over(typical(runs), size * resident_tasks(b)), _MOST_RUNS_ALONE) or 1
    each = _SERIAL_RUNS if b.target.is_serial else b.choose([each, 1, 2, 4], "runs a work-item: {}".format)
    for group in b.work_groups(ceil_divide(ceil_divide(elements, width), size * each), size):
        if b.target.is_serial:
            for run in b.loop(minimum(runs, (group + 1) * each), group * each):
                b.write(_run_store(kernel, b.pin(run, runs), width), width, ONE)
        else:
            write = _write_runs_within_rows if _divides_each_lane(kernel, width) else _write_runs
            for _ in b.when(ONE if rest is ZERO else less(0, runs)):
                write(b, kernel, [(group * each + n) * size + b.thread for n in range(each)], width)
        for _ in b.when(ZERO if rest is ZERO else less(group, 1)):
            for n in b.loop(elements, runs * width + b.thread, expr(size), unroll=1):
                b.write(_run_store(kernel, n, 1), 1, ONE)


def _width(b: KernelBuilder, kernel: Map) -> int:
    """The map's vector width.

    One that doesn't divide the elements only helps if some source lies in the result's order.
    """
    elements, widest = product(kernel.shape), widest_run(b, kernel.store.value)
    if (dividing := run_width(elements, widest)) == widest or typical(elements) < _FEWEST_WITH_A_REST:
        return dividing
    flat = flatten(axes(kernel.shape), kernel.shape)
    is_in_order = kernel.store.offset is flat and any(x.indices[0] is flat for x in kernel.store.value.find("load"))
    return widest if is_in_order else dividing


def _write_runs(b: KernelBuilder, kernel: Map, wanted: list[Expr], width: int) -> None:
    """Computes and stores this thread's vectors. All loads come before the first store."""
    runs = product(kernel.shape) // width
    stores = []
    for run in wanted:
        stores.append(_run_store(kernel, b.pin(minimum(run, runs - 1), runs), width))
        _load_from_branches(b, stores[-1].value, width)
        with b.relaxed_sigmoids(stores[-1].value):
            b.evaluate(stores[-1].value, width)
    for store, run in zip(stores, wanted, strict=True):
        b.write(store, width, less(run, runs))


def _load_from_branches(b: KernelBuilder, value: Scalar, width: int) -> None:
    """Starts all loads before any arithmetic, if several lie in branches. A driver moves no load across those."""
    branches = value.find("choose")
    inner = {x for outer in (*branches, *value.find("let")) for operand in outer.operands for x in operand.walk()}
    picks = [x for x in branches if x not in inner and all(side.op == "load" for side in x.operands)]
    if len(picks) > 1:
        b.load_early(value, width)
        for pick in picks:
            b.evaluate(pick, width)


def _divides_each_lane(kernel: Map, width: int) -> bool:
    """Whether each lane would divide by a dynamic length of rows, as the index of a bias does.

    Such a division takes some 20 instructions.
    """
    length, flat = kernel.shape[-1] if kernel.shape else ONE, flatten(axes(kernel.shape), kernel.shape)
    if length.constant is not None or length.factor % width == 0:
        return False
    offsets = (load.indices[0] for load in kernel.store.value.find("load"))
    return any(offset is not flat and any(map(offset.depends_on, axes(kernel.shape))) for offset in offsets)


def _write_runs_within_rows(b: KernelBuilder, kernel: Map, wanted: list[Expr], width: int) -> None:
    """Computes and stores vectors that each lie within one row.

    The few vectors that span two rows go an element at a time.
    """
    runs = product(kernel.shape) // width
    for run in wanted:
        for _inside in b.when(less(run, runs)):
            start = b.pin(run, runs) * width
            *outer, column = unflatten(start, kernel.shape)
            is_within = less(column + width - 1, kernel.shape[-1])
            for _ in b.when(is_within):
                store = store_at(kernel.store, axes(kernel.shape), [*outer, column + lane_of(width)])
                with b.relaxed_sigmoids(store.value):
                    b.write(store, width, ONE)
            for _ in b.when(1 - is_within):
                for n in b.loop(width, unroll=1):
                    b.write(_run_store(kernel, start + n, 1), 1, ONE)


def _run_store(kernel: Map, run: Expr, width: int) -> Store:
    return store_at(kernel.store, axes(kernel.shape), unflatten(run * width + lane_of(width), kernel.shape))


def _transposed_axis(kernel: Map, varying: list[Expr]) -> Expr | None:
    """The axis along which a source is contiguous, if that isn't the result's last."""
    for load in kernel.store.value.find("load"):
        if len(varying) > 1 and load.depends_on(varying[-1]) and not advances_along(load.indices[0], varying[-1]):
            for axis in varying[:-1]:
                is_long = min(typical(a.extent) for a in (axis, varying[-1])) >= _FEWEST_TO_TRANSPOSE
                if advances_along(load.indices[0], axis) and is_long and _is_read_far_along(kernel, load, axis):
                    return axis
    return None


def _is_read_far_along(kernel: Map, load: Scalar, axis: Expr) -> bool:
    """False for a source of only the first few positions, as a convolution's state is."""
    later = binding([axis], [axis + _FEWEST_TO_TRANSPOSE])
    return load.substitute(later) in kernel.store.value.substitute(later).find("load")


def _in_blocks(b: KernelBuilder, kernel: Map, varying: list[Expr], read_along: Expr) -> None:
    """Builds a transpose.

    A square tile enters shared memory by columns and leaves by rows, so loads and stores both coalesce.
    """
    write_along, others = varying[-1], [axis for axis in varying[:-1] if axis is not read_along]
    variables, extents = [*others, read_along, write_along], [read_along.extent, write_along.extent]
    down, across = (run_width(extent, widest_run(b, kernel.store.value)) for extent in extents)
    grid = [*(axis.extent for axis in others), *(ceil_divide(extent, _SQUARE) for extent in extents)]
    for group in b.work_groups(product(grid), group_size_for(b, _GROUP_SIZE)):
        *outer, top, left = (b.pin(i, n) for i, n in zip(unflatten(group, grid), grid, strict=True))
        shared = b.local(computed_as(kernel.store.value.dtype), _SQUARE * (_SQUARE + 1))

        def place(
            row: Expr, column: Expr, widths: tuple[int, int], outer: list[Expr] = outer, corner: Indices = (top, left)
        ) -> list[Expr]:
            """The indices of a vector in the tile. Past the tensor's edge, those of the nearest vector inside."""
            starts = [start * _SQUARE + within for start, within in zip(corner, (row, column), strict=True)]
            pairs = zip(starts, extents, widths, strict=True)
            return [*outer, *(b.pin(minimum(i // w, n // w - 1), n // w) * w + lane_of(w) for i, n, w in pairs)]

        for column, row in _square_runs(b, down):
            run = b.evaluate(at(kernel.store.value, variables, place(row, column, (down, 1))), down)
            for n in range(down):
                shared.store((row + n) * (_SQUARE + 1) + column, run[n])
        b.barrier()
        for row, column in _square_runs(b, across):
            run = b.vector([shared.load(row * (_SQUARE + 1) + column + n) for n in range(across)])
            inside = less(top * _SQUARE + row, extents[0]) * less(left * _SQUARE + column, extents[1])
            b.write(
                store_at(Store(held(run), kernel.store.offset), variables, place(row, column, (1, across))),
                across,
                inside,
            )


def _square_runs(b: KernelBuilder, width: int) -> Iterator[tuple[Expr, Expr]]:
    """This thread's vectors of the tile, each as a line and a position in that line."""
    in_a_line = _SQUARE // width
    for n in b.unrolled(_SQUARE * in_a_line // b.group_size):
        piece = n * b.group_size + b.thread
        yield piece // in_a_line, piece % in_a_line * width
