"""Flash attention. A work-group takes one tile of queries through all the keys, with an online softmax.

Scores never leave registers and shared memory, so memory use is linear in the sequence lengths.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

from ov_mlir_ext.compiler.ir.kernels import MASK_BLOCK, Attention, VisibleKeys, substituted
from ov_mlir_ext.compiler.ir.runs import lane_of, run_width
from ov_mlir_ext.compiler.ir.scalar import PRODUCT, Scalar
from ov_mlir_ext.compiler.schedules import sequences
from ov_mlir_ext.compiler.schedules.building.builder import Registers
from ov_mlir_ext.compiler.schedules.building.evaluate import LOG2_E, KernelBuilder, at, held, store_at
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.sizing import (
    fitting,
    power_of_two_above,
    round_up,
    tiles_over,
    time_of,
    typical,
)
from ov_mlir_ext.compiler.schedules.operands.tiles import Operand, Pipeline, Tile, TileLayout
from ov_mlir_ext.compiler.schedules.units import Accumulator, Unit, make_unit, tilings_for
from ov_mlir_ext.compiler.targets.description import Tiling
from ov_mlir_ext.program import features
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, less, maximum, minimum, variable

_MINUS_INFINITY = -math.inf
_MOST_LAG = 5.0  # how far the running maximum may trail the true one; weights then stay below e**5


@dataclass(frozen=True)
class _TileLayouts:
    query: TileLayout
    key: TileLayout
    value: TileLayout


def _operands(kernel: Attention) -> tuple[Operand, Operand, Operand]:
    padded = variable("position", ceil_divide(kernel.position.extent, kernel.value_padding) * kernel.value_padding)
    block = kernel.sequences.block if kernel.sequences else None
    return (
        Operand(kernel.query, kernel.row, kernel.depth),
        Operand(kernel.key, kernel.position, kernel.depth, block),
        Operand(at(kernel.value, [kernel.position], [padded]), kernel.column, padded, block),
    )


def _layouts(kernel: Attention, unit: Unit, tiling: Tiling) -> _TileLayouts:
    _, key, value = _operands(kernel)
    depth, columns = unit.padded(max(typical(kernel.depth.extent), 1), typical(kernel.column.extent))
    return _TileLayouts(
        unit.layout(tiling.rows, depth, lies_along_outer=False, is_right=False),
        unit.layout(tiling.columns, depth, key.lies_along_outer, is_right=True),
        unit.layout(columns, tiling.columns, value.lies_along_outer, is_right=True),
    )


def _choose_tiling(b: KernelBuilder, kernel: Attention) -> Tiling:
    def fits(tiling: Tiling) -> bool:
        unit = make_unit(b, kernel.operand_type, tiling)
        layouts = _layouts(kernel, unit, tiling)
        if not all(map(unit.can_read, _operands(kernel)[1:])):
            return False
        operands = layouts.query.bytes + unit.stages_operands * tiling.stages * (
            layouts.key.bytes + layouts.value.bytes
        )
        needed = operands + unit.operand_bytes(tiling.rows, tiling.columns)
        return (
            max(layouts.query.depth, layouts.value.outer) <= tiling.largest_head
            and (tiling.takes_masks or _plain_scale(kernel.score) is not None)
            and max(needed, unit.result_bytes(tiling.rows, layouts.value.outer)) <= b.target.local_memory
            and b.allows_group_of(unit.group_size)
            and not (b.is_phase and tiling.is_heavy)
        )

    def time(tiling: Tiling) -> float:
        groups = typical(kernel.batch.extent, 4) * tiles_over(typical(kernel.row.extent), tiling.rows)
        return time_of(b, tiling, groups, tiling.rows * round_up(typical(kernel.position.extent), tiling.columns))

    tilings = tilings_for(b.target, kernel.operand_type)
    if kernel.split:
        return b.choose(sorted(fitting(b, filter(fits, tilings.decoding + tilings.attention)), key=lambda t: t.rows))
    # Keys and values that must be converted pass through registers.
    converts = any(x.unwidened.dtype is not kernel.operand_type for x in (kernel.key, kernel.value))
    candidates = fitting(b, filter(fits, tilings.attention))
    spills = {t: converts and not make_unit(b, kernel.operand_type, t).has_spare_registers for t in candidates}
    return b.choose(sorted(candidates, key=lambda tiling: (spills[tiling], time(tiling))))


def _plain_scale(score: Scalar) -> float | None:
    """The scale, if the score is nothing but the product times a positive constant."""
    if score is PRODUCT:
        return 1.0
    if score.op in ("arith.extf", "retype"):
        return _plain_scale(score.operands[0])
    if score.op != "arith.mulf":
        return None
    for product, factor in (score.operands, score.operands[::-1]):
        inner, number = _plain_scale(product), factor.unwidened.number
        if inner and number is not None and 0 < number < math.inf:
            return inner * number
    return None


class _OnlineSoftmax:
    """Keeps each row's largest score so far in `top`, and the sum of its weights relative to that in `sums`.

    A constant scale and the change to base 2 fold into one FMA for each weight. Any other score has the maximum
    subtracted first, because a mask of -3e38 would overflow if it were scaled.
    """

    def __init__(self, b: KernelBuilder, unit: Unit, result: Accumulator, plain_scale: float | None) -> None:
        self.b, self.unit, self.plain_scale = b, unit, plain_scale
        self.top, self.sums = (
            b.registers(result.values.shape[0], width=result.statistics_width).fill(x) for x in (_MINUS_INFINITY, 0)
        )

    def _exp2(self, x: Val) -> Val:
        if self.unit.dtype is DType.F32:
            return self.b.arithmetic("math.exp2", x)
        return self.b.each_lane("fast_exp2", x)

    def _finite(self, top: Val) -> Val:
        return self.b.select(top.equals(_MINUS_INFINITY), 0, top)

    def _weight(self, score: Val, top: Val) -> Val:
        """The softmax weight of a score that is in the units of `top`."""
        return self._exp2(score - top if self.plain_scale else (score - top) * LOG2_E)

    def absorb(self, scores: Accumulator, result: Accumulator, is_busy: bool) -> None:
        """Turns one tile of scores into weights in place, and rescales the earlier sums if the maximum has grown.

        `is_busy` means that an asynchronous product is still adding to `result`. We then wait for it as late as
        possible.
        """
        b, factor = self.b, (self.plain_scale or 0) * LOG2_E
        highest, width = (
            b.registers(*self.top.shape, width=scores.statistics_width).fill(_MINUS_INFINITY),
            scores.vector,
        )
        for r in scores.rows():
            for c in scores.columns(width):
                highest[r] = scores.fold(highest[r], scores.read(r, c, width), "arith.maxnumf")
        self.unit.combine_rows(highest, "arith.maxnumf")
        lag = b.registers(1).fill(_MINUS_INFINITY)
        for r in scores.rows():
            highest[r] = highest[r] * factor if factor else highest[r]
            lag[0] = b.arithmetic("arith.maxnumf", lag[0], highest[r][0] - self.top[r][0])
        # Any reference near the maximum gives the same softmax, so most steps can skip the rescaling.
        is_behind = self.unit.in_any_lane(lag[0].exceeds(_MOST_LAG))
        rescales, is_late = b.registers(*self.top.shape, width=self.top.width).fill(1), self.unit.branches_copy_scores
        for _ in b.when(ONE if is_late else is_behind):
            for r in scores.rows():
                before = self.top[r]
                raised = b.arithmetic("arith.maxnumf", before, highest[r])
                self.top[r] = b.select(is_behind, raised, before) if is_late else raised
                rescales[r] = self._weight(before, self._finite(self.top[r]))
                if is_late:  # a fast exp2 of 0 needn't be exactly 1, and the result is then left as it is
                    rescales[r] = b.select(is_behind, rescales[r], 1)
                self.sums[r] *= rescales[r]
                if not is_busy and not is_late:
                    result.scale_row(r, rescales[r])
        for r in scores.rows():
            top = self._finite(self.top[r])
            for c in scores.columns(width):
                score = scores.read(r, c, width)
                weight = self._exp2(b.multiply_add(score, factor, -top)) if factor else self._weight(score, top)
                scores.write(r, c, weight)
                self.sums[r] = scores.fold(self.sums[r], weight, "arith.addf")
        if is_busy or is_late:
            self.unit.wait_for(result, after=self.sums)
            for _ in b.when(is_behind):
                for r in result.rows():
                    result.scale_row(r, rescales[r])

    def normalise(self, result: Accumulator, sinks: Registers | None) -> None:
        b = self.b
        self.unit.combine_rows(self.sums, "arith.addf")
        for r in result.rows():
            total = self.sums[r]
            if sinks:
                total += self._weight(sinks[r] * LOG2_E if self.plain_scale else sinks[r], self._finite(self.top[r]))
            result.scale_row(r, b.select(total.equals(0), 0, 1 / total))  # a query that sees no key gives zeros

    def store_statistics(self, result: Accumulator, row: Expr, first_row: Expr, offset: Expr) -> None:
        """For split-KV, in place of `normalise`: stores the maximum and the sum, which the combining kernel needs."""
        b = self.b
        self.unit.combine_rows(self.sums, "arith.addf")
        for r in result.rows():
            for _ in b.when(less(first_row + result.row(r), row.extent)):
                place = offset.substitute(binding([row], [b.pin(first_row + result.row(r), row.extent)]))
                b.output.store(place, self.top[r][0] * (1 / LOG2_E if self.plain_scale else 1))
                b.output.store(place + 1, self.sums[r][0])


def build(b: KernelBuilder, kernel: Attention) -> None:
    tiling = _choose_tiling(b, kernel)
    b.features.add(features.products("attention", kernel.operand_type.value, tiling.unit))
    unit, row_tiles = make_unit(b, kernel.operand_type, tiling), ceil_divide(kernel.row.extent, tiling.rows)
    row_tiles = sequences.tiles_of(kernel, kernel.sequences, tiling.rows) if kernel.sequences else row_tiles
    part = kernel.split.part if kernel.split else ZERO
    for group in b.work_groups(kernel.batch.extent * row_tiles * part.extent, unit.group_size):
        batch, tile = _place(b, kernel, b.pin(group // part.extent, kernel.batch.extent * row_tiles), row_tiles)
        head = substituted(kernel, binding([kernel.batch, part], [batch, b.pin(group % part.extent, part.extent)]))
        tasks = sequences.entered(b, head, tile, tiling.rows) if kernel.sequences else [(head, tile * tiling.rows)]
        for own, first_row in tasks:
            unit.live_rows = own.row.extent - first_row
            unit.begin()
            _store(b, own, unit, _attend(b, own, unit, tiling, first_row), first_row)


def _place(b: KernelBuilder, kernel: Attention, group: Expr, row_tiles: Expr) -> tuple[Expr, Expr]:
    """Maps a work-group to its head and its tile of queries. Neighbours get the same head, so they share keys in L2.

    With a causal mask, which most masks that differ between queries are, later tiles take longer. They are launched
    first, for as many heads as fit in L2, so that the kernel's tail consists of short tiles.
    """
    heads = kernel.batch.extent
    if kernel.split or (not kernel.causal and (kernel.visible is None or kernel.visible.block is ZERO)):
        return b.pin(group // row_tiles, heads), b.pin(group % row_tiles, row_tiles)
    a_head = typical(kernel.position.extent) * (typical(kernel.depth.extent) + typical(kernel.column.extent))
    together = power_of_two_above(b.target.cache_bytes // kernel.operand_type.bytes_for(a_head) // 2 + 1)
    first, within = group // (row_tiles * together) * together, group % (row_tiles * together)
    count = minimum(together, heads - first)
    count = b.pin(count - 1, together) + 1
    return b.pin(first + within % count, heads), b.pin(row_tiles - 1 - within // count, row_tiles)


def _attend(b: KernelBuilder, kernel: Attention, unit: Unit, tiling: Tiling, first_row: Expr) -> Accumulator:
    layouts = _layouts(kernel, unit, tiling)
    all_steps = ceil_divide(kernel.position.extent, tiling.columns)
    first_step, steps = _steps(b, kernel, all_steps, tiling, first_row)
    if kernel.visible:
        first, end, clear_first, clear_end = _visible_keys(b, kernel, kernel.visible, first_row, tiling.rows)
        first_step = b.pin(first // tiling.columns, all_steps + 1)
        steps = b.pin(maximum(ceil_divide(end, tiling.columns) - first_step, 0), all_steps + 1)
    pipeline, query_tile, keys, values = _tiles(b, kernel, unit, (first_row, first_step * tiling.columns), steps)
    if tiling.holds_query:
        pipeline.arrive(ZERO)
    queries = unit.hold(query_tile) if tiling.holds_query else query_tile

    result = unit.accumulator(layouts.query, layouts.value)
    plain_scale = _plain_scale(kernel.score) if unit.dtype is not DType.F32 else None
    softmax = _OnlineSoftmax(b, unit, result, plain_scale)

    def weigh(step: Expr, earlier: Tile | Registers | None, is_at_an_edge: bool = True) -> Tile | Registers:
        """Computes this step's softmax weights. The step before's weights, `earlier`, multiply the values meanwhile."""
        first_key, stage = b.pin(first_step + step, all_steps) * tiling.columns, pipeline.stage(step)
        pipeline.arrive(step)
        scores = unit.product(layouts.query, queries, keys.at_stage(stage))
        if earlier:
            unit.multiply(result, earlier, values.at_stage(stage))
        pipeline.start_ahead(step)
        unit.wait_for(scores, later=int(earlier is not None))
        if kernel.visible:
            is_clear = less(clear_first, first_key + 1) * less(first_key + tiling.columns, clear_end + 1)
            for condition, formula in ((is_clear, kernel.visible.clear_score), (1 - is_clear, kernel.score)):
                for _ in b.when(condition):
                    _compute_scores(b, replace(kernel, score=formula), scores, first_row, first_key)
        elif not plain_scale:
            _compute_scores(b, kernel, scores, first_row, first_key)
        if is_at_an_edge:
            _hide_keys(b, kernel, scores, first_row, first_key)
        softmax.absorb(scores, result, is_busy=earlier is not None)
        weights = unit.as_operand(scores)
        unit.settle(result.values, weights)
        return weights

    def add(weights: Tile | Registers, step: Expr) -> None:
        unit.multiply(result, weights, values.at_stage(pipeline.stage(step)))
        unit.wait_for(result)

    if tiling.overlaps:
        for _ in b.when(less(0, steps)):
            weights = weigh(ZERO, None)
            assert isinstance(weights, Registers)
            pipeline.finish_ahead(ZERO)
            for before in b.loop(steps - 1, unroll=1):
                newer = weigh(before + 1, weights)
                assert isinstance(newer, Registers)
                weights.assign(newer)
                pipeline.finish_ahead(before + 1)
            pipeline.arrive(steps)
            add(weights, steps)
    else:
        for step, is_at_an_edge in _in_turn(b, kernel, tiling, first_row, first_step, steps):
            add(weigh(step, None, is_at_an_edge), step)
            pipeline.finish_ahead(step)
    pipeline.drain()
    if kernel.split:
        softmax.store_statistics(result, kernel.row, first_row, kernel.split.offset)
    else:
        softmax.normalise(result, _sinks(b, kernel, result, first_row))
    return result


def _tiles(
    b: KernelBuilder, kernel: Attention, unit: Unit, corner: tuple[Expr, Expr], steps: Expr
) -> tuple[Pipeline, Tile, Tile, Tile]:
    """A primed pipeline, and the tiles of queries, keys and values. `corner` is the first query and the first key."""
    tiling, (first_row, first_key), (query, key, value) = unit.tiling, corner, _operands(kernel)
    layouts, limit = _layouts(kernel, unit, tiling), ceil_divide(kernel.position.extent, tiling.columns)
    keys = unit.copy(key, layouts.key, (first_key, ZERO), (tiling.columns, 0))
    values = unit.copy(value, layouts.value, (ZERO, first_key), (0, tiling.columns))
    queries = unit.copy(query, layouts.query, (first_row, ZERO), (0, 0))
    on_time, late = ([keys], [values]) if tiling.overlaps else ([keys, values], [])
    pipeline = unit.pipeline(b, on_time, steps, limit, tiling.stages, late=late)
    pipeline.prime(once=[queries])
    return pipeline, queries.tile, keys.tile, values.tile


def _in_turn(
    b: KernelBuilder, kernel: Attention, tiling: Tiling, first_row: Expr, first_step: Expr, steps: Expr
) -> Iterator[tuple[Expr, bool]]:
    """Each step, and whether it may have keys to hide. Some compilers make a tighter loop of those that can't."""
    if not b.target.spells_out_loops or _window(kernel):
        yield from ((step, True) for step in b.loop(steps, unroll=1))
        return
    seen_by_all = _end_of_keys(kernel, first_row)
    inner = b.pin(minimum(steps, maximum(seen_by_all // tiling.columns - first_step, 0)), steps + 1)
    yield from ((step, False) for step in b.loop(inner, unroll=1))
    edges = b.loop(steps, inner, unroll=1) if kernel.causal else (inner for _ in b.when(less(inner, steps)))
    yield from ((step, True) for step in edges)


def _own_key(kernel: Attention, row: Expr) -> Expr:
    """The last key that a causal row sees."""
    return row // kernel.sequences.sharers + kernel.sequences.diagonal if kernel.sequences else row


def _end_of_keys(kernel: Attention, row: Expr) -> Expr:
    return minimum(kernel.position.extent, _own_key(kernel, row) + 1) if kernel.causal else kernel.position.extent


def _window(kernel: Attention) -> int:
    return kernel.sequences.window if kernel.sequences else 0


def _steps(b: KernelBuilder, kernel: Attention, all_steps: Expr, tiling: Tiling, first_row: Expr) -> tuple[Expr, Expr]:
    """The first tile of keys that this work-group visits, and how many it visits."""
    to_diagonal = ceil_divide(_own_key(kernel, first_row + tiling.rows - 1) + 1, tiling.columns)
    skipped, count = ZERO, minimum(all_steps, to_diagonal) if kernel.causal else all_steps
    if window := _window(kernel):
        skipped = b.pin(maximum(_own_key(kernel, first_row) + 1 - window, 0) // tiling.columns, all_steps + 1)
    if kernel.sequences:
        count = b.pin(maximum(count - skipped, 0), all_steps + 1)
    if kernel.split is None:
        return skipped, count
    part = kernel.split.part
    first, end = (b.pin(skipped + n * count // part.extent, all_steps + 1) for n in (part, part + 1))
    return first, b.pin(end - first, all_steps + 1)


def _visible_keys(b: KernelBuilder, kernel: Attention, visible: VisibleKeys, first_row: Expr, rows: int) -> list[Expr]:
    """The limits of `VisibleKeys` for this whole tile of queries."""
    block, count = visible.block, tiles_over(rows, MASK_BLOCK) + bool(rows % MASK_BLOCK)
    wanted = [first_row // MASK_BLOCK + n for n in range(1 if block is ZERO else count)]
    blocks = [b.pin(minimum(index, block.extent - 1), block.extent) for index in wanted]

    def over_blocks(limit: Scalar, combiner: str) -> Expr:
        total = reduce(partial(b.arithmetic, combiner), (b.evaluate(at(limit, [block], [index])) for index in blocks))
        return b.pin(b.op("arith.index_cast", [total], DType.INDEX), kernel.position.extent + 1)

    return list(map(over_blocks, visible.limits, ["arith.minsi", "arith.maxsi", "arith.maxsi", "arith.minsi"]))


def _nearest_row(b: KernelBuilder, kernel: Attention, row: Expr) -> Expr:
    """The row, or the last one that exists. Rows past the end are computed like the last one, and not stored."""
    return b.pin(minimum(row, kernel.row.extent - 1), kernel.row.extent)


def _compute_scores(b: KernelBuilder, kernel: Attention, scores: Accumulator, first_row: Expr, first_key: Expr) -> None:
    width = run_width(kernel.position.extent, scores.run)
    runs = kernel.position.extent // width

    def score(row: Expr, column: Expr, product: Val) -> Val:
        run = b.pin(minimum((first_key + column) // width, runs - 1), runs)
        formula = at(kernel.score, [kernel.row, kernel.position], [row, run * width + lane_of(width)])
        return b.evaluate(formula.replace(PRODUCT, held(product)), width)

    for r in scores.rows():
        scores.update(r, width, partial(score, _nearest_row(b, kernel, first_row + scores.row(r))))


def _hide_keys(b: KernelBuilder, kernel: Attention, scores: Accumulator, first_row: Expr, first_key: Expr) -> None:
    """Masks keys past the end, after the query, or before its window. Only the tiles at those edges pay for this."""
    length, last_key, window = kernel.position.extent, first_key + scores.shape[1] - 1, _window(kernel)
    on_diagonal = less(_own_key(kernel, first_row), last_key) if kernel.causal else ZERO
    at_window = less(first_key + window - 1, _own_key(kernel, first_row + scores.shape[0] - 1)) if window else ZERO

    def hidden(row: Expr, column: Expr, score: Val) -> Val:
        is_recent = less(_own_key(kernel, row), first_key + column + window) if window else ONE
        return b.select(less(first_key + column, _end_of_keys(kernel, row)) * is_recent, score, _MINUS_INFINITY)

    for _ in b.when(maximum(maximum(less(length - 1, last_key), on_diagonal), at_window)):
        for r in scores.rows():
            scores.update(r, 1, partial(hidden, first_row + scores.row(r)))


def _sinks(b: KernelBuilder, kernel: Attention, result: Accumulator, first_row: Expr) -> Registers | None:
    if kernel.sink.number == _MINUS_INFINITY:
        return None
    sinks = b.registers(result.values.shape[0])
    for r in result.rows():
        sinks[r] = b.evaluate(at(kernel.sink, [kernel.row], [_nearest_row(b, kernel, first_row + result.row(r))]))
    return sinks


def _store(b: KernelBuilder, kernel: Attention, unit: Unit, result: Accumulator, first_row: Expr) -> None:
    rows, columns = kernel.row.extent, kernel.column.extent
    for tile_row, column, runs in unit.results([result], run_width(columns, 16)):
        width = runs[0].width
        for _ in b.when(less(first_row + tile_row, rows) * less(column, columns)):
            place = [
                b.pin(first_row + tile_row, rows),
                b.pin(column // width, columns // width) * width + lane_of(width),
            ]
            b.write(store_at(kernel.store, [kernel.row, kernel.column], place, runs), width, ONE)
