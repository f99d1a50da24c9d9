"""LSTM, GRU and RNN, as single cells and as sequences. A sequence is one loop for both its directions.

In a cell's formulas, the states are [batch, direction, unit], and the gates' weights [direction, gate × unit, depth].
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from openvino import Node

from ov_mlir_ext.converters.arithmetic.activations import relu, sigmoid
from ov_mlir_ext.converters.elements import F32, I64
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import FLOAT, attribute, converts, mode_of
from ov_mlir_ext.converters.writing.linalg import (
    Body,
    contract,
    elementwise,
    generate,
    require_shape,
    reshape,
    retyped,
    sliced,
)
from ov_mlir_ext.converters.writing.numbers import Number
from ov_mlir_ext.converters.writing.steps import STEP, in_steps
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.shapes import Indices
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, expr

_ACTIVATIONS: dict[str, Body] = {"sigmoid": sigmoid, "tanh": lambda x: x.apply("math.tanh"), "relu": relu}
_LIMITS = "The sizes of the input and of the state are static."


class _Cell:
    """One kind of cell with its weights. `gates_of` does the work on the inputs, which no state feeds."""

    def __init__(self, node: Node, of_inputs: Value, of_states: Value, biases: Value) -> None:
        names = [str(name).lower() for name in attribute(node, "activations")]
        if not _ACTIVATIONS.keys() >= set(names):
            raise Refusal(f"its activations are {', '.join(names)}")
        if any(extent.constant is None for x in (of_inputs, of_states, biases) for extent in x.shape):
            raise Refusal("its weights have a dynamic shape")
        self._plain, self._clip = [_ACTIVATIONS[name] for name in names], float(attribute(node, "clip", 0))
        self._of_inputs, self._of_states, self._biases = (retyped(x, F32) for x in (of_inputs, of_states, biases))
        self.directions, _, self.units = of_states.shape
        kinds: dict[str, Callable[..., list[Value]]] = {
            "LSTM": self._lstm,
            "GRU": partial(self._gru, attribute(node, "linear_before_reset")),
            "RNN": self._rnn,
        }
        self.step = kinds[node.get_type_name().removesuffix("Cell").removesuffix("Sequence")]

    def gates_of(self, x: Value) -> Value:
        """From [batch, time, depth] to [batch, time, direction, gate × unit]."""
        directions, gates, depth = self._of_inputs.shape
        x = require_shape(retyped(x, F32), [*x.shape[:2], depth], "a recurrent layer's input doesn't fit its weights")
        weights = reshape(self._of_inputs, [directions * gates, depth])
        sums = contract([(x, ["d0", "d1", "d3"]), (weights, ["d2", "d3"])], [*x.shape[:2], directions * gates], 4)
        biases = reshape(sliced(self._biases, {1: (ZERO, gates, 1)}), [directions * gates])
        return reshape(elementwise(lambda a, b: a + b, sums, biases), [*x.shape[:2], directions, gates])

    def _activated(self, number: int, x: Number) -> Number:
        return self._plain[number](x.maximum(-self._clip).minimum(self._clip) if self._clip > 0 else x)

    def _gate(self, x: Value, first: int, count: int = 1, axis: int = -1) -> Value:
        return sliced(x, {axis % x.rank: (first * self.units, count * self.units, 1)})

    def _product(self, state: Value, first: int, count: int) -> Value:
        weights = self._gate(self._of_states, first, count, axis=1)
        factors = [(state, ["d0", "d1", "d3"]), (weights, ["d1", "d2", "d3"])]
        return contract(factors, [*state.shape[:2], weights.shape[1]], 4)

    def _with_state(self, gates: Value, state: Value, count: int) -> list[Value]:
        """The first so many gates, before their activations."""
        sums = elementwise(lambda a, b: a + b, self._gate(gates, 0, count), self._product(state, 0, count))
        return [self._gate(sums, n) for n in range(count)]

    def _rnn(self, gates: Value, hidden: Value) -> list[Value]:
        return [elementwise(partial(self._activated, 0), *self._with_state(gates, hidden, 1))]

    def _lstm(self, gates: Value, hidden: Value, memory: Value) -> list[Value]:
        (forget, admit, candidate, output), act = self._with_state(gates, hidden, 4), self._activated
        memory = elementwise(lambda f, i, g, c: act(0, f) * c + act(0, i) * act(1, g), forget, admit, candidate, memory)
        return [elementwise(lambda o, c: act(0, o) * self._plain[2](c), output, memory), memory]

    def _gru(self, is_linear_first: bool, gates: Value, hidden: Value) -> list[Value]:
        (update, reset, *rest), act = self._with_state(gates, hidden, 2), self._activated
        if is_linear_first:
            rest = [reset, self._product(hidden, 2, 1), self._gate(self._biases, 3)]
            past = elementwise(lambda r, product, bias: act(0, r) * (product + bias), *rest)
        else:
            past = self._product(elementwise(lambda r, h: act(0, r) * h, reset, hidden), 2, 1)

        def mixed(z: Number, x: Number, earlier: Number, h: Number) -> Number:
            kept = act(0, z)
            return (kept.like(1) - kept) * act(1, x + earlier) + kept * h

        return [elementwise(mixed, update, self._gate(gates, 2), past, hidden)]


def _states_for(cell: _Cell, batch: Expr, states: Sequence[Value]) -> list[Value]:
    message = "a recurrent layer's state doesn't fit its input or its weights"
    return [require_shape(retyped(x, F32), [batch, cell.directions, cell.units], message) for x in states]


@converts("LSTMCell", "GRUCell", "RNNCell", types=FLOAT, limits=f"{_LIMITS} Not LSTMCell-1.")
def single_cell(node: Node, x: Value, *others: Value) -> list[Value]:
    if "weights_format" in node.get_attributes():
        raise Refusal("it has peepholes")
    *states, of_inputs, of_states, biases = others
    cell = _Cell(node, *(reshape(own, [ONE, *own.shape]) for own in (of_inputs, of_states, biases)))
    gates = cell.gates_of(reshape(x, [x.shape[0], ONE, x.shape[1]]))
    states = _states_for(cell, x.shape[0], [reshape(own, [own.shape[0], ONE, own.shape[1]]) for own in states])
    results = cell.step(reshape(gates, [x.shape[0], *gates.shape[2:]]), *states)
    return [retyped(reshape(own, [x.shape[0], cell.units]), x.element) for own in results]


@converts("LSTMSequence", "GRUSequence", "RNNSequence", types=FLOAT, limits=_LIMITS)
def sequence(node: Node, x: Value, *others: Value) -> list[Value]:
    *initial, lengths, of_inputs, of_states, biases = others
    cell, writer, (batch, steps, _) = _Cell(node, of_inputs, of_states, biases), x.writer, x.shape
    gates, initial = cell.gates_of(x), _states_for(cell, batch, initial)
    lengths = require_shape(lengths, [batch], "a recurrent layer needs one length for each sequence")
    lengths = elementwise(lambda n: n.to(I64).minimum(Number.of_size(writer, steps, I64)), lengths, element=I64)
    first_reversed = {"forward": 1, "reverse": 0, "bidirectional": 1}[mode_of(node, "direction")]

    def in_turn(row: Expr, direction: Expr, time: Expr) -> Expr | Number:
        """The step at which a direction reads this time, which is also the time that it reads at this step."""
        if cell.directions is expr(first_reversed):
            return time
        forward = Number.of_size(writer, time, I64)
        is_forward = Number.of_size(writer, direction, I64).compare("lt", first_reversed)
        return forward.where(is_forward, lengths.at(row) - forward - 1)

    def is_inside(row: Expr, time: Expr) -> Number:
        return Number.of_size(writer, time, I64).compare("lt", lengths.at(row))

    def step(states: list[Value]) -> tuple[list[Value], list[Value]]:
        def gate(at: Indices) -> Number:
            return gates.at(at[0], in_turn(at[0], at[1], STEP), *at[1:])

        def unless_ended(new: Value, old: Value) -> Value:
            return generate([new], new.shape, F32, lambda at: new.at(*at).where(is_inside(at[0], STEP), old.at(*at)))

        found = cell.step(generate([gates], [batch, *gates.shape[2:]], F32, gate), *states)
        return [*map(unless_ended, found, states)], found[:1]

    last, (hidden,) = in_steps(writer, steps, initial, [(initial[0].shape, F32)], step)

    def output(at: Indices) -> Number:
        row, direction, time, unit = at
        return hidden.at(in_turn(row, direction, time), row, direction, unit).where(is_inside(row, time), 0)

    every = generate([hidden], [batch, cell.directions, steps, cell.units], F32, output)
    return [retyped(result, x.element) for result in (every, *last)]
