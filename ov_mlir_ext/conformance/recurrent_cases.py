"""The cases of recurrent layers and of loops. Their weights are constants, as in a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.conformance.case import Array, Case, integers, like

_BATCH, _STEPS, _DEPTH, _UNITS = 3, 4, 5, 6
_LENGTHS = np.array([4, 1, 3], np.int32)
_GATES = {"lstm": 4, "gru": 3, "rnn": 1}


def _weights(kind: str, *directions: int) -> list[Array]:
    """Of the inputs, of the state, and the biases. Every float type holds them exactly."""
    rng, rows = np.random.default_rng(0), _GATES[kind] * _UNITS
    return [rng.integers(-4, 5, (*directions, rows, *depth)) / 16 for depth in ([_DEPTH], [_UNITS], [])]


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _step(kind: str, weights: Sequence[Array], x: Array, hidden: Array, *memory: Array) -> list[Array]:
    of_inputs, of_state, biases = weights
    given = x @ of_inputs.T + biases
    gates = np.split(given + hidden @ of_state.T, _GATES[kind], -1)
    if kind == "rnn":
        return [np.tanh(gates[0])]
    if kind == "lstm":
        kept = _sigmoid(gates[0]) * memory[0] + _sigmoid(gates[1]) * np.tanh(gates[2])
        return [_sigmoid(gates[3]) * np.tanh(kept), kept]
    candidate = np.tanh(given[..., -_UNITS:] + (_sigmoid(gates[1]) * hidden) @ of_state[-_UNITS:].T)
    return [candidate + _sigmoid(gates[0]) * (hidden - candidate)]


def _both_ways(kind: str, x: Array, *initial: Array) -> list[Array]:
    every, last = np.zeros((_BATCH, 2, _STEPS, _UNITS)), np.array(initial)
    for row, way in np.ndindex(_BATCH, 2):
        for time in range(_LENGTHS[row])[:: 1 - 2 * way]:
            own = [weights[way] for weights in _weights(kind, 2)]
            last[:, row, way] = _step(kind, own, x[row, time], *last[:, row, way])
            every[row, way, time] = last[0, row, way]
    return [every, *last]


def _cell(kind: str, x: ov.Node, *states: ov.Node) -> list[ov.Output]:
    weights = (like(x, own.tolist()) for own in _weights(kind))
    activations = (["tanh"], [], []) if kind == "rnn" else ()
    return list(getattr(ops, f"{kind}_cell")(x, *states, *weights, _UNITS, *activations).outputs())


def _sequence(kind: str, x: ov.Node, *others: ov.Node) -> list[ov.Output]:
    weights = (like(x, own.tolist()) for own in _weights(kind, 2))
    return list(getattr(ops, f"{kind}_sequence")(x, *others, *weights, _UNITS, "bidirectional").outputs())


def _layer_cases(kind: str) -> list[Case]:
    name, states = kind.upper(), 1 + (kind == "lstm")
    of_cell = [(_BATCH, _DEPTH), *[(_BATCH, _UNITS)] * states]
    of_sequence = [(_BATCH, _STEPS, _DEPTH), *[(_BATCH, 2, _UNITS)] * states]

    def reference(*given: Array) -> list[Array]:
        return _both_ways(kind, *given[:-1])

    return [
        Case(f"{name}Cell", partial(_cell, kind), partial(_step, kind, _weights(kind)), of_cell, static=1),
        Case(f"{name}Sequence", partial(_sequence, kind), reference, of_sequence, static=1, extra=[_LENGTHS]),
    ]


def _decaying(make: Callable[[ov.Node], ov.Node], x: ov.Node, start: ov.Node) -> list[ov.Output]:
    """A loop over the rows of `x`, whose state halves and takes in each row."""
    rows = x.output(0) if isinstance(x, ov.Node) else x
    row, state = (ops.parameter([1, rows.get_partial_shape()[1]], x.get_element_type()) for _ in range(2))
    new, loop = ops.add(ops.multiply(state, like(x, 0.5)), row).output(0), make(x)
    loop.set_function(ov.Model([new, ops.constant([True]).output(0)], [row, state]))
    if loop.get_type_name() == "Loop":
        loop.set_special_body_ports([-1, 1])
    loop.set_sliced_input(row, rows, 0, 1, 1, -1, 0)
    loop.set_merged_input(state, ops.reshape(start, integers(1, -1), False).output(0), new)
    return [loop.get_concatenated_slices(new, 0, 1, 1, -1, 0), loop.get_iter_value(new, -1)]


def _decayed(x: Array, start: Array) -> list[Array]:
    every = np.array([start / 2 ** (n + 1) + 0.5 ** np.arange(n, -1, -1) @ x[: n + 1] for n in range(len(x))])
    return [every, every[-1:]]


def _loop(x: ov.Node) -> ov.Node:
    return ops.loop(ops.gather(ops.shape_of(x), integers(0), 0), ops.constant([True]))


_ROWS = ((5, 12), (12,))

CASES = [
    *(case for kind in _GATES for case in _layer_cases(kind)),
    Case("Loop", partial(_decaying, _loop), _decayed, _ROWS),
    Case("TensorIterator", partial(_decaying, lambda _: ops.tensor_iterator()), _decayed, _ROWS),
]
