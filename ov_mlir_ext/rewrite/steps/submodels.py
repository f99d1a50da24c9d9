"""Cuts the host's steps and the bodies of branches and loops out of a model. That spoils it, so it must be a clone."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.survey import PortKey, Role, Survey
from ov_mlir_ext.engine.steps.outline import Feed, Slices, Take
from ov_mlir_ext.rewrite.steps.work import bodies_of


def _standalone(found: Survey, port: PortKey) -> ov.Output:
    """A fixed tensor, from nodes that lead back to constants alone. Static shapes have led to the model's inputs."""
    if found.roles[port[0]] is Role.HOST:
        return found.constant(port).output(0)
    waiting, seen = [port[0]], set[int]()
    while waiting:
        seen.add(position := waiting.pop())
        for own, source in zip(found.nodes[position].inputs(), found.sources[position], strict=False):
            if found.roles[source[0]] is Role.HOST:
                own.replace_source_output(found.constant(source).output(0))
            elif source[0] not in seen:
                waiting.append(source[0])
    return found.output(port)


def host_model(
    found: Survey, fixed: Container[int], members: Sequence[int], reads: Sequence[PortKey], results: Sequence[PortKey]
) -> ov.Model:
    outputs = (found.output(port) for port in reads)
    parameters = [ops.parameter(output.get_partial_shape(), output.get_element_type()) for output in outputs]
    given = {port: parameter.output(0) for port, parameter in zip(reads, parameters, strict=True)}

    def inside(port: PortKey) -> ov.Output:
        return _standalone(found, port) if port[0] in fixed else given.get(port, found.output(port))

    for position in members:
        for own, source in zip(found.nodes[position].inputs(), found.sources[position], strict=False):
            own.replace_source_output(inside(source))
    return ov.Model([ops.result(inside(port)) for port in results], parameters).clone()


@dataclass(frozen=True)
class BodyModel:
    """A body that holds the constants which its node passes in. `feeds` count that node's inputs."""

    model: ov.Model
    feeds: tuple[Feed, ...]
    takes: tuple[Take, ...]
    condition: int | None


def body_models(found: Survey, fixed: Container[int], position: int) -> list[BodyModel]:
    node, made = found.nodes[position], []
    counter, condition = node.get_special_body_ports() if node.get_type_name() == "Loop" else (-1, -1)
    for number, own in enumerate(bodies_of(node)):
        which, body = [number] * (node.get_type_name() == "If"), own.clone()
        if body.get_sinks():
            raise Refusal("its body has states")
        parameters, feeds = body.get_parameters(), {counter: Feed(None)} if counter >= 0 else {}
        for given in node.get_input_descriptions(*which):
            source, feed = found.sources[position][given.input_index], _feed(given)
            if source[0] in fixed and feed == Feed(given.input_index):
                parameters[given.body_parameter_index].output(0).replace(_standalone(found, source))
            else:
                feeds[given.body_parameter_index] = feed
        model = ov.Model(body.get_results(), [parameters[n] for n in feeds], node.get_friendly_name()).clone()
        takes = sorted(node.get_output_descriptions(*which), key=lambda taken: taken.output_index)
        made.append(BodyModel(model, (*feeds.values(),), (*map(_take, takes),), condition if condition >= 0 else None))
    return made


def _slices(description: Any) -> Slices | None:
    if not hasattr(description, "part_size"):
        return None
    if description.part_size != abs(description.stride):
        raise Refusal("its slices overlap, or leave gaps")
    return Slices(description.axis, description.start, description.end, description.stride)


def _feed(description: Any) -> Feed:
    return Feed(description.input_index, getattr(description, "body_value_index", None), _slices(description))


def _take(description: Any) -> Take:
    if getattr(description, "iteration", -1) != -1:
        raise Refusal("it gives the value of another step than the last")
    return Take(description.body_value_index, _slices(description))
