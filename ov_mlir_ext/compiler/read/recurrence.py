"""Turns a loop's body into a recurrence, as `ir/recurrences.py` defines it.

What depends on the step but on no state leaves the loop, and gets an axis for the steps. An LSTM's projections of its
inputs so become one GEMM. The rest is divided into lines, and cut into stages wherever it reduces.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ov_mlir_ext.compiler.ir import graph
from ov_mlir_ext.compiler.ir.graph import Tensor
from ov_mlir_ext.compiler.ir.recurrences import Part, recurrence_body, spilled_elements
from ov_mlir_ext.compiler.ir.scalar import Scalar, node
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.shapes import Indices, Shape, axes, binding, flatten, unflatten
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, ceil_divide, product

_MOST_INLINED = 64  # operations of a formula that isn't a stage
_MOST_GUESSES = 64  # at how the axes of several states belong together
_ALIGNMENT = 16  # elements, between the results

Axis = dict[Tensor, int]  # one axis of the lines: its number in each tensor that depends on a state


class UnsupportedLoopError(Exception):
    pass


@dataclass
class LoopBody:
    """Each of `states` has its initial value, a tensor that stands for it in a step, and its value after that step."""

    step: Expr
    origin: str
    states: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)


def results_of(body: LoopBody, fresh_variable: Callable[[Expr], Expr]) -> tuple[list[Tensor], list[Tensor]]:
    """The states' last values, and each output of all steps along a new first axis."""
    return _Recurrence(body, fresh_variable).results()


class _Recurrence:
    """`_inner` are the tensors that depend on a state, sources first. `_hoisted` has the others that vary."""

    def __init__(self, body: LoopBody, fresh_variable: Callable[[Expr], Expr]) -> None:
        self._body, self._step, self._fresh_variable = body, body.step, fresh_variable
        self._slots = {old: n for n, (_, old, _) in enumerate(body.states)}
        self._inner: dict[Tensor, None] = dict.fromkeys(self._slots)
        self._hoisted: dict[Tensor, Tensor] = {}
        self._inlined: dict[Scalar, Scalar] = {}
        for tensor in graph.in_order([*(new for *_, new in body.states), *body.outputs]):
            self._classify(tensor)
        self._axes = self._axes_of_lines()
        self._lines = [fresh_variable(body.states[0][1].shape[axis[body.states[0][1]]]) for axis in self._axes]

    def _classify(self, tensor: Tensor) -> None:
        if tensor.body is None:
            return
        is_inner = not self._inner.keys().isdisjoint(tensor.sources)
        if not (is_inner or tensor.body.depends_on(self._step) or not self._hoisted.keys().isdisjoint(tensor.sources)):
            return
        if tensor.body.op in graph.OPAQUE or any(extent.depends_on(self._step) for extent in tensor.shape):
            raise UnsupportedLoopError("its body has attention, a scan, a sort, a scatter or a size that varies")
        if is_inner:
            self._inner[tensor] = None
        else:
            self._hoisted[tensor] = self._for_all_steps(tensor, tensor.body)

    def _for_all_steps(self, tensor: Tensor, value: Scalar) -> Tensor:
        shape = (self._step.extent, *tensor.shape)
        value = value.rewrite(self._past_hoisted).substitute(binding([self._step, *tensor.axes], axes(shape)))
        return Tensor(shape, tensor.dtype, value, self._body.origin)

    def _past_hoisted(self, scalar: Scalar) -> Scalar:
        if scalar.op == "load" and scalar.detail in self._hoisted:
            return self._hoisted[scalar.detail].load([self._step, *scalar.indices])
        return scalar

    # Lines

    def _axes_of_lines(self) -> list[Axis]:
        found: list[Axis] = []
        for first, extent in enumerate(self._body.states[0][1].shape if self._body.states else ()):
            alike = ([n for n, own in enumerate(old.shape) if own is extent] for old in [*self._slots][1:])
            guesses = itertools.islice(itertools.product([first], *alike), _MOST_GUESSES * (extent is not ONE))
            for axis in filter(None, (self._followed(dict(zip(self._slots, x, strict=True)), extent) for x in guesses)):
                if all(axis[tensor] != other[tensor] for other in found for tensor in axis):
                    found.append(axis)
                    break
        return found

    def _followed(self, axis: Axis, extent: Expr) -> Axis | None:
        """Follows an axis of the states through the body. None unless each element reads only its own line."""
        for tensor in self._inner:
            if tensor.body is not None:
                index, *others = {x.indices[axis[x.detail]] for x in tensor.body.find("load") if x.detail in axis}
                if others or index is ZERO or index not in tensor.axes or index.extent is not extent:
                    return None
                axis[tensor] = tensor.axes.index(index)
        return axis if all(axis.get(new, axis[old]) == axis[old] for _, old, new in self._body.states) else None

    def _within_a_line(self, tensor: Tensor, items: Sequence[Expr]) -> Shape:
        return tuple(item for n, item in enumerate(items) if all(axis[tensor] != n for axis in self._axes))

    def _place_in(self, tensor: Tensor) -> tuple[Expr, Indices]:
        """A new variable for the positions of one line's share, and the tensor's indices there."""
        shape = self._within_a_line(tensor, tensor.shape)
        position = self._fresh_variable(product(shape))
        own, lines = iter(unflatten(position, shape)), zip(self._axes, self._lines, strict=True)
        given = {axis[tensor]: line for axis, line in lines}
        return position, tuple(given[n] if n in given else next(own) for n in range(len(tensor.shape)))

    # Stages

    def _staged(self) -> list[Tensor]:
        """The reductions, what those read more than once, and what is too long to compute in its readers."""
        staged, costs = set[Tensor](), dict.fromkeys(self._slots, 0)
        for tensor in self._inner:
            if tensor.body is None:
                continue
            loads = [load for load in tensor.body.find("load") if load.detail in self._inner]
            costs[tensor] = len([*tensor.body.walk()]) + sum(costs[x.detail] for x in loads if x.detail not in staged)
            if tensor.body.op == "reduce":
                if not tensor.dtype.is_float:
                    raise UnsupportedLoopError("it reduces integers that depend on a state")
                varying = [axis for axis in tensor.axes if axis is not ZERO]
                staged.update(_viewed(x.detail) for x in loads if not all(map(x.depends_on, varying)))
            if tensor.body.op == "reduce" or costs[tensor] > _MOST_INLINED:
                staged.add(tensor)
        return [x for x in self._inner if x in staged and x.body is not None and x.dtype.is_float]

    def _inline(self, value: Scalar) -> Scalar:
        return value.rewrite(self._expanded, self._inlined)

    def _expanded(self, scalar: Scalar) -> Scalar:
        if scalar.op != "load" or (tensor := scalar.detail) not in self._inner:
            return self._past_hoisted(scalar)
        if tensor not in self._slots:
            return self._inline(tensor.element(scalar.indices))
        offset = flatten(self._within_a_line(tensor, scalar.indices), self._within_a_line(tensor, tensor.shape))
        return node("slot", tensor.dtype, indices=[offset], detail=self._slots[tensor])

    def _stages(self) -> Iterator[Part]:
        staged = self._staged()
        self._slots |= {tensor: n for n, tensor in enumerate(staged, len(self._slots))}
        for tensor in staged:
            position, at = self._place_in(tensor)
            yield Part(position, self._inline(tensor.element(at)))
        for _, old, new in self._body.states:
            position, at = self._place_in(old)
            yield Part(position, self._inline(new.load(at)))

    def results(self) -> tuple[list[Tensor], list[Tensor]]:
        body, steps, stages = self._body, self._step.extent, [*self._stages()]
        whole, end = Tensor((ONE,), DType.F32, origin=body.origin), ZERO  # its size and its body come last
        states, outputs, places = list[Part](), list[Part](), dict[Tensor, tuple[Expr, Shape]]()
        for start, old, _ in body.states:
            position, at = self._place_in(old)
            states.append(Part(position, start.load(at), end + flatten(at, old.shape)))
            places[old], end = (end, old.shape), end + _aligned(old.elements)
        stacked = {}
        for tensor in (tensor for tensor in dict.fromkeys(body.outputs) if tensor in self._inner):
            (position, at), shape = self._place_in(tensor), (steps, *tensor.shape)
            outputs.append(Part(position, self._inline(tensor.load(at)), end + flatten([self._step, *at], shape)))
            stacked[tensor], end = (end, shape), end + _aligned(product(shape))
        whole.shape = (end + product(x.extent for x in self._lines) * spilled_elements([*states, *stages]),)
        whole.redefine(recurrence_body(self._step, self._lines, states, stages, outputs, end))
        return [_part_of(whole, *places[old], old.dtype) for _, old, _ in body.states], [
            _part_of(whole, *stacked[x], x.dtype) if x in stacked else self._for_all_steps(x, x.load(x.axes))
            for x in body.outputs
        ]


def _viewed(tensor: Tensor) -> Tensor:
    while tensor.is_view:
        (tensor,) = tensor.sources
    return tensor


def _aligned(elements: Expr) -> Expr:
    return ceil_divide(elements, _ALIGNMENT) * _ALIGNMENT


def _part_of(whole: Tensor, start: Expr, shape: Shape, dtype: DType) -> Tensor:
    value = whole.load([start + flatten(axes(shape), shape)])
    return Tensor(shape, dtype, value if dtype is DType.F32 else node("retype", dtype, [value]), whole.origin)
