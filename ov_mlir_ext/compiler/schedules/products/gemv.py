"""GEMV: a GEMM with a few rows, as in decoding. Reading the weights bounds it, so they go straight into registers.

A team of threads takes a few columns. Its members split the depth between them (split-K), and add their sums up at the
end. They also run a norm that is fused into the left operand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import chain, repeat

from ov_mlir_ext.compiler.ir.kernels import Contraction
from ov_mlir_ext.compiler.ir.runs import lane_of, run_width
from ov_mlir_ext.compiler.ir.scalar import Scalar, arithmetic, constant
from ov_mlir_ext.compiler.schedules.building.builder import Registers
from ov_mlir_ext.compiler.schedules.building.epilogue import store_epilogue
from ov_mlir_ext.compiler.schedules.building.evaluate import KernelBuilder, at
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.shuffle import combine_across
from ov_mlir_ext.compiler.schedules.building.sizing import (
    group_size_for,
    power_of_two_above,
    resident_tasks,
    round_up,
    tiles_over,
    typical,
    widest_run,
)
from ov_mlir_ext.compiler.schedules.building.team import Team
from ov_mlir_ext.compiler.schedules.operands.tiles import Operand
from ov_mlir_ext.compiler.schedules.products.block_reads import (
    STEPS_A_BLOCK,
    from_block,
    read_block,
    width_for_block_reads,
)
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import unflatten
from ov_mlir_ext.program.symbolic import ZERO, Expr, ceil_divide, expr, less, minimum, product

_Weights = Callable[[Expr, Expr, int], Scalar]  # by step, run and right operand

_GROUP_SIZE = 128
_LEAST_LANES = 32
_NEIGHBOURS = 8  # teams that read one cache line together, if the weights are contiguous along their columns
_THREADS_TO_FILL_A_UNIT = 256
_RUNS = 4
_MOST_SUMS = 32
_STEPS_IN_FLIGHT = 4
_LOADS_OF_A_NORM = 3  # the row, a scale and a bias
_EARLY_LOADS = 24  # vectors that a thread of a phase holds while it waits


@dataclass(frozen=True)
class _GemvShape:
    """How a GEMV divides its work. A work-group has `teams` teams of `lanes` threads.

    At each step, a thread loads `runs` vectors of `width` weights. Those lie along the depth or along the columns,
    whichever is contiguous. In a phase of a chain, it loads those of its first `early` steps before it waits.
    """

    rows: int
    runs: int
    width: int
    along_depth: bool
    lanes: int
    teams: int
    reads_blocks: bool = False
    early: int = 0

    @property
    def columns_a_run(self) -> int:
        return 1 if self.along_depth else self.width

    @property
    def columns(self) -> int:
        return self.runs * self.columns_a_run


def _shape(b: KernelBuilder, kernel: Contraction, rows: int) -> _GemvShape:
    along_depth = not Operand(kernel.rights[0], kernel.column, kernel.depth).lies_along_outer
    loads = [load for load in kernel.rights[0].find("load") if load.depends_on(kernel.depth)]
    is_compressed = any(not load.dtype.is_float for load in loads)
    widest = 16 if is_compressed else 128 // min((load.dtype.bits for load in loads), default=32)
    extent, count = (kernel.depth if along_depth else kernel.column).extent, len(kernel.rights)
    if b.target.is_serial:
        return _GemvShape(rows, _RUNS // count, run_width(extent, b.target.vector_width), along_depth, 1, 1)
    size = group_size_for(b, _GROUP_SIZE)
    room = max(min(_MOST_SUMS, b.target.local_memory // (4 * size)) // (rows * count), 1)
    room = 1 << room.bit_length() - 1
    if not along_depth:
        teams = min(_NEIGHBOURS, size)
        return _GemvShape(rows, 1, run_width(extent, min(widest, room)), False, size // teams, teams)
    if b.is_phase and extent.constant and b.are_settled(kernel.rights):
        return _phase_shape(b, kernel, rows, run_width(extent, widest), room)
    if (width := width_for_block_reads(b, kernel)) and (least := b.target.sub_group_size) and size % least == 0:
        blocks = typical(extent) // width // STEPS_A_BLOCK
        splits = [n for n in (64, 32, 16, 8) if least <= n <= blocks and size % n == 0]
        splits.sort(key=lambda n: blocks % n > 0)
        if splits:
            lanes = b.choose(splits, "block reads, depth split {} ways".format) if kernel.is_gemv else splits[0]
            return _GemvShape(
                rows, min(_RUNS // 2 // count or 1, room), width, True, lanes, size // lanes, reads_blocks=True
            )
    # A kernel that also holds a tiled GEMM has low occupancy, so each thread must keep more loads in flight.
    is_alone = kernel.is_gemv
    width, runs = run_width(extent, widest), min((_RUNS if is_alone else 2 * _RUNS) // count, room)
    threads = _THREADS_TO_FILL_A_UNIT * b.target.compute_units * (8 if is_alone and is_compressed else 1)
    steps = typical(extent) // width
    lanes = min(_LEAST_LANES, size, power_of_two_above(steps))
    columns = typical(kernel.batch.extent, 4) * typical(kernel.column.extent)
    while tiles_over(columns, runs) * lanes < threads:
        if lanes < min(size, steps):
            lanes *= 2
        elif runs > 1:
            runs //= 2
        else:
            break
    if is_alone:
        splits = [n for n in (32, 64, 128) if n <= min(size, steps)]
        if rows == 1 and splits and not is_compressed:
            # Many short work-groups keep the memory busy to the kernel's end. Two columns share a norm's work.
            lanes = splits[-1]
            runs = min(2 if kernel.left.find("reduce") or steps * count < 2 * lanes else 1, room)
            if sum(load.depends_on(kernel.depth) for load in kernel.left.find("load")) > _LOADS_OF_A_NORM:
                runs = min(2 * runs, room)
        others = [(n, columns_each) for n in splits for columns_each in (1, 2, 4, 8) if columns_each <= room]
        lanes, runs = b.choose([(lanes, runs), *others], "depth split {0[0]} ways, columns a team: {0[1]}".format)
    return _GemvShape(rows, runs, width, True, lanes, size // lanes)


def _phase_shape(b: KernelBuilder, kernel: Contraction, rows: int, width: int, room: int) -> _GemvShape:
    """A task takes as many weights as its registers hold, since each costs a ticket and a count. If the tasks wouldn't
    all be resident, they take more, and load the rest after the wait.
    """
    steps, count = typical(kernel.depth.extent) // width, len(kernel.rights)
    columns = typical(kernel.batch.extent, 4) * typical(kernel.column.extent)
    splits = [n for n in (128, 64, 32) if n <= b.group_size] or [b.group_size]
    lanes = min(splits, key=lambda n: round_up(steps, n))
    teams = b.group_size // lanes
    most = min(_EARLY_LOADS // (tiles_over(steps, lanes) * count), columns // (teams * b.target.compute_units) * 2)
    runs = min(1 << max(most, 1).bit_length() - 1, room)
    while b.target.has_prefetch and columns > runs * b.group_size // lanes * resident_tasks(b):
        if lanes > splits[-1]:
            lanes //= 2
        elif 2 * runs <= min(room, _RUNS // count):
            runs *= 2
        else:
            break
    early = min(tiles_over(steps, lanes), _EARLY_LOADS // (runs * count))
    return _GemvShape(rows, runs, width, True, lanes, b.group_size // lanes, early=early)


def build(b: KernelBuilder, kernel: Contraction, rows: int) -> None:
    """Builds a GEMV.

    A work-group takes `rows` rows. The groups for the other rows come right after it, and find the weights in cache.
    """
    shape = _shape(b, kernel, rows)
    blocks = ceil_divide(kernel.column.extent, shape.teams * shape.columns)
    grid = [kernel.batch.extent, blocks, ceil_divide(kernel.row.extent, rows)]
    for group in b.work_groups(product(grid), shape.lanes * shape.teams, loads_early=bool(shape.early)):
        batch, block, row_block = (b.pin(i, n) for i, n in zip(unflatten(group, grid), grid, strict=True))
        stride = 1 if shape.along_depth else shape.teams
        member, team = b.thread // stride % shape.lanes, b.thread // (shape.lanes if shape.along_depth else 1)
        if shape.reads_blocks:  # the compiler must know that a sub-group's lanes share their columns
            team = b.sub_group() // (shape.lanes // b.target.exchange_width)
        corner = row_block * rows, (block * shape.teams + team % shape.teams) * shape.columns
        threads = Team(shape.lanes, stride, member, widest_run(b, kernel.left))
        totals = _totals(b, shape, _sums(b, b.for_batch(kernel, batch), shape, batch, corner, threads), stride)
        for item in b.loop(rows * shape.columns, member, expr(shape.lanes), unroll=1):
            products = [_picked(b, totals, n, item) for n in range(len(kernel.rights))]
            row, column = corner[0] + item // shape.columns, corner[1] + item % shape.columns
            store_epilogue(b, kernel, batch, row, column, products)


def _steps(b: KernelBuilder, shape: _GemvShape, count: Expr, member: Expr, done: Expr) -> Iterator[Expr]:
    """This thread's steps along the depth, after `done` rounds. The main loop has one trip count for all, so its loads
    can be unrolled.
    """
    lanes, lacks_registers = shape.lanes, b.target.has_few_registers and shape.rows > 1
    in_flight = 1 if lacks_registers or shape.reads_blocks else shape.early or _STEPS_IN_FLIGHT
    for n in b.loop(count // lanes - done, unroll=in_flight):
        yield b.pin((done + n) * lanes + member, count)
    for _ in b.when(less(member, count % lanes)):
        yield b.pin(count // lanes * lanes + member, count)


def _steps_loaded_early(
    b: KernelBuilder, kernel: Contraction, shape: _GemvShape, member: Expr, weights: _Weights, left: Scalar
) -> Iterator[tuple[Expr, _Weights]]:
    """Starts the loads of the first steps at once, and returns those steps. A norm's weights come along, and the next
    steps come into the cache.
    """
    count = kernel.depth.extent // shape.width
    wanted = [n * shape.lanes + member for n in range(shape.early)]
    steps = [b.pin(minimum(step, count - 1), count) for step in wanted]
    for step in steps:
        b.reads_once = True
        for run in range(shape.runs):
            for which in range(len(kernel.rights)):
                b.load_early(weights(step, expr(run), which), shape.width)
        b.reads_once = False
        b.load_early(at(left, [kernel.depth], [step * shape.width + lane_of(shape.width)]), shape.width)
    later = min(typical(count) // shape.lanes - shape.early, 2 * shape.early) if b.target.has_prefetch else 0
    for n in b.loop(max(later, 0), unroll=1):
        step = b.pin((shape.early + n) * shape.lanes + member, count)
        places = ((expr(run), which) for run in range(shape.runs) for which in range(len(kernel.rights)))
        b.prefetch([weights(step, *place) for place in places], shape.width)
    return ((step, weights) for step, own in zip(steps, wanted, strict=True) for _ in b.when(less(own, count)))


def _steps_in_blocks(
    b: KernelBuilder, shape: _GemvShape, count: Expr, weights: _Weights, rights: int
) -> Iterator[tuple[Expr, _Weights]]:
    """The steps that whole block reads cover. Each comes with its `weights`, whose codes are then in registers."""
    lanes = b.target.exchange_width
    for n in b.loop(count // (shape.lanes * STEPS_A_BLOCK), unroll=1):
        sub_groups = shape.lanes // lanes
        first = (n * sub_groups + b.sub_group() % sub_groups) * lanes * STEPS_A_BLOCK
        blocks = b.registers(rights, shape.runs, dtype=DType.I32, width=2 * STEPS_A_BLOCK)
        for run in b.unrolled(shape.runs):
            for which in range(rights):
                blocks[which, run] = read_block(b, weights(b.pin(first, count), run, which), shape.width)

        def in_registers(part: int, step: Expr, run: Expr, which: int, blocks: Registers = blocks) -> Scalar:
            return from_block(b, weights(step, run, which), shape.width, blocks[which, run], part)

        if shape.rows == 1:
            for part in range(STEPS_A_BLOCK):
                yield b.pin(first + part * lanes + b.thread % lanes, count), partial(in_registers, part)
            continue
        # Unrolled, the rows of all four steps would be loaded at once, and spill.
        for turn in b.loop(STEPS_A_BLOCK, unroll=1):
            yield b.pin(first + turn * lanes + b.thread % lanes, count), partial(in_registers, 0)
            for block in b.unrolled(rights * shape.runs):
                words = blocks.flat[block].split(1)
                blocks.flat[block] = b.vector([*words[2:], *words[:2]])


def _sums(
    b: KernelBuilder, kernel: Contraction, shape: _GemvShape, batch: Expr, corner: tuple[Expr, Expr], team: Team
) -> Registers:
    """This thread's partial sums, indexed by right operand, row and vector."""
    width, across, in_vectors = shape.width, shape.columns_a_run, b.target.is_serial or not shape.along_depth
    deep, rows, runs = width // across, kernel.row.extent, kernel.column.extent // across
    sums = b.registers(len(kernel.rights), shape.rows, shape.runs, width=width if in_vectors else 1).fill(0)
    clamped_rows = [b.pin(minimum(corner[0] + r, rows - 1), rows) for r in range(shape.rows)]
    factored = [_factored(at(kernel.left, [kernel.batch, kernel.row], [batch, row]), kernel) for row in clamped_rows]

    def weights_at(step: Expr, run: Expr, which: int) -> Scalar:
        column = b.pin(minimum(corner[1] // across + run, runs - 1), runs) * across + lane_of(across)
        place = [batch, column, step * deep + lane_of(deep)]
        return at(kernel.rights[which], [kernel.batch, kernel.column, kernel.depth], place)

    count = kernel.depth.extent // deep
    early = _steps_loaded_early(b, kernel, shape, team.member, cache(weights_at), factored[0][0])
    b.wait()
    elements = [team.with_totals(b, element) for element, _ in factored]
    done = count // (shape.lanes * STEPS_A_BLOCK) * STEPS_A_BLOCK if shape.reads_blocks else expr(shape.early)
    in_blocks = _steps_in_blocks(b, shape, count, weights_at, len(kernel.rights)) if shape.reads_blocks else ()
    others = _steps(b, shape, count, team.member, done) if less(done * shape.lanes, count) is not ZERO else ()
    for step, weights_of in chain(early, in_blocks, zip(others, repeat(weights_at))):
        depth = step * deep + lane_of(deep)
        row_runs = [at(element, [kernel.depth], [depth]) for element in elements]
        if shape.reads_blocks:
            _add_row_by_row(b, sums, row_runs, partial(weights_of, step), width)
            continue
        lefts = [b.evaluate(run, deep) for run in row_runs]
        for run in map(expr, range(shape.runs)) if shape.early else b.unrolled(shape.runs):
            for n, right in enumerate(kernel.rights):
                element = weights_of(step, run, n)
                weights, scale = (element, None) if in_vectors else _without_scale(element, width)
                b.reads_once = shape.along_depth and not right.find("choose")  # windows overlap
                values = b.evaluate(weights, width)
                b.reads_once = False
                for r, left in enumerate(lefts):
                    if in_vectors:
                        sums[n, r, run] = b.multiply_add(left, values, sums[n, r, run])
                    elif scale is None:
                        sums[n, r, run] = b.dot(left, values, sums[n, r, run])
                    else:
                        sums[n, r, run] = b.multiply_add(b.dot(left, values), b.evaluate(scale), sums[n, r, run])
    for r, (_, factor) in enumerate(factored):
        if factor is not None:
            value = b.evaluate(team.with_totals(b, factor))
            for run in b.unrolled(shape.runs):
                for n in range(len(kernel.rights)):
                    sums[n, r, run] *= value
    return sums


def _add_row_by_row(
    b: KernelBuilder, sums: Registers, rows: list[Scalar], weights: Callable[[Expr, int], Scalar], width: int
) -> None:
    """Holds the weights and one row at a time, for threads that have no registers for all rows."""
    places = [(n, run) for n in range(sums.shape[0]) for run in range(sums.shape[2])]
    parts = [_without_scale(weights(expr(run), n), width) for n, run in places]
    loaded = [(b.evaluate(values, width), 1 if scale is None else b.evaluate(scale)) for values, scale in parts]
    for r, row in enumerate(rows):
        left = b.evaluate(row, width)
        for (n, run), (values, scale) in zip(places, loaded, strict=True):
            sums[n, r, run] = b.multiply_add(b.dot(left, values), scale, sums[n, r, run])


def _factored(left: Scalar, kernel: Contraction) -> tuple[Scalar, Scalar | None]:
    """Splits off a norm's factor, which the whole row shares.

    It is then applied to the sums, so the loads of the weights needn't wait for its reduction.
    """
    if not left.find("reduce"):
        return left, None
    if left.op in ("arith.extf", "retype"):
        return _factored(left.operands[0], kernel)
    if left.op == "arith.divf" and not left.operands[1].depends_on(kernel.depth):
        return left.operands[0], arithmetic("arith.divf", constant(1, DType.F32), left.operands[1])
    if left.op == "arith.mulf":
        for first, second in (left.operands, left.operands[::-1]):
            if second.find("reduce") and not second.depends_on(kernel.depth):
                return first, second
            rest, factor = _factored(second, kernel)
            if factor is not None:
                return arithmetic("arith.mulf", first, rest), factor
    return left, None


def _without_scale(weights: Scalar, width: int) -> tuple[Scalar, Scalar | None]:
    """Splits off a dequantisation scale that the whole vector shares, so that it is applied once, to the
    dot product.
    """
    if weights.unwidened.op == "arith.mulf":
        for values, scale in (weights.unwidened.operands, weights.unwidened.operands[::-1]):
            if not scale.depends_on(lane_of(width)):
                return values, scale
    return weights, None


def _totals(b: KernelBuilder, shape: _GemvShape, sums: Registers, stride: int) -> Registers:
    """Adds the partial sums across the team."""
    count = sums.shape[0] * shape.rows * shape.runs
    flat, combined = sums.flat, b.registers(count * shape.columns_a_run)
    for n in b.unrolled(count):
        parts = flat[n].split(1)
        for lane, part in enumerate([reduce(Val.__add__, parts)] if shape.along_depth else parts):
            combined[n * shape.columns_a_run + lane] = part
    combine_across(b, combined, "arith.addf", shape.lanes, stride)
    return Registers(b, combined.memory, (sums.shape[0], shape.rows * shape.columns), 1)


def _picked(b: KernelBuilder, totals: Registers, right: int, item: Expr) -> Val:
    """One of the totals, picked by selects, since a GPU's compiler moves an array out of registers if it is indexed at
    run time.
    """
    if b.target.is_serial:
        return totals[right, item]
    total = totals[right, 0]
    for n in range(1, totals.shape[1]):
        total = b.select(less(item, n), total, totals[right, n])
    return total
