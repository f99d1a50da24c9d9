"""Decoding attention over a short KV cache, where latency bounds the kernel. It has no loop and no matrix unit.

A work-group takes one part of the keys for one or two queries, and loads all of it into registers at once. A team of
threads holds a key's channels, and each team takes a few keys. The teams' sums meet in shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple

from ov_mlir_ext.compiler.ir.kernels import FEW_QUERIES, Attention, substituted
from ov_mlir_ext.compiler.ir.runs import WIDEST_RUN, lane_of, run_width
from ov_mlir_ext.compiler.ir.scalar import PRODUCT, Scalar
from ov_mlir_ext.compiler.schedules.building.evaluate import LOG2_E, KernelBuilder, at, held, store_at
from ov_mlir_ext.compiler.schedules.building.ops import Val
from ov_mlir_ext.compiler.schedules.building.shuffle import combine_across
from ov_mlir_ext.compiler.schedules.building.sizing import group_size_for, power_of_two_above, tiles_over, typical
from ov_mlir_ext.compiler.schedules.building.team import Team
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import binding, unflatten
from ov_mlir_ext.program.symbolic import Expr, expr, less, minimum, product

_GROUP_SIZE = 128
_MOST_ROWS = 2
_STATISTICS = 4  # behind a team's sums: its largest score and its sum of weights, padded


class _Key(NamedTuple):
    """One of a team's keys. One that isn't `live` stands in for a position that doesn't exist."""

    position: Expr
    live: Expr
    channels: Scalar
    values: Scalar


class _TeamSums(NamedTuple):
    """One query's attention to one team's keys, not yet divided by `total`."""

    top: Val
    total: Val
    sums: Val


def build(b: KernelBuilder, kernel: Attention) -> None:
    assert kernel.split is not None
    lanes = power_of_two_above(max(typical(kernel.depth.extent), typical(kernel.column.extent)) // WIDEST_RUN)
    count, part = run_width(kernel.row.extent, _MOST_ROWS), kernel.split.part
    grid = [kernel.batch.extent, part.extent, kernel.row.extent // count]
    for group in b.work_groups(product(grid), group_size_for(b, _GROUP_SIZE), loads_early=True):
        batch, own_part, block = (b.pin(i, n) for i, n in zip(unflatten(group, grid), grid, strict=True))
        own = substituted(kernel, binding([kernel.batch, part], [batch, own_part]))
        team, rows = Team(lanes, 1, b.thread % lanes, WIDEST_RUN), [block * count + r for r in range(count)]
        keys = [*_keys(b, own, team, part.extent)]
        for key in keys:
            b.prefetch([key.channels, key.values], WIDEST_RUN)
        b.wait()
        _store(b, own, rows, lanes, [*_attend(b, own, team, rows, keys)])


def _run_of(b: KernelBuilder, along: Expr, team: Team) -> Expr:
    """This thread's channels. Where a head's size is no power of two, the spare threads repeat the last ones."""
    runs = along.extent // WIDEST_RUN
    return minimum(team.member, runs - 1) * WIDEST_RUN + lane_of(WIDEST_RUN)


def _keys(b: KernelBuilder, kernel: Attention, team: Team, parts: Expr) -> Iterator[_Key]:
    """The keys of this thread's team. To spare a branch, all parts compute the fresh ones, but only one counts."""
    split, fresh, extent = kernel.split, kernel.fresh, kernel.position.extent
    assert split is not None
    teams, number = b.group_size // team.lanes, b.thread // team.lanes
    key = at(kernel.key, [kernel.depth], [depth := _run_of(b, kernel.depth, team)])
    value = at(kernel.value, [kernel.column], [_run_of(b, kernel.column, team)])
    for slot in range(tiles_over(split.keys, teams)):
        wanted = split.part * split.keys + (within := slot * teams + number)
        position = b.pin(minimum(wanted, extent - 1), extent)
        live = less(within, split.keys) * less(wanted, fresh.first if fresh else extent)
        yield _Key(position, live, *(at(x, [kernel.position], [position]) for x in (key, value)))
    if fresh is None:
        return
    count = fresh.number.extent
    for slot in range(tiles_over(int(min(count.bounds[1], FEW_QUERIES)), teams)):
        nearest = b.pin(minimum(wanted := slot * teams + number, count - 1), count)
        position, live = b.pin(fresh.first + nearest, extent), less(wanted, count) * less(parts - 2, split.part)
        channels = at(fresh.key, [fresh.number, kernel.depth], [nearest, depth])
        yield _Key(position, live, channels, at(value, [kernel.position], [position]))


def _exp(b: KernelBuilder, kernel: Attention, x: Val) -> Val:
    return b.arithmetic("math.exp", x) if kernel.operand_type is DType.F32 else b.each_lane("fast_exp2", x * LOG2_E)


def _largest(b: KernelBuilder, scores: list[Val]) -> tuple[Val, Val]:
    """The largest score, and a finite number to subtract in its place."""
    top = reduce(partial(b.arithmetic, "arith.maxnumf"), scores)
    return top, b.select(top.equals(-math.inf), 0, top)


def _attend(b: KernelBuilder, kernel: Attention, team: Team, rows: list[Expr], keys: list[_Key]) -> Iterator[_TeamSums]:
    queries = [at(kernel.query, [kernel.row, kernel.depth], [row, _run_of(b, kernel.depth, team)]) for row in rows]
    scores = [[at(kernel.score, [kernel.row, kernel.position], [row, key.position]) for key in keys] for row in rows]
    for value in (*queries, *(key.channels for key in keys), *(key.values for key in keys), *chain(*scores)):
        b.load_early(value, WIDEST_RUN)
    has_channels = less(team.member * WIDEST_RUN, kernel.depth.extent)
    lefts = [b.evaluate(team.with_totals(b, query), WIDEST_RUN) for query in queries]
    products = b.registers(len(rows) * len(keys))
    for n, key in enumerate(keys):
        right = b.evaluate(team.with_totals(b, key.channels), WIDEST_RUN)
        for r, left in enumerate(lefts):
            products[r * len(keys) + n] = b.select(has_channels, b.dot(left, right), 0)
    combine_across(b, products, "arith.addf", team.lanes)
    for r, formulas in enumerate(scores):
        own = [
            b.select(key.live, b.evaluate(formula.replace(PRODUCT, held(products[r * len(keys) + n]))), -math.inf)
            for n, (key, formula) in enumerate(zip(keys, formulas, strict=True))
        ]
        top, finite = _largest(b, own)
        weights, sums = [_exp(b, kernel, score - finite) for score in own], b.widen(0, WIDEST_RUN)
        for weight, key in zip(weights, keys, strict=True):
            sums = b.multiply_add(weight, b.evaluate(key.values, WIDEST_RUN), sums)
        yield _TeamSums(top, reduce(Val.__add__, weights), sums)


def _store(b: KernelBuilder, kernel: Attention, rows: list[Expr], lanes: int, found: list[_TeamSums]) -> None:
    """Adds the teams' sums, each rescaled to the largest score of all, and stores them with their statistics."""
    assert kernel.split is not None
    teams, padded, columns = b.group_size // lanes, lanes * WIDEST_RUN, typical(kernel.column.extent)
    pitch, member = padded + _STATISTICS, b.thread % lanes
    shared = b.local(DType.F32, len(rows) * teams * pitch)
    for r, (top, total, sums) in enumerate(found):
        start = (r * teams + b.thread // lanes) * pitch
        for n, half in enumerate(sums.split(4)):
            shared.store(start + member * WIDEST_RUN + 4 * n, half)
        for _ in b.when(less(member, 1)):
            shared.store(start + padded, b.vector([top, total]))
    b.barrier()
    width = min(power_of_two_above(tiles_over(len(rows) * columns, b.group_size)), 4)
    runs = columns // width
    for item in b.loop(len(rows) * runs, b.thread, expr(b.group_size), unroll=1):
        own, run = b.pin(item // runs, len(rows)), b.pin(item % runs, runs)
        starts = [(own * teams + team) * pitch for team in range(teams)]
        statistics = [shared.load(start + padded, 2) for start in starts]
        top, finite = _largest(b, [pair[0] for pair in statistics])
        total, sums = b.number(0), b.widen(0, width)
        for start, pair in zip(starts, statistics, strict=True):
            weight = _exp(b, kernel, pair[0] - finite)
            total = b.multiply_add(weight, pair[1], total)
            sums = b.multiply_add(weight, shared.load(start + run * width, width), sums)
        place = [rows[0] + own, run * width + lane_of(width)]
        b.write(store_at(kernel.store, [kernel.row, kernel.column], place, [sums]), width, expr(1))
        for _ in b.when(less(run, 1)):
            b.output.store(kernel.split.offset.substitute(binding([kernel.row], place[:1])), b.vector([top, total]))
