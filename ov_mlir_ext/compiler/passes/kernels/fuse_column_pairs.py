"""Fuses work that needs two columns of a GEMM at once into its epilogue: a gated MLP, or a rotary embedding.

    %1 = x @ gate; %2 = silu(%1) * (x @ up)    becomes    %2 = one GEMM with two right operands

Both accumulators have the same layout, so each thread holds both halves of a pair in its registers.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.kernels import ColumnRange, Contraction, Job, Map, RowReduction, Store, substituted
from ov_mlir_ext.compiler.ir.scalar import PRODUCTS, Scalar
from ov_mlir_ext.compiler.ir.views import offset_of
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.shapes import Indices, axes, binding, flatten, unflatten
from ov_mlir_ext.program.symbolic import Expr, less, maximum, select, variable


def fuse_column_pairs(function: Function, options: Options) -> None:
    jobs, outputs = function.jobs, function.outputs
    readers = Counter(source for job in jobs for source in job.sources)
    private: dict[Tensor, Job] = {}
    result: dict[Tensor, Job] = {}
    for job in jobs:
        result[job.result] = job
        for producer in (private[source] for source in job.sources if source in private):
            if fused := _gated(producer, job) or _halved(producer, job) or _rotated(producer, job):
                result[job.result] = Job(fused, job.result, tuple(dict.fromkeys(producer.origins + job.origins)))
                del result[producer.result]
                break
            if _may_mix_columns(producer, job):
                reason = "it is no gate, and no rotation of neighbouring columns or of two halves in a head"
                function.refuse("fuse_column_pairs", job.origins, reason)
        else:
            if isinstance(job.computation, Contraction) and readers[job.result] == 1 and job.result not in outputs:
                private[job.result] = job
            elif isinstance(job.computation, Contraction) and readers[job.result]:
                function.refuse("fuse_column_pairs", job.origins, "its result has several readers, or is an output")
    function.jobs = list(result.values())


def _may_mix_columns(producer: Job, consumer: Job) -> bool:
    """Whether the consumer is a candidate at all. A GEMM that just multiplies the result isn't."""
    kernel = consumer.computation
    if isinstance(kernel, Contraction):
        return any(load.detail is producer.result for load in _only_store(kernel).value.find("load"))
    return isinstance(kernel, Map | RowReduction)


def _only_store(kernel: Contraction) -> Store:
    return kernel.ranges[0].stores[0]


def _with_values(value: Scalar, tensor: Tensor, at_offsets: dict[Expr, Scalar]) -> Scalar | None:
    """`value` without its loads of `tensor`, if each is at one of the offsets."""

    def replaced(scalar: Scalar) -> Scalar:
        is_ours = scalar.op == "load" and scalar.detail is tensor
        return at_offsets.get(flatten(scalar.indices, tensor.shape), scalar) if is_ours else scalar

    result = value.rewrite(replaced)
    return None if any(load.detail is tensor for load in result.find("load")) else result


def _gated(producer: Job, consumer: Job) -> Contraction | None:
    """A gated MLP: two projections of one input, where the second reads the first's result in its epilogue."""
    first, second = producer.computation, consumer.computation
    if not isinstance(first, Contraction) or not isinstance(second, Contraction):
        return None
    if any(getattr(first, name) is not getattr(second, name) for name in ("batch", "row", "column", "depth", "left")):
        return None
    if any(load.detail is producer.result for load in second.rights[0].find("load")):
        return None
    gate, store = _only_store(first), _only_store(second)
    value = _with_values(store.value.replace(*PRODUCTS), producer.result, {gate.offset: gate.value})
    if value is None:
        return None
    whole = ColumnRange(0, second.column, (Store(value, store.offset),))
    return dataclasses.replace(second, rights=first.rights + second.rights, ranges=(whole,))


def _halved(producer: Job, consumer: Job) -> Contraction | None:
    """A gated MLP with one projection, as GEGLU has: a map that combines two halves of its columns, or neighbours."""
    projection, gating = producer.computation, consumer.computation
    if not isinstance(projection, Contraction) or not isinstance(gating, Map):
        return None
    if 2 * consumer.result.elements is not producer.result.elements or projection.column.extent.factor % 4:
        return None
    pair, outer = variable("column", projection.column.extent // 2), [projection.batch, projection.row]
    offset = flatten([*outer, pair], [index.extent for index in (*outer, pair)])
    store = substituted(gating.store, binding(axes(gating.shape), unflatten(offset, gating.shape)))
    for sides in ([pair, pair + pair.extent], [2 * pair, 2 * pair + 1]):
        if value := _with_values(store.value, producer.result, _values_at(projection, sides)):
            return _with_pairs(projection, pair, sides, [Store(value, store.offset)])
    return None


def _values_at(projection: Contraction, sides: Sequence[Expr]) -> dict[Expr, Scalar]:
    """The values that the projection stores for two columns, by their offsets."""
    stores = (substituted(_only_store(projection), binding([projection.column], [side])) for side in sides)
    return {x.offset: x.value.replace(PRODUCTS[0], product) for x, product in zip(stores, PRODUCTS, strict=True)}


def _with_pairs(projection: Contraction, pair: Expr, sides: Sequence[Expr], stores: Sequence[Store]) -> Contraction:
    rights = tuple(projection.rights[0].substitute(binding([projection.column], [side])) for side in sides)
    return dataclasses.replace(projection, column=pair, rights=rights, ranges=(ColumnRange(0, pair, tuple(stores)),))


def _rotated(producer: Job, consumer: Job) -> Contraction | None:
    """A rotary embedding: a map that mixes each element of a projection with one at a fixed distance in its head.

    That is its neighbour, or the one half a head away. If only the start of a head rotates, it is half of that.
    """
    projection, mixing = producer.computation, consumer.computation
    if not isinstance(projection, Contraction) or not isinstance(mixing, Map):
        return None
    columns, head = projection.column.extent.constant, mixing.shape[-1].constant or 0
    if consumer.result.elements is not producer.result.elements or not columns or columns <= 2:
        return None
    offsets = [offset_of(load) for load in mixing.store.value.find("load") if load.detail is producer.result]
    halves = {abs((offset - offsets[0]).constant or 0) for offset in offsets} if head and head % 2 == 0 else set()
    pairings = [[_Pairs(0, n, 2 * n)] for n in (head // 2, 1) if n]
    pairings += [[_Pairs(0, n, head), _Pairs(2 * n, head // 2 - n, head)] for n in sorted(halves) if 0 < n < head // 2]
    fitting = (pairing for pairing in pairings if columns % pairing[0].period == 0)
    return next(filter(None, (_in_pairs(projection, producer.result, mixing, x) for x in fitting)), None)


class _Pairs(NamedTuple):
    """In each `period` of columns, those from `start` on, each with the one that lies `distance` behind it."""

    start: int
    distance: int
    period: int


def _in_pairs(projection: Contraction, result: Tensor, mixing: Map, pairing: Sequence[_Pairs]) -> Contraction | None:
    """The projection with the map in its epilogue, which has a range of columns for each kind of pair."""
    whole, first = variable("column", projection.column.extent // 2), 0
    ranges, columns = list[ColumnRange](), list[Expr]()
    for start, distance, period in pairing:
        head, place_in_half = variable("head", projection.column.extent // period), variable("place", distance)
        sides = [head * period + start + n * distance + place_in_half for n in range(2)]
        values, stores = _values_at(projection, sides), []
        for offset in values:
            place = binding(axes(mixing.shape), _place_in(mixing, result, offset))
            if (value := _with_values(mixing.store.value.substitute(place), result, values)) is None:
                return None
            stores.append(Store(value, mixing.store.offset.substitute(place)))
        pair, own = variable("column", head.extent * distance), maximum(whole - first, 0)
        in_range = binding([head, place_in_half], [pair // distance, pair % distance])
        ranges.append(ColumnRange(first, pair, substituted(tuple(stores), in_range)))
        sides = [side.substitute(binding([head, place_in_half], [own // distance, own % distance])) for side in sides]
        columns = [select(less(whole, first), *both) for both in zip(columns, sides, strict=True)] if first else sides
        first += pair.extent.constant or 0
    rights = tuple(projection.rights[0].substitute(binding([projection.column], [side])) for side in columns)
    return dataclasses.replace(projection, column=whole, rights=rights, ranges=tuple(ranges))


def _place_in(mixing: Map, projection: Tensor, offset: Expr) -> Indices:
    """The map's element that goes with the projection's at `offset`. A cache has its axes in another order."""
    variables = axes(mixing.shape)
    for load in mixing.store.value.find("load"):
        is_permuted = load.detail is projection and Counter(load.indices) == Counter(variables)
        if is_permuted and tuple(index.extent for index in load.indices) == projection.shape:
            moved = dict(zip(load.indices, unflatten(offset, projection.shape), strict=True))
            return tuple(moved[axis] for axis in variables)
    return unflatten(offset, mixing.shape)
