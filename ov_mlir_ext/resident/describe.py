"""Turns a model that converts whole into the engine's `ModelSpec`, and collects the weights of its functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import openvino as ov

from ov_mlir_ext.converters.elements import element_of, raw_bytes
from ov_mlir_ext.converters.function import convert_whole
from ov_mlir_ext.converters.states import StateNodes
from ov_mlir_ext.converters.survey import PortKey, Survey
from ov_mlir_ext.engine.loaded import Constants
from ov_mlir_ext.engine.spec import BoundFunction, ModelPort, ModelSpec, Signature, Tail, spec_of_function
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.op.spec import spec_around_caches, weight_bytes
from ov_mlir_ext.program.states import State
from ov_mlir_ext.program.tensor_type import TensorType
from ov_mlir_ext.rewrite.route import Whole
from ov_mlir_ext.rewrite.rt_info import plain_rt_info


def describe(
    model: ov.Model, whole: Whole | MLIROp, precision: str | None, scale: float | None
) -> tuple[ModelSpec, list[Constants]]:
    """The model's spec, and the weights of each of its functions."""
    if isinstance(whole, Whole) and whole.split:
        head, weights = describe(whole.split.head, replace(whole, split=None), precision, scale)
        tail = Tail(tuple(map(_port, model.outputs)), whole.split.places)
        return replace(head, inputs=tuple(map(_port, model.inputs)), tail=tail), weights
    numbers = {parameter.get_instance_id(): n for n, parameter in enumerate(model.get_parameters())}
    ports = model.get_friendly_name(), tuple(map(_port, model.inputs)), tuple(map(_port, model.outputs))
    if isinstance(whole, MLIROp):
        constants = weight_bytes(whole, whole.function)
        return ModelSpec(*ports, *_of_op(whole, constants, numbers, scale)), [constants]

    survey = whole.survey
    positions = {node.get_instance_id(): n for n, node in enumerate(survey.nodes)}
    inputs = {positions[instance]: n for instance, n in numbers.items()}
    convert = partial(_function, whole, inputs, precision, scale)
    outputs = [survey.sources[positions[result.get_instance_id()]][0] for result in model.get_results()]
    new_values = (x.written or survey.sources[x.assign][0] for x in survey.states)
    changed = {n: new for n, new in enumerate(new_values) if new != (survey.states[n].source, 0)}
    made = [
        convert(outputs, changed, survey.states),
        *(convert([], initial, []) for initial in _initial_values(survey)),
    ]
    states = tuple(
        State(
            found.name,
            _type(survey.nodes[found.read].output(0)),
            axis=None if found.concat is None and not found.written else found.axis,
            beams=None if found.gather is None else inputs[survey.sources[found.gather][1][0]],
        )
        for found in survey.states
    )
    step, *starts = (function for function, _ in made)
    return ModelSpec(*ports, states, step, tuple(starts)), [weights for _, weights in made]


def _of_op(
    op: MLIROp, weights: Constants, numbers: dict[int, int], scale: float | None
) -> tuple[tuple[State, ...], BoundFunction]:
    """The states and the step of a model that is one op. `numbers` has each Parameter's, by its instance id."""
    function = replace(op.function, activation_scale=scale) if scale else op.function
    sources = [value.get_node() for value in op.input_values()]
    if kept := function.kept:
        own, order = spec_around_caches(function), sources[len(kept.inputs)].input_value(1).get_node()
        states = tuple(replace(state, beams=numbers[order.get_instance_id()]) for state in own.states)
        ports = own.step.inputs
    else:
        own, states = spec_of_function(function, weights), ()
        ports = tuple((argument, argument) for argument, _ in own.step.inputs)
    inputs = tuple((argument, numbers[sources[port].get_instance_id()]) for argument, port in ports)
    return states, replace(own.step, inputs=inputs)


def _type(port: ov.Output) -> TensorType:
    element = element_of(port.get_element_type())
    limits = tuple((size.get_min_length(), size.get_max_length()) for size in port.get_partial_shape())
    return TensorType(element.dtype, element.unsigned, limits)


def _port(port: ov.Output) -> ModelPort:
    node, names = port.get_node(), tuple(sorted(port.get_names()))
    label, layout = (*names, node.get_friendly_name())[0], "" if node.get_layout().empty else str(node.get_layout())
    return ModelPort(f"the port {label!r}", _type(port), node.get_friendly_name(), names, layout, plain_rt_info(port))


def _initial_values(survey: Survey) -> list[dict[int, PortKey]]:
    """The states' initial values in rounds, since one may be computed from another state, as T5's keys are."""
    depths: list[int] = []  # for each node, the most ReadValues on a path to it
    for node, sources in zip(survey.nodes, survey.sources, strict=True):
        depths.append(max((depths[n] for n, _ in sources), default=0) + (node.get_type_name() == "ReadValue"))
    rounds: dict[int, dict[int, PortKey]] = {}
    for n, state in enumerate(survey.states):
        for start in survey.sources[state.read]:
            rounds.setdefault(depths[state.read], {})[n] = start
    return [rounds[depth] for depth in sorted(rounds)]


def _function(
    whole: Whole,
    inputs: dict[int, int],
    precision: str | None,
    scale: float | None,
    outputs: Sequence[PortKey],
    written: dict[int, PortKey],
    caches: Sequence[StateNodes],
) -> tuple[BoundFunction, Constants]:
    """Converts what `outputs` and `written` need into one function, and collects its weights.

    `inputs` has each Parameter's number by its position, and `written` each new value by its state's number.
    """
    survey = whole.survey
    converted = convert_whole(survey, whole.name, [*outputs, *written.values()], caches)
    names = tuple(survey.nodes[n].get_friendly_name() for n in converted.nodes)
    states = {state.source: n for n, state in enumerate(survey.states)}
    sources = {n: argument.port[0] for n, argument in enumerate(converted.arguments) if not argument.is_constant}
    function = BoundFunction(
        StoredFunction(converted.text, precision, names, scale),
        Signature(whole.name, len(converted.arguments), len(outputs) + len(written)),
        inputs=tuple((n, inputs[source]) for n, source in sources.items() if source in inputs),
        states=tuple((n, states[source]) for n, source in sources.items() if source not in inputs),
        writes=tuple(written),
    )
    return function, {n: raw_bytes(survey.constant(a.port)) for n, a in enumerate(converted.arguments) if a.is_constant}
