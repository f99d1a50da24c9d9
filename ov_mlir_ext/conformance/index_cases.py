"""The cases of the ops that reorder, look up and scatter elements."""

from __future__ import annotations

from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as ops
from openvino.utils.node_factory import NodeFactory

from ov_mlir_ext.conformance.case import Array, Case, integers, like


def _assigned(x: Array, place: Any, values: Array) -> Array:
    result = x.copy()
    result[place] = values
    return result


def _combined(x: Array, place: Any, values: Array, combine: np.ufunc) -> Array:
    result = x.copy()
    combine.at(result, place, values)
    return result


def _largest(x: Array, count: int) -> list[Array]:
    places = np.argsort(-x, -1, kind="stable")[..., :count]
    return [np.take_along_axis(x, places, -1), places]


def _reverse(x: ov.Node) -> ov.Node:
    return NodeFactory("opset1").create("Reverse", [x, ops.constant(integers(1))], {"mode": "index"})


def _reversed_starts(x: Array, lengths: Array) -> Array:
    return np.stack([np.concatenate([row[:n][::-1], row[n:]]) for row, n in zip(x, lengths, strict=True)])


_PLACES = np.array([[2, 19], [-3, 0], [1, -2], [0, 7]])
_COLUMNS = np.array([[0, 19, 4, 4], [-1, 3, 2, 19], [7, 7, 7, 5]])
_ROWS = np.arange(3)[:, None]

_EDGES, _PICKS = [0.0, 1, 1, 2, 4], integers(2, 0, 1, 1, 2, 0)


def _in_bags(table: Array, rows: Array, starts: Array) -> Array:
    return np.stack([table[bag].sum(0) for bag in np.split(rows, starts[1:])])


CASES = [
    Case("Bucketize", lambda x: ops.bucketize(x, like(x, _EDGES), "i32"), lambda x: np.searchsorted(_EDGES, x)),
    Case(
        "SearchSorted",
        lambda x: ops.search_sorted(like(x, _EDGES), x, True),
        lambda x: np.searchsorted(_EDGES, x, "right"),
    ),
    *(
        Case(op, build, lambda x, rows: x[rows].sum(1), extra=[_PICKS.reshape(3, 2)])
        for op, build in (
            ("EmbeddingBagPacked", ops.embedding_bag_packed),
            ("EmbeddingBagPackedSum", ops.embedding_bag_packed_sum),
        )
    ),
    Case("EmbeddingBagOffsets", ops.embedding_bag_offsets, _in_bags, extra=[_PICKS, integers(0, 3, 3, 4)]),
    Case("EmbeddingBagOffsetsSum", ops.embedding_bag_offsets_sum, _in_bags, extra=[_PICKS, integers(0, 3, 3, 4)]),
    Case(
        "EmbeddingSegmentsSum",
        lambda *x: ops.embedding_segments_sum(*x, ops.constant(np.int64(3))),
        lambda x, rows, _: _in_bags(x, rows, integers(0, 4, 4)),
        extra=[_PICKS, integers(0, 0, 0, 0, 2, 2)],
    ),
    Case("Roll", lambda x: ops.roll(x, [1, -23], [0, -1]), lambda x: np.roll(x, [1, -23], [0, -1])),
    Case("Roll", lambda x, n: ops.roll(x, n, [1]), lambda x, n: np.roll(x, n, 1), extra=[np.array([-3], np.int32)]),
    Case("Reverse", _reverse, lambda x: x[:, ::-1]),
    Case(
        "ReverseSequence", lambda x, n: ops.reverse_sequence(x, n, 0, 1), _reversed_starts, extra=[integers(20, 1, 7)]
    ),
    Case("CumSum", lambda x: ops.cum_sum(x, 1), lambda x: x.cumsum(1)),
    Case("CumSum", lambda x: ops.cum_sum(x, 0, True, True), lambda x: x[::-1].cumsum(0)[::-1] - x),
    Case("TopK", lambda x: ops.topk(x, 5, -1, "max", "value", stable=True).outputs(), lambda x: _largest(x, 5)),
    Case("TopK", lambda x: ops.topk(x, 1, 1, "min", "value", "i64", True).output(1), lambda x: _largest(-x, 1)[1]),
    Case("GatherND", ops.gather_nd, lambda x, i: x[tuple(i.T)], static=1, extra=[_PLACES]),
    Case(
        "OneHot",
        lambda x: ops.one_hot(ops.convert(x, "i32"), 4, np.float32(2), np.float32(-1), 1),
        lambda x: np.where(x[:, None] == np.arange(4)[:, None], 2.0, -1.0),
    ),
    Case(
        "SliceScatter",
        lambda x, y: ops.slice_scatter(x, y, [10], [2], [-2], [1]),
        lambda x, y: _assigned(x, np.s_[:, 10:2:-2], y),
        ((3, 20), (3, 4)),
    ),
    Case(
        "ScatterUpdate",
        lambda x, y, i: ops.scatter_update(x, i, y, 1),
        lambda x, y, i: _assigned(x, np.s_[:, i], y),
        ((3, 20), (3, 4)),
        extra=[integers(5, 0, 19, 6)],
    ),
    Case(
        "ScatterNDUpdate",
        lambda x, y, i: ops.scatter_nd_update(x, i, y),
        lambda x, y, i: _assigned(x, tuple(i.T), y),
        ((3, 20), (4,)),
        static=1,
        extra=[_PLACES],
    ),
    Case(
        "ScatterNDUpdate",
        lambda x, y, i: ops.scatter_nd_update(x, i, y, "max"),
        lambda x, y, i: _combined(x, i[:, 0], y, np.maximum),
        ((3, 20), (4, 20)),
        static=1,
        extra=[integers(2, 0, 2, -1)[:, None]],
    ),
    Case(
        "ScatterElementsUpdate",
        lambda x, y, i: ops.scatter_elements_update(x, i, y, 1, "sum"),
        lambda x, y, i: _combined(x, (_ROWS, i), y, np.add),
        ((3, 20), (3, 4)),
        extra=[_COLUMNS],
    ),
]
