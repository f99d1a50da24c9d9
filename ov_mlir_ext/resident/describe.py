"""Turns a model that converts whole into a `Description`, and collects the weights of its functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import openvino as ov

from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.converters.elements import raw_bytes, type_name
from ov_mlir_ext.converters.function import convert_whole
from ov_mlir_ext.converters.states import Cache
from ov_mlir_ext.converters.survey import PortKey, Survey
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.op.evaluate import constant_inputs
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.op.ports import declared_type, static_shape
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.program import Port
from ov_mlir_ext.program.symbolic import size
from ov_mlir_ext.resident.description import Description, Function, ModelPort, Signature, State, Tail, TensorType
from ov_mlir_ext.rewrite.route import Whole
from ov_mlir_ext.rewrite.rt_info import plain_rt_info
from ov_mlir_ext.runtime.device import Bytes

Constants = dict[int, Bytes]  # by the argument's number


def describe(
    model: ov.Model, whole: Whole | MLIROp, precision: str | None, scale: float | None
) -> tuple[Description, list[Constants]]:
    """The weights are in the order of `Description.functions`."""
    if isinstance(whole, Whole) and whole.split:
        head, weights = describe(whole.split.head, replace(whole, split=None), precision, scale)
        tail = Tail(tuple(map(_port, model.outputs)), whole.split.places)
        return replace(head, inputs=tuple(map(_port, model.inputs)), tail=tail), weights
    numbers = {parameter.get_instance_id(): n for n, parameter in enumerate(model.get_parameters())}
    ports = model.get_friendly_name(), tuple(map(_port, model.inputs)), tuple(map(_port, model.outputs))
    if isinstance(whole, MLIROp) and (kept := whole._stored.kept):
        own, constants = describe_kept(whole)
        *read, table = (value.get_node() for value in whole.input_values()[: len(kept.inputs) + 1])
        *places, beams = (numbers[node.get_instance_id()] for node in (*read, table.input_value(1).get_node()))
        stored = replace(own.step.stored, activation_scale=scale) if scale else own.step.stored
        step = replace(own.step, stored=stored, inputs=tuple(zip(kept.inputs, places, strict=True)))
        return Description(*ports, tuple(replace(state, beams=beams) for state in own.states), step), [constants]
    if isinstance(whole, MLIROp):
        sources = enumerate(value.get_node().get_instance_id() for value in whole.input_values())
        stored = replace(whole._stored, activation_scale=scale) if scale else whole._stored
        step = Function(
            stored, Signature.of(stored), tuple((n, numbers[source]) for n, source in sources if source in numbers)
        )
        return Description(*ports, (), step), [{n: raw_bytes(c) for n, c in constant_inputs(whole).items()}]

    survey = whole.survey
    positions = {node.get_instance_id(): n for n, node in enumerate(survey.nodes)}
    inputs = {positions[instance]: n for instance, n in numbers.items()}
    convert = partial(_function, whole, inputs, precision, scale)
    variables = survey.variables
    outputs = [survey.sources[positions[result.get_instance_id()]][0] for result in model.get_results()]
    changed = {n: new for n, v in enumerate(variables) if (new := survey.sources[v.assign][0]) != (v.source, 0)}
    made = [convert(outputs, changed, [variable.cache for variable in variables if variable.cache])]
    made += [convert([], initial, []) for initial in _initial_values(survey)]
    states = tuple(
        State(
            variable.name,
            _type(survey.nodes[variable.read].output(0)),
            variable.cache.axis if variable.cache else None,
            None if variable.source == variable.read else inputs[survey.sources[variable.source][1][0]],
        )
        for variable in variables
    )
    step, *starts = (function for function, _ in made)
    return Description(*ports, states, step, tuple(starts)), [weights for _, weights in made]


def describe_kept(op: MLIROp) -> tuple[Description, Constants]:
    """For an op that keeps caches. The inputs are the op's, with the order of the rows in the place of the table."""
    stored, kept = replace(op._stored, kept=None), op._stored.kept
    assert kept is not None
    arguments, results, count = stored.interface.inputs, stored.interface.outputs, len(kept.inputs)
    chunks = {n - count - 1: raw_bytes(constant) for n, constant in constant_inputs(op).items() if n > count}
    if len(chunks) != op.get_input_size() - count - 1:
        raise CompileError("the weights of an MLIROp that keeps caches must be constants")

    def type_of(port: Port) -> TensorType:
        limits = ((0, -1) if n.constant is None else (n.constant, n.constant) for n in port.shape)
        return TensorType(type_name(declared_type(port)), tuple(limits))

    def numbered(kind: str, ports: Sequence[Port]) -> tuple[ModelPort, ...]:
        return tuple(ModelPort(f"{kind} {n}", (), type_of(port), "") for n, port in enumerate(ports))

    step = Function(
        stored,
        Signature.of(stored),
        inputs=tuple((argument, n) for n, argument in enumerate(kept.inputs)),
        states=tuple((argument, n) for n, (_, argument, _) in enumerate(kept.caches)),
        writes=tuple(range(len(kept.caches))),
    )
    inputs = numbered("input", [*(arguments[n] for n in kept.inputs), Port(DType.I64, (size("rows"),))])
    states = tuple(State(name, type_of(arguments[argument]), axis, count) for name, argument, axis in kept.caches)
    weights = {
        n: chunks[chunk][offset:][: arguments[n].dtype.bytes_for(math.prod(static_shape(arguments[n])))]
        for n, chunk, offset in kept.weights
    }
    return Description(step.signature.name, inputs, numbered("output", results[: -len(states)]), states, step), weights


def _type(port: ov.Output) -> TensorType:
    limits = tuple((size.get_min_length(), size.get_max_length()) for size in port.get_partial_shape())
    return TensorType(type_name(port.get_element_type()), limits)


def _port(port: ov.Output) -> ModelPort:
    node = port.get_node()
    layout = "" if node.get_layout().empty else str(node.get_layout())
    return ModelPort(
        node.get_friendly_name(), tuple(sorted(port.get_names())), _type(port), layout, plain_rt_info(port)
    )


def _initial_values(survey: Survey) -> list[dict[int, PortKey]]:
    """The states' initial values in rounds, since one may be computed from another state, as T5's keys are."""
    depths: list[int] = []  # for each node, the most ReadValues on a path to it
    for node, sources in zip(survey.nodes, survey.sources, strict=True):
        depths.append(max((depths[n] for n, _ in sources), default=0) + (node.get_type_name() == "ReadValue"))
    rounds: dict[int, dict[int, PortKey]] = {}
    for n, variable in enumerate(survey.variables):
        for start in survey.sources[variable.read]:
            rounds.setdefault(depths[variable.read], {})[n] = start
    return [rounds[depth] for depth in sorted(rounds)]


def _function(
    whole: Whole,
    inputs: dict[int, int],
    precision: str | None,
    scale: float | None,
    outputs: Sequence[PortKey],
    written: dict[int, PortKey],
    caches: Sequence[Cache],
) -> tuple[Function, Constants]:
    """`inputs` has each Parameter's number by its position, and `written` each new value by its state's number."""
    survey = whole.survey
    converted = convert_whole(survey, whole.name, [*outputs, *written.values()], caches)
    names = tuple(survey.nodes[n].get_friendly_name() for n in converted.nodes)
    states = {variable.source: n for n, variable in enumerate(survey.variables)}
    sources = {n: argument.port[0] for n, argument in enumerate(converted.arguments) if not argument.is_constant}
    function = Function(
        StoredFunction(converted.text, precision, names, scale),
        Signature(whole.name, len(converted.arguments), len(outputs) + len(written)),
        inputs=tuple((n, inputs[source]) for n, source in sources.items() if source in inputs),
        states=tuple((n, states[source]) for n, source in sources.items() if source not in inputs),
        writes=tuple(written),
    )
    return function, {n: raw_bytes(survey.constant(a.port)) for n, a in enumerate(converted.arguments) if a.is_constant}
