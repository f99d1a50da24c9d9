"""Loop and TensorIterator, where they are recurrences: a number of steps that the shapes tell, over tensors of floats.

The body is converted twice. A trial, whose text is thrown away, finds the shapes that the loop must declare.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov
from openvino import Node

from ov_mlir_ext.converters.convert import convert_node, entry_for
from ov_mlir_ext.converters.elements import element_of
from ov_mlir_ext.converters.folding import fold
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import FLOAT, FROM_SHAPES, LOOPS, converts
from ov_mlir_ext.converters.writing.linalg import filled, generate, joined, permuted, require_shape, reshape, sliced
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.steps import STEP, in_steps
from ov_mlir_ext.converters.writing.values import Value, known_value
from ov_mlir_ext.converters.writing.writer import Writer
from ov_mlir_ext.program.shapes import Indices, Shape
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, broadcast, equal, expr, less

_MOST_NODES = 256
_MOST_WEIGHTS = 2**24  # elements. One work-group reads them all in each step.
_TOO_LARGE = ("Convolution", "Sequence", "Loop", "TensorIterator")  # parts of the ops' names
_SUMS = ("Reduce", "MatMul", "Einsum")
_LIMITS = (
    f"The number of steps {FROM_SHAPES} The states are floats, and keep their shapes. Slices take a whole axis. "
    "The body has no convolution, attention, scan, sort or other loop, and scatters only at the step's number."
)


def constants_in(loop: Node) -> list[Node]:
    return [node for node in loop.get_function().get_ordered_ops() if node.get_type_name() == "Constant"]


def _of_kind(descriptions: Sequence[Any], kind: str) -> list[Any]:
    return [one for one in descriptions if type(one).__name__.startswith(kind)]


def _is_reversed(slices: Any) -> bool:
    if abs(slices.stride) != slices.part_size or (slices.start, slices.end) != ((0, -1), (-1, 0))[slices.stride < 0]:
        raise Refusal("its slices don't cover a whole axis")
    return bool(slices.stride < 0)


def _in_writer(value: Value, writer: Writer) -> Value:
    """The value for a loop's body. Small ones are spelled out again there, since the body's names end with it."""
    if value.known is not None and (value.known.dtype == object or value.known.size <= 1):
        return known_value(writer, value.known, value.element)
    name = (lambda: value.name) if writer is value.writer else (lambda: "%outer")
    return Value(writer, value.element, value.shape, name, value.known)


class _Loop:
    """One loop. Its `_ends` are the body's results that anything reads, by their numbers.

    A state that only takes in a ScatterUpdate at the step's number is no state. `_collected` has that node.
    """

    def __init__(self, node: Node, given: Sequence[Value]) -> None:
        self._node, self._body, self._given, self._writer = node, node.get_function(), given, given[0].writer
        self._inputs, self._outputs = node.get_input_descriptions(), node.get_output_descriptions()
        special: list[int] = node.get_special_body_ports() if node.get_type_name() == "Loop" else [-1, -1]
        self._counter, self._condition = special
        self._nodes, self._parameters = self._body.get_ordered_ops(), self._body.get_parameters()
        self._ends = [result.input_value(0) for result in self._body.get_results()]
        merged = _of_kind(self._inputs, "Merged")
        self._collected = {x.body_value_index: x for x in merged if self._only_collects(x)}
        self._merged = [x for x in merged if x not in self._collected.values()]
        weights = sum(_elements_of(value) for value in given[node.get_input_size() :])
        if len(self._nodes) > _MOST_NODES or weights > _MOST_WEIGHTS:
            raise Refusal(f"its body has more than {_MOST_NODES} nodes, or {_MOST_WEIGHTS} weights")
        self._steps = self._count_steps()

    def _only_collects(self, merged: Any) -> bool:
        end, readers = self._ends[merged.body_value_index], self._parameters[merged.body_parameter_index].output(0)
        scatters = [(port.get_node().get_instance_id(), port.get_index()) for port in readers.get_target_inputs()]
        is_last = all(port.get_node().get_type_name() == "Result" for port in end.get_target_inputs())
        is_scatter = end.get_node().get_type_name() == "ScatterUpdate"
        return is_scatter and is_last and scatters == [(end.get_node().get_instance_id(), 0)]

    def _count_steps(self) -> Expr:
        slices = _of_kind(self._inputs, "Slice")
        counts: list[Expr] = [self._given[x.input_index].shape[x.axis] // x.part_size for x in slices]
        if self._node.get_type_name() == "TensorIterator":
            if not counts:
                raise Refusal("it slices no input")
            steps, may_be_longer = min(counts, key=lambda count: count.constant is None), False
        else:
            _require_true(self._given[1])
            (steps,), may_be_longer = self._given[0].sizes("number of steps"), True
        self._writer.require(less(-1, steps), "a Loop has no limit to its steps")
        for count in counts:
            fits = less(steps, count + 1) if may_be_longer else equal(steps, count)
            self._writer.require(fits, "a loop's input has another length than its number of steps")
        return steps

    # The body

    def _bound(self, writer: Writer, states: Sequence[Value]) -> dict[tuple[int, int], Value]:
        """The values of the body's Parameters and Constants."""
        given = [_in_writer(value, writer) for value in self._given]
        values = {x.body_parameter_index: given[x.input_index] for x in self._inputs}
        values |= {x.body_parameter_index: state for x, state in zip(self._merged, states, strict=False)}
        values |= {x.body_parameter_index: _slice_of(given[x.input_index], x) for x in _of_kind(self._inputs, "Slice")}
        if self._counter >= 0:
            port = self._parameters[self._counter].output(0)
            number = np.full([1] * len(port.get_partial_shape()), STEP, object)
            values[self._counter] = known_value(writer, number, element_of(port.get_element_type()))
        constants = zip(constants_in(self._node), given[self._node.get_input_size() :], strict=True)
        pairs = [*((self._parameters[n], value) for n, value in values.items()), *constants]
        return {(node.get_instance_id(), 0): value for node, value in pairs}

    def _converted(self, writer: Writer, states: Sequence[Value]) -> tuple[list[Value], dict[int, int]]:
        """The body's results. For those that only collect, they are the updates, and the dict has their axes."""
        values, axes = self._bound(writer, states), dict[int, int]()
        collecting = {self._ends[n].get_node().get_instance_id(): n for n in self._collected}
        for node in (node for node in self._nodes if node.get_type_name() not in ("Parameter", "Constant", "Result")):
            inputs = [values[_key(source)] for source in node.input_values()]
            if (number := collecting.get(node.get_instance_id())) is None:
                outputs = _convert_inside(node, inputs)
            else:
                whole, place, update, axis = inputs
                if place.known is None or place.known.ravel().tolist() != [STEP] or place.rank > 1:
                    raise Refusal("its body scatters elsewhere than at the step's number")
                (axes[number],) = axis.axes(whole.rank)
                shape = [ONE if n == axes[number] else extent for n, extent in enumerate(whole.shape)]
                update = update if place.rank else reshape(update, _with(update.shape, axes[number], ONE))
                outputs = [require_shape(update, shape, "a loop's update doesn't fit the tensor that collects it")]
            values |= {(node.get_instance_id(), n): value for n, value in enumerate(outputs)}
        if any(extent.depends_on(STEP) for value in values.values() for extent in value.shape):
            raise Refusal("a size in its body depends on the step")
        return [values[_key(end)] for end in self._ends], axes

    def _trial(self, shapes: Sequence[Shape]) -> tuple[list[Value], dict[int, int], Writer]:
        writer, pairs = Writer(self._writer.has_wide_inputs), zip(self._merged, shapes, strict=True)
        states = [Value.named(writer, "%state", self._given[x.input_index].element, shape) for x, shape in pairs]
        return *self._converted(writer, states), writer

    def _settled(self) -> tuple[list[Shape], list[Value], dict[int, int]]:
        """The states' shapes, and the results of a trial with those. A dynamic size takes the body's spelling."""
        initial = [self._given[x.input_index].shape for x in self._merged]
        shapes = initial
        for _ in range(len(initial) + 2):
            results, axes, trial = self._trial(shapes)
            shapes, before = [results[x.body_value_index].shape for x in self._merged], shapes
            if shapes == before or [*map(len, shapes)] != [*map(len, before)]:
                break
        pairs = (pair for own in zip(initial, shapes, strict=True) for pair in zip(*own, strict=False))
        if shapes != before or any(a is not b and (a is ONE or broadcast(a, b) is not b) for a, b in pairs):
            raise Refusal("a state changes its shape from step to step")
        if any('"ov_mlir_ext.' in line for line in trial.lines):
            raise Refusal("its body has attention, a scan, a sort or a scatter")
        for condition, message in trial.required.items():
            if condition.depends_on(STEP):
                raise Refusal("the bounds of a slice in its body depend on the step")
            self._writer.require(condition, message)
        if self._condition >= 0:
            _require_true(results[self._condition])
        return shapes, results, axes

    # The loop

    def results(self) -> list[Value]:
        writer, (shapes, tried, axes) = self._writer, self._settled()
        last = _of_kind(self._outputs, "Body")
        if any(x.iteration != -1 for x in last):
            raise Refusal("it gives the value of another step than the last")
        carried = [x.body_value_index for x in self._merged]
        carried += sorted({x.body_value_index for x in last}.difference(carried, self._collected))
        stacked = sorted({*(x.body_value_index for x in _of_kind(self._outputs, "Concat")), *self._collected})
        if not all(tried[n].element.is_float for n in (*carried, *stacked)) or not (carried or stacked):
            raise Refusal("a state or a result isn't of floats")
        if any(x.body_value_index in self._collected for x in _of_kind(self._outputs, "Concat")):
            raise Refusal("it concatenates a tensor that it scatters into")
        message, pairs = (
            "a loop's state doesn't have the shape that its body gives it",
            zip(self._merged, shapes, strict=True),
        )
        initial = [require_shape(self._given[x.input_index], shape, message) for x, shape in pairs]
        initial += [
            filled(tried[n].shape, Number.constant(writer, 0, tried[n].element)) for n in carried[len(initial) :]
        ]
        _ = [value.name for value in self._given if value.known is None]

        def step(states: list[Value]) -> tuple[list[Value], list[Value]]:
            results, _ = self._converted(writer, states)
            return [results[n] for n in carried], [results[n] for n in stacked]

        finals, every = in_steps(
            writer, self._steps, initial, [(tried[n].shape, tried[n].element) for n in stacked], step
        )
        ends, stacks = dict(zip(carried, finals, strict=True)), dict(zip(stacked, every, strict=True))
        ends |= {n: self._scattered(self._given[x.input_index], stacks[n], axes[n]) for n, x in self._collected.items()}
        outputs = {x.output_index: ends[x.body_value_index] for x in last}
        for x in _of_kind(self._outputs, "Concat"):
            stack = stacks[x.body_value_index]
            stack = sliced(stack, {0: (self._steps - 1, self._steps, -1)}) if _is_reversed(x) else stack
            outputs[x.output_index] = _concatenated(stack, x.axis)
        return [outputs[n] for n in range(self._node.get_output_size())]

    def _scattered(self, whole: Value, stack: Value, axis: int) -> Value:
        written, rest = _concatenated(stack, axis), whole.shape[axis] - self._steps
        self._writer.require(less(-1, rest), "a loop scatters beyond the end of a tensor")
        return written if rest is ZERO else joined([written, sliced(whole, {axis: (self._steps, rest, 1)})], axis)


def _elements_of(value: Value) -> int:
    return int(np.prod([extent.constant or 1 for extent in value.shape]))


def _key(port: ov.Output) -> tuple[int, int]:
    return port.get_node().get_instance_id(), port.get_index()


def _with(shape: Sequence[Expr], axis: int, extent: Expr) -> list[Expr]:
    return [*shape[:axis], extent, *shape[axis:]]


def _require_true(condition: Value) -> None:
    if condition.known is None or condition.known.dtype == object or not condition.known.all():
        raise Refusal("a condition may end it early")


def _convert_inside(node: Node, inputs: Sequence[Value]) -> list[Value]:
    name = node.get_type_name()
    try:
        entry_for(node)
        if (folded := fold(node, inputs)) is not None:
            elements = (element_of(output.get_element_type()) for output in node.outputs())
            return [known_value(inputs[0].writer, *pair) for pair in zip(folded, elements, strict=True)]
        if any(part in name for part in _TOO_LARGE) or (name.startswith(_SUMS) and not inputs[0].element.is_float):
            raise Refusal("it needs a kernel of its own")
        return convert_node(node, inputs)
    except Refusal as refusal:
        raise Refusal(f"its body has a {name}, and {refusal}") from None


def _slice_of(x: Value, slices: Any) -> Value:
    axis, part = slices.axis % x.rank, slices.part_size
    first = x.shape[axis] - (STEP + 1) * part if _is_reversed(slices) else STEP * part

    def element(at: Indices) -> Number:
        return x.at(*at[:axis], first + at[axis], *at[axis + 1 :])

    return generate([x], [expr(part) if n == axis else extent for n, extent in enumerate(x.shape)], x.element, element)


def _concatenated(stack: Value, axis: int) -> Value:
    """The entries of the first axis, joined along their own `axis`."""
    steps, *shape = stack.shape
    axis %= len(shape)
    moved = permuted(stack, [*range(1, axis + 1), 0, *range(axis + 1, stack.rank)])
    return reshape(moved, [extent * steps if n == axis else extent for n, extent in enumerate(shape)])


@converts(*LOOPS, types=FLOAT, limits=_LIMITS)
def loop(node: Node, *given: Value) -> list[Value]:
    """`given` ends with the body's Constants."""
    return _Loop(node, given).results()
