"""Turns a resident model into the engine's plain data, and collects the weights of its functions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import openvino as ov

from ov_mlir_ext.converters.elements import element_of, raw_bytes
from ov_mlir_ext.converters.function import convert_whole
from ov_mlir_ext.converters.states import StateNodes
from ov_mlir_ext.converters.survey import PortKey, Survey
from ov_mlir_ext.engine.loaded import Constants
from ov_mlir_ext.engine.spec import BoundFunction, ModelPort, ModelSpec, Signature, spec_of_function
from ov_mlir_ext.engine.steps.outline import AnyStep, Body, ControlStep, DeviceStep, HostStep, Outline
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.op.spec import spec_around_caches, weight_bytes
from ov_mlir_ext.program.states import State
from ov_mlir_ext.program.tensor_type import TensorType
from ov_mlir_ext.rewrite.rt_info import plain_rt_info
from ov_mlir_ext.rewrite.steps.division import StepNodes
from ov_mlir_ext.rewrite.steps.placement import Side
from ov_mlir_ext.rewrite.steps.whole import Whole


@dataclass
class Description:
    """The models that an outline's steps call: ours, with the weights of each of their functions, and native ones."""

    precision: str | None
    scale: float | None
    specs: list[ModelSpec] = field(default_factory=list)
    weights: list[list[Constants]] = field(default_factory=list)
    native: list[ov.Model] = field(default_factory=list)


def describe(
    model: ov.Model, whole: Whole | MLIROp, precision: str | None, scale: float | None
) -> tuple[Outline, Description]:
    description, (name, inputs, outputs) = Description(precision, scale), _edges_of(model)
    if isinstance(whole, Whole):
        return _Outliner(model, whole, description).outline(), description
    numbers = {parameter.get_instance_id(): n for n, parameter in enumerate(model.get_parameters())}
    constants = weight_bytes(whole, whole.function)
    description.specs.append(spec := ModelSpec(name, inputs, outputs, *_of_op(whole, constants, numbers, scale)))
    description.weights.append([constants])
    step, places = DeviceStep((), 0, (False,) * len(outputs), ()), range(len(inputs), len(inputs) + len(outputs))
    return Outline(name, spec.step.signature.name, inputs, outputs, (step,), tuple(places)), description


def _edges_of(model: ov.Model) -> tuple[str, tuple[ModelPort, ...], tuple[ModelPort, ...]]:
    return model.get_friendly_name(), tuple(map(_port, model.inputs)), tuple(map(_port, model.outputs))


class _Outliner:
    """Numbers a model's tensors, and describes its steps. `model` has its ports as the user knows them."""

    def __init__(self, model: ov.Model, whole: Whole, description: Description) -> None:
        self._whole, self._survey, self._description = whole, whole.survey, description
        self._name, self._inputs, self._outputs = _edges_of(model)
        positions = {node.get_instance_id(): n for n, node in enumerate(whole.survey.nodes)}
        self._parameters = [(positions[node.get_instance_id()], 0) for node in whole.model.get_parameters()]
        self._numbers: dict[tuple[PortKey, StepNodes | None], int] = {
            (x, None): n for n, x in enumerate(self._parameters)
        }
        self._written: dict[int, int] = {}  # the tensors of the outputs that the device writes
        count = len(self._inputs)
        for step in whole.division.steps:
            self._written |= dict(zip(step.outputs, itertools.count(count)))
            self._numbers |= {(x, step): n for n, x in enumerate(self._handed(step), count + len(step.outputs))}
            count += len(step.outputs) + len(step.handed)

    def outline(self) -> Outline:
        makers = {Side.DEVICE: self._on_device, Side.HOST: self._on_host, Side.CONTROL: self._control}
        steps = tuple(makers[step.side](step) for step in self._whole.division.steps)
        ends = enumerate(self._whole.division.ends)
        places = tuple(self._written[n] if n in self._written else self._numbers[end] for n, end in ends)
        return Outline(self._name, self._whole.name, self._inputs, self._outputs, steps, places)

    @staticmethod
    def _handed(step: StepNodes) -> list[PortKey]:
        return sorted(step.handed) if step.side is Side.CONTROL else [*step.handed]

    def _ports(self, ports: Iterable[PortKey]) -> tuple[ModelPort, ...]:
        def described(port: PortKey) -> ModelPort:
            value, name = self._survey.values[port], self._survey.nodes[port[0]].get_friendly_name()
            limits = tuple((0, -1) if x.constant is None else (x.constant, x.constant) for x in value.shape)
            return ModelPort(f"the result of {name!r}", TensorType(value.element.dtype, value.element.unsigned, limits))

        return tuple(map(described, ports))

    def _on_host(self, step: StepNodes) -> AnyStep:
        native, refused = self._description.native, (n for n in step.members if n in self._survey.refusals)
        native.append(self._whole.native[step])
        name = self._survey.nodes[next(refused, min(step.handed)[0])].get_friendly_name()
        reads = tuple(map(self._numbers.__getitem__, step.reads.items()))
        return HostStep(reads, self._ports(step.handed), len(native) - 1, name)

    def _control(self, step: StepNodes) -> AnyStep:
        (position,), description = step.members, self._description
        reads = tuple(
            self._numbers[x, step.reads[x]] if x in step.reads else None for x in self._survey.sources[position]
        )
        bodies = (
            Body(_Outliner(x.model, inner, description).outline(), x.feeds, x.takes, x.condition)
            for x, inner in self._whole.bodies[position]
        )
        op = self._survey.nodes[position].get_type_name()
        return ControlStep(reads, self._ports(self._handed(step)), op, tuple(bodies))

    def _on_device(self, step: StepNodes) -> AnyStep:
        survey, description, ends = self._survey, self._description, self._whole.division.ends
        reads = [port for port, source in step.reads.items() if source is not None]
        inputs = {port: n for n, port in enumerate([*self._parameters, *reads])}
        convert = partial(self._function, step, inputs)
        new_values = {
            n: x.written or survey.sources[x.assign][0] for n, x in enumerate(step.states) if x not in step.late
        }
        changed = {n: new for n, new in new_values.items() if new != (step.states[n].source, 0)}
        made = [
            convert([*(ends[n][0] for n in step.outputs), *step.handed], changed, step.states),
            *(convert([], initial, []) for initial in _initial_values(survey, step.states)),
        ]
        states = tuple(
            State(
                found.name,
                _type(survey.nodes[found.read].output(0)),
                axis=None if found.concat is None and not found.written else found.axis,
                beams=None if found.gather is None else inputs[survey.sources[found.gather][1]],
            )
            for found in step.states
        )
        main, *starts = (function for function, _ in made)
        outputs = (*(self._outputs[n] for n in step.outputs), *self._ports(step.handed))
        ports = (*self._inputs, *self._ports(reads))
        description.specs.append(ModelSpec(self._name, ports, outputs, states, main, tuple(starts)))
        description.weights.append([weights for _, weights in made])
        late = ((step.states.index(x), self._numbers[survey.sources[x.assign][0], by]) for x, by in step.late.items())
        return DeviceStep(
            reads=tuple(self._numbers[port, step.reads[port]] for port in reads),
            part=len(description.specs) - 1,
            on_device=(*[False] * len(step.outputs), *(not on_host for on_host in step.handed.values())),
            late=tuple(late),
        )

    def _function(
        self,
        step: StepNodes,
        inputs: dict[PortKey, int],
        outputs: Sequence[PortKey],
        written: dict[int, PortKey],
        caches: Sequence[StateNodes],
    ) -> tuple[BoundFunction, Constants]:
        """Converts what `outputs` and `written` need into one function, and collects its weights.

        `inputs` has the number of each of the step's inputs, and `written` each new value by its state's number.
        """
        survey, name, given = self._survey, self._whole.name or "body", {position for position, _ in inputs}
        converted = convert_whole(survey, name, [*outputs, *written.values()], caches, given)
        names = tuple(survey.nodes[n].get_friendly_name() for n in converted.nodes)
        states, arguments = {(state.source, 0): n for n, state in enumerate(step.states)}, converted.arguments
        sources = {n: argument.port for n, argument in enumerate(arguments) if not argument.is_constant}
        function = BoundFunction(
            StoredFunction(converted.text, self._description.precision, names, self._description.scale),
            Signature(name, len(arguments), len(outputs) + len(written)),
            inputs=tuple((n, inputs[source]) for n, source in sources.items() if source in inputs),
            states=tuple((n, states[source]) for n, source in sources.items() if source not in inputs),
            writes=tuple(written),
        )
        return function, {n: raw_bytes(survey.constant(a.port)) for n, a in enumerate(arguments) if a.is_constant}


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


def _initial_values(survey: Survey, states: Sequence[StateNodes]) -> list[dict[int, PortKey]]:
    """The states' initial values in rounds, since one may be computed from another state, as T5's keys are."""
    depths: list[int] = []  # for each node, the most ReadValues on a path to it
    for node, sources in zip(survey.nodes, survey.sources, strict=True):
        depths.append(max((depths[n] for n, _ in sources), default=0) + (node.get_type_name() == "ReadValue"))
    rounds: dict[int, dict[int, PortKey]] = {}
    for n, state in enumerate(states):
        for start in survey.sources[state.read]:
            rounds.setdefault(depths[state.read], {})[n] = start
    return [rounds[depth] for depth in sorted(rounds)]
