"""Splits a long reduction with few results across the device, as GroupNorm has.

    %1[g] = sum(r < 1000000: %0[g, r])    becomes    %2[g, part] = sum(q < 4000: %0[g, 4000*part + q])
                                                     %1[g] = sum(part < 250: %2[g, part])

If the channels lie innermost, each channel gets partial sums of its own, so that they are read in vectors.

A variance and its mean share one pass over the data. Each part sums its elements' distances from its first element, and
their squares. Unlike plain sums of squares, these don't cancel when the mean is large.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.function import Function
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.products import as_product
from ov_mlir_ext.compiler.ir.runs import advances_along
from ov_mlir_ext.compiler.ir.scalar import Scalar, arithmetic, constant, identity_of, index_value, node, only_where
from ov_mlir_ext.compiler.ir.views import offset_of, root_load
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import Indices, axes, binding
from ov_mlir_ext.program.symbolic import ONE, ZERO, Call, Expr, ceil_divide, equal, less, maximum, minimum, variable

_SHORTEST = 2**15  # elements of a row; with fewer, the second launch costs more than the split saves
_SHORTEST_COLUMN = 2**12
_LEAST_PART, _LEAST_COLUMN_PART = 2**12, 2**6
_PARTS_A_UNIT = 4
_CHANNELS_A_GROUP = 128  # that a work-group of the window schedule takes
_MOST_INLINED = 3


def split_reductions(function: Function, options: Options) -> None:
    order = graph.in_order(function.outputs)
    fixed = graph.fixed_among(order, function.constants)
    users, wanted = graph.users_of(order), _PARTS_A_UNIT * options.target.compute_units
    done = set(fixed)
    for tensor in reversed(order):  # a variance comes before its mean
        if tensor in done or tensor.body is None or tensor.body.op != "reduce" or as_product(tensor.body, tensor.axes):
            continue
        element, centre, sums = _as_variance(tensor) or (tensor.body.operands[0], None, None)
        if (parts := _parts_of(tensor, element, wanted)) is None:
            continue
        if centre is None or sums is None:
            _split(tensor, parts)
        else:
            _split_moments(tensor, sums, centre, parts)
            done.add(sums)
        _keep_statistics(tensor, users, fixed)


@dataclass(frozen=True)
class _Parts:
    """How a reduction is cut into parts. The reduction's variable is `channel * length + part * chunk + step`.

    A tensor of partial results has `shape`. If `is_column`, its last axis merges the channel with the result's last.
    """

    result: Tensor
    element: Scalar
    over: Expr
    channels: Expr
    count: Expr
    is_column: bool

    @property
    def length(self) -> Expr:
        return self.over.extent // self.channels

    @property
    def chunk(self) -> Expr:
        return ceil_divide(self.length, self.count)

    @cached_property
    def _rows(self) -> list[Expr]:
        return [axis for axis in self.result.axes if axis is not ZERO] or [ZERO]

    @property
    def shape(self) -> Indices:
        *outer, last = (axis.extent for axis in self._rows)
        return (*outer, self.count, last * self.channels) if self.is_column else (*outer, last, self.count)

    def _variable(self, name: str, extent: Expr) -> Expr:
        return variable(f"{self.over.symbol.name}_{name}", extent)

    def at(self, step: Expr) -> tuple[Scalar, Expr]:
        """In terms of a partial result's axes: the element at this step, and whether the part reaches that far."""
        *outer, a, b = axes(self.shape)
        part, last, channel = (a, b // self.channels, b % self.channels) if self.is_column else (b, a, ZERO)
        digit, place = self._variable("channel", self.channels), self._variable("place", self.length)
        element = self.element.substitute(binding([self.over], [digit * self.length + place]))
        wanted = part * self.chunk + step
        values = [*outer, last, channel, minimum(wanted, self.length - 1)]
        return element.substitute(binding([*self._rows, digit, place], values)), less(wanted, self.length)

    def reduced(self, name: str, combiner: str, term: Scalar, step: Expr, is_inside: Expr) -> Tensor:
        value = only_where(is_inside, term, identity_of(combiner, term.dtype))
        return Tensor(self.shape, term.dtype, _reduce(combiner, value, step), self.result.origin)

    def each(self, name: str) -> tuple[Expr, Expr, list[Expr]]:
        """A variable for the second stage, its part, and the indices of its partial result."""
        both = self._variable(name, self.count * self.channels)
        part, (*outer, last) = both // self.channels, self._rows
        inner = [part, last * self.channels + both % self.channels] if self.is_column else [last, part]
        return both, part, [*outer, *inner]

    def step(self, name: str) -> Expr:
        return self._variable(name, self.chunk)


def _reduce(combiner: str, term: Scalar, over: Expr) -> Scalar:
    return term if over is ZERO else node("reduce", term.dtype, [term], [over], combiner)


def _parts_of(tensor: Tensor, element: Scalar, wanted: int) -> _Parts | None:
    """How to split the reduction, if at all.

    A dynamic length is split only in an image. Elsewhere it is mostly a softmax's or a sum's over a few tokens.
    """
    assert tensor.body is not None
    (over,), rows = tensor.body.indices, max(tensor.elements.factor, 1)
    roots = [root_load(load) for load in element.find("load") if load.depends_on(over)]
    if not roots:
        return None
    offset, last = offset_of(roots[0]), next((axis for axis in reversed(tensor.axes) if axis is not ZERO), ZERO)
    channels = _channels_in(offset, over) if roots[0].detail.is_image else ONE
    is_column = channels is not ONE or advances_along(offset, last)
    length = over.extent // channels
    if is_column:
        most, least = wanted * _CHANNELS_A_GROUP // (rows * channels.factor), _LEAST_COLUMN_PART
        is_long = (length.constant or _SHORTEST_COLUMN * roots[0].detail.is_image) >= _SHORTEST_COLUMN
    else:
        most, least, is_long = wanted // rows, _LEAST_PART, (length.constant or 0) >= _SHORTEST
    if channels is ONE and (most < _PARTS_A_UNIT or not is_long):
        return None
    return _Parts(tensor, element, over, channels, minimum(ceil_divide(length, least), max(most, 1)), is_column)


def _channels_in(offset: Expr, over: Expr) -> Expr:
    """The extent of the variable's leading digit, if the offset advances along that. Otherwise 1."""
    for atom in (atom for atoms, _ in offset.terms for atom in atoms):
        if isinstance(atom, Call) and atom.function == "floordiv" and atom.arguments[0] is over:
            length = atom.arguments[1]
            count = over.extent // length
            if count.constant and count * length is over.extent:
                digit = variable("digit", count)
                if advances_along(
                    offset.substitute(binding([over], [digit * length + variable("rest", length)])), digit
                ):
                    return count
    return ONE


def _split(tensor: Tensor, parts: _Parts) -> None:
    assert tensor.body is not None
    combiner, step = tensor.body.detail, parts.step("step")
    element, is_inside = parts.at(step)
    partial = parts.reduced("step", combiner, element, step, is_inside)
    partial.is_kept, (both, _, place) = True, parts.each("part")
    tensor.redefine(_reduce(combiner, partial.load(place), both))


def _as_variance(tensor: Tensor) -> tuple[Scalar, Scalar, Tensor] | None:
    """The element, the centre and the sum behind it, if the tensor sums (element - centre)² and the centre comes from a
    sum of the same elements.
    """
    assert tensor.body is not None
    (over,), square = tensor.body.indices, _inlined(tensor.body.operands[0])
    if tensor.body.detail != "arith.addf" or tensor.dtype is not DType.F32 or square.op != "arith.mulf":
        return None
    distance = _inlined(square.operands[0])
    if square.operands[0] is not square.operands[1] or distance.op != "arith.subf":
        return None
    element, centre = distance.operands
    if centre.depends_on(over) or not element.depends_on(over):
        return None
    for sums in _reductions_behind(centre, _MOST_INLINED + 1):
        assert sums.body is not None
        (own,), term = sums.body.indices, sums.body.operands[0]
        is_alike = sums.shape == tensor.shape and sums.body.detail == "arith.addf" and own.extent is over.extent
        if is_alike and term.substitute(binding([own], [over])) is element:
            return element, centre, sums
    return None


def _inlined(value: Scalar) -> Scalar:
    """The value with the tensors that it loads inlined, up to the first that does arithmetic."""
    for _ in range(_MOST_INLINED):
        if value.op == "load" and value.detail.body is not None and value.detail.body.op not in graph.ANCHORS:
            value = value.detail.element(value.indices)
    return value


def _reductions_behind(value: Scalar, depth: int) -> Iterator[Tensor]:
    for body, tensor in ((load.detail.body, load.detail) for load in value.find("load")):
        if body is not None and body.op == "reduce":
            yield tensor
        elif body is not None and depth:
            yield from _reductions_behind(body, depth - 1)


def _add(*terms: Scalar) -> Scalar:
    return terms[0] if len(terms) == 1 else arithmetic("arith.addf", terms[0], _add(*terms[1:]))


def _times(a: Scalar, b: Scalar) -> Scalar:
    return arithmetic("arith.mulf", a, b)


def _split_moments(squares: Tensor, sums: Tensor, centre: Scalar, parts: _Parts) -> None:
    first = parts.at(ZERO)[0]
    pivot = arithmetic("arith.select", node("math.isfinite", DType.BOOL, [first]), first, constant(0, DType.F32))
    moments: list[Tensor] = []
    for name in ("distances", "squares"):
        element, is_inside = parts.at(step := parts.step(name))
        distance = arithmetic("arith.subf", element, pivot)
        term = _times(distance, distance) if moments else distance
        moments.append(parts.reduced(name, "arith.addf", term, step, is_inside))
    *place, which = axes(shape := (*parts.shape, ONE * 3))
    body = only_where(
        equal(which, 0), moments[0].load(place), only_where(equal(which, 1), moments[1].load(place), pivot)
    )
    stored = Tensor(shape, DType.F32, body, squares.origin, is_kept=True)

    def of_a_part(name: str) -> tuple[Expr, Scalar, list[Scalar]]:
        both, part, place = parts.each(name)
        count = index_value(maximum(minimum(parts.length - part * parts.chunk, parts.chunk), 0), DType.I64)
        return both, node("arith.sitofp", DType.F32, [count]), [stored.load([*place, ONE * n]) for n in range(3)]

    both, count, (distances, _, origin) = of_a_part("sum")
    sums.redefine(_reduce("arith.addf", _add(distances, _times(count, origin)), both))
    both, count, (distances, own_squares, origin) = of_a_part("spread")
    shift = arithmetic("arith.subf", origin, centre)
    term = _add(own_squares, _times(shift, _add(distances, distances, _times(count, shift))))
    squares.redefine(_reduce("arith.addf", term, both))


def _keep_statistics(reduction: Tensor, users: dict[Tensor, list[Tensor]], fixed: set[Tensor]) -> None:
    """Stores what is computed from the reduction and weights alone, before each element of the data would repeat it."""
    small, waiting = {reduction: None}, list(users[reduction])
    behind = set(
        graph.nearby_sources(reduction, 2 * _MOST_INLINED, lambda tensor: tensor.elements is reduction.elements)
    )
    while waiting:
        tensor = waiting.pop(0)
        sources = [root_load(source.load(source.axes)).detail for source in tensor.sources]
        is_small = all(
            given in small or {given, root} & (behind | fixed)
            for given, root in zip(tensor.sources, sources, strict=True)
        )
        if tensor not in small and tensor.body is not None and tensor.body.op not in graph.ANCHORS and is_small:
            small[tensor] = None
            waiting += users[tensor]
    for tensor in small:
        if any(user not in small for user in users[tensor]):
            root_load(tensor.load(tensor.axes)).detail.is_kept = True
