"""Gives a kernel a second form, for the calls in which no dynamic size turns out to be 1 and so broadcasts.

An index into such a size is clamped, as `min(column, size - 1)`, which rules out vector loads along it.
"""

from __future__ import annotations

from ov_mlir_ext.compiler.ir.kernels import Choice, Computation, Map, RowReduction, Store, substituted
from ov_mlir_ext.compiler.ir.runs import advances_along
from ov_mlir_ext.compiler.ir.scalar import Scalar
from ov_mlir_ext.compiler.schedules.building.evaluate import at, store_at
from ov_mlir_ext.program.shapes import axes
from ov_mlir_ext.program.symbolic import Call, Expr, Symbol, equal, from_atom, maximum, product, variable


def with_equal_sizes(kernel: Computation) -> Computation:
    """The kernel with a second form for calls in which no size broadcasts, if that form loads vectors where the general
    one can't.
    """
    if not isinstance(kernel, Map | RowReduction):
        return kernel
    offsets = [load.indices[0] for load in kernel.store.value.find("load")]
    sizes = dict(pair for offset in offsets for pair in _clamped_sizes(offset))
    if not sizes or any(not extent.symbols.isdisjoint(sizes) for extent in sizes.values()):
        return kernel
    general = kernel
    for size, extent in sizes.items():
        kernel = with_length(kernel, from_atom(size), extent) if isinstance(kernel, RowReduction) else kernel
    offsets = [load.indices[0] for load in kernel.store.value.find("load")]
    bound = [reduction.indices[0] for reduction in kernel.store.value.find("reduce")]
    along = [*(axes(kernel.shape)[-1:] if isinstance(kernel, Map) else [kernel.column]), *bound]
    variables = [*axes(kernel.shape)] if isinstance(kernel, Map) else [kernel.row, *along]
    if any(not x.extent.symbols.isdisjoint(sizes) for x in variables):
        return general
    if all(advances_along(x, v) or not advances_along(x.substitute(sizes), v) for x in offsets for v in along):
        return general
    are_equal = product(equal(from_atom(size), extent) for size, extent in sizes.items())
    return Choice(are_equal, substituted(kernel, sizes), general)


def with_length(kernel: RowReduction, old: Expr, new: Expr) -> RowReduction:
    """The kernel for the calls in which loops of the length `old` have the length `new`, which has tighter bounds."""

    def resized(scalar: Scalar) -> Scalar:
        if scalar.op != "reduce" or (over := scalar.indices[0]).extent is not old:
            return scalar
        own = variable(over.symbol.name, new)
        return scalar.with_parts([at(scalar.operands[0], [over], [own])], [own])

    column = variable("column", new) if kernel.column.extent is old else kernel.column
    store = store_at(Store(kernel.store.value.rewrite(resized), kernel.store.offset), [kernel.column], [column])
    return RowReduction(kernel.row, column, store)


def _clamped_sizes(offset: Expr) -> list[tuple[Symbol, Expr]]:
    """The sizes that an offset clamps a variable to, each with the extent of that variable."""
    clamps = (x for atoms, _ in offset.terms for x in atoms if isinstance(x, Call) and x.function == "min")
    return [
        (size, index.extent)
        for clamp in clamps
        for index, limit in (clamp.arguments, clamp.arguments[::-1])
        if isinstance(index.atom, Symbol) and index.atom.extent is not None
        for size in limit.symbols
        if size.extent is None and limit is maximum(from_atom(size) - 1, 0)
    ]
