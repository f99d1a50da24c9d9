"""Turns each fused group into a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from ov_mlir_ext.compiler.ir.graph import sequences_of
from ov_mlir_ext.compiler.ir.inline import Inliner
from ov_mlir_ext.compiler.ir.kernels import (
    Attention,
    ColumnRange,
    Computation,
    Contraction,
    Job,
    Lines,
    RowReduction,
    Store,
    Window,
    plain_map,
    with_scalars,
)
from ov_mlir_ext.compiler.ir.products import as_product
from ov_mlir_ext.compiler.ir.recurrences import recurrence_of
from ov_mlir_ext.compiler.ir.runs import advances_along, is_aligned_along
from ov_mlir_ext.compiler.ir.scalar import LINE_OPS, Scalar
from ov_mlir_ext.compiler.ir.views import offset_of
from ov_mlir_ext.compiler.passes.fuse.epilogue import Epilogue
from ov_mlir_ext.compiler.passes.fuse.groups import Group
from ov_mlir_ext.program.shapes import Indices, binding, unflatten
from ov_mlir_ext.program.symbolic import ZERO, Expr, Symbol, product, variable

_MOST_RESULTS = 4  # of one window


class _Merger:
    """Flattens sets of axes into a kernel's variables, such as all of a GEMM's row axes into `row`."""

    def __init__(self, inline: Inliner) -> None:
        self._inline = inline
        self._values: dict[Symbol, Expr] = {}

    def merge(self, name: str, axes: Sequence[Expr]) -> Expr:
        extents = [axis.extent for axis in axes]
        flat = variable(name, product(extents))
        self._values.update(binding(axes, unflatten(flat, extents)))
        return flat

    def __call__(self, value: Scalar) -> Scalar:
        return self._inline(value).substitute(self._values)

    def store(self, value: Scalar, offset: Expr) -> Store:
        return Store(self(value), offset.substitute(self._values))


def outline(groups: Sequence[Group]) -> list[Job]:
    inline = Inliner({group.result for group in groups})
    return [
        Job(_computation(group, inline), group.result, tuple(dict.fromkeys(t.origin for t in reversed(group.members))))
        for group in groups
    ]


def _computation(group: Group, inline: Inliner) -> Computation:
    merger, plain = _Merger(inline), plain_map(group.result)
    if group.epilogue is not None:
        return _contraction(group.epilogue, merger) or _attention(group.epilogue, merger)
    if (body := plain.store.value).op in LINE_OPS:
        line, position = merger.merge("line", group.result.axes[:1]), merger.merge("position", body.indices)
        return Lines(body.op, line, position, group.result.shape[1], tuple(map(merger, body.operands)), body.detail)
    if body.op == "recurrence":
        line = merger.merge("line", body.indices[2:])
        return recurrence_of(body.with_parts([*map(merger, body.operands)]), line)
    if group.row_axes is None:
        return with_scalars(plain, inline)
    rows, columns = _without(group.row_axes, ()), _without(group.result.axes, group.row_axes)
    column = merger.merge("column", columns)
    if (
        rows
        and (column.extent.constant or _MOST_RESULTS + 1) <= _MOST_RESULTS
        and _is_window(inline(plain.store.value), rows[-1])
    ):
        row, pixel = merger.merge("row", rows[:-2]), merger.merge("pixel", rows[-2:-1])
        channel = merger.merge("channel", rows[-1:])
        return Window(row, pixel, channel, column, merger.store(plain.store.value, plain.store.offset))
    row = merger.merge("row", rows)
    return RowReduction(row, column, merger.store(plain.store.value, plain.store.offset))


def _is_window(value: Scalar, channel: Expr) -> bool:
    """Whether its reductions are alike, and read an image in vectors along `channel`."""
    reductions = value.find("reduce")
    if len({r.indices[0].extent for r in reductions}) != 1 or any(r.operands[0].find("reduce") for r in reductions):
        return False
    return all(
        any(
            load.detail.is_image and load.depends_on(r.indices[0]) and is_aligned_along(offset_of(load), channel, 2)
            for load in r.find("load")
        )
        for r in reductions
    )


def _without(axes: Indices, dropped: Sequence[Expr]) -> list[Expr]:
    return [axis for axis in axes if axis is not ZERO and axis not in dropped]


def _contraction(epilogue: Epilogue, merger: _Merger) -> Contraction | None:
    found = as_product(epilogue.members[0].body, epilogue.members[0].axes)
    if found is None:
        return None
    if not found.columns or (found.rows and advances_along(epilogue.offset, found.rows[-1])):
        found = found.transposed()
    batch, row = merger.merge("batch", found.batch), merger.merge("row", found.rows)
    column, depth = merger.merge("column", found.columns), merger.merge("depth", [found.depth])
    whole = ColumnRange(0, column, (merger.store(epilogue.value, epilogue.offset),))
    return Contraction(batch, row, column, depth, merger(found.left), (merger(found.right),), (whole,))


def _attention(epilogue: Epilogue, merger: _Merger) -> Attention:
    anchor = epilogue.members[0]
    assert anchor.body is not None
    variables, (causal, _) = anchor.body.indices[:4], anchor.body.detail
    batch = merger.merge("batch", _without(anchor.axes, variables))
    names = ["row", "column", "depth", "position"]
    row, column, depth, position = (merger.merge(name, [axis]) for name, axis in zip(names, variables, strict=True))
    query, key, value, score, sink = map(merger, anchor.body.operands[:5])
    store = merger.store(epilogue.value, epilogue.offset)
    sequences = with_scalars(sequences_of(anchor.body), merger)
    return Attention(
        batch, row, column, depth, position, query, key, value, score, sink, causal, store, sequences=sequences
    )
