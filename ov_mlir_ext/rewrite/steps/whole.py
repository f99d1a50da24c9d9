"""Plans all of a model for the resident route, or says why the GPU plugin should have it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import openvino as ov

from ov_mlir_ext.converters.elements import ELEMENTS, type_name
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.survey import CONVERTER_FAILED, Role, Survey, survey
from ov_mlir_ext.patterns.spec import Pattern, take_every_op
from ov_mlir_ext.rewrite.matching import partitions_of
from ov_mlir_ext.rewrite.steps.division import Division, StepNodes
from ov_mlir_ext.rewrite.steps.placement import Placement, Side
from ov_mlir_ext.rewrite.steps.sizes import carry_sizes
from ov_mlir_ext.rewrite.steps.submodels import BodyModel, body_models, host_model
from ov_mlir_ext.rewrite.steps.work import STATE_OPS, bodies_of, fixed_nodes, is_heavy, refused_nodes

_MOST_STEPS = 256
_DEEPEST = 4  # bodies within each other. Each has two instances for every one of the body around it.
_MOST_CROSSING = 2**26  # bytes, to and from the host's steps that the device waits for. A dynamic size counts as 1.


@dataclass(frozen=True)
class Whole:
    """A resident model. `model` is the one that was surveyed, and `name` that of the patterns that cover it."""

    model: ov.Model
    survey: Survey
    name: str
    division: Division
    native: dict[StepNodes, ov.Model]
    bodies: dict[int, list[tuple[BodyModel, Whole]]]  # by the position of each If or loop

    @property
    def has_one_step(self) -> bool:
        return len(self.division.steps) == 1

    def with_bodies(self) -> Iterator[Whole]:
        yield self
        for _, inner in (pair for own in self.bodies.values() for pair in own):
            yield from inner.with_bodies()

    def failures(self) -> list[str]:
        """A line for each kind of node that the host runs because its converter raised."""
        refused = ((own.survey.nodes[n], why) for own in self.with_bodies() for n, why in own.survey.refusals.items())
        return [*{f"{node.get_type_name()} stays native, as {why}" for node, why in refused if CONVERTER_FAILED in why}]

    def nodes_on(self, side: Side) -> list[int]:
        return [position for step in self.division.steps if step.side is side for position in step.members]


def stays_native(node: ov.Node, reason: str) -> Refusal:
    return Refusal(f"{node.get_type_name()} {node.get_friendly_name()!r} stays native, as {reason}")


def check_ports(model: ov.Model) -> None:
    for port in (*model.inputs, *model.outputs):
        element, name = ELEMENTS.get(type_name(port.get_element_type())), port.get_node().get_friendly_name()
        if element is None or element.dtype.bits < 8 or port.get_partial_shape().rank.is_dynamic:
            described = f"{type_name(port.get_element_type())}{port.get_partial_shape()}"
            raise Refusal(f"only a plugin can hold the port {name!r}, of {described}")
        if any(key.startswith("memory_type") for key in port.get_rt_info()):
            raise Refusal(f"only a plugin can read the port {name!r}, an image or a video surface")


def owners_in(found: Survey, patterns: list[Pattern]) -> dict[int, str]:
    """The name of the pattern that takes each node."""
    return {member: part.name for part in partitions_of(found, patterns) for member in part.members}


def plan(model: ov.Model, patterns: list[Pattern], depth: int = 0) -> Whole:
    """Refuses a model that would leave the host much to do."""
    found, sides = survey(model, owns_states=True), dict[int, Side]()
    if refused_nodes(found):
        found = survey(model := model.clone(), owns_states=True)
        if take_every_op(patterns) and (sides := carry_sizes(found)):
            found = survey(model, owns_states=True)
    refused, bodies = refused_nodes(found), dict[int, list[tuple[BodyModel, Whole]]]()
    for position in (n for n in refused if depth < _DEEPEST and bodies_of(found.nodes[n]) and is_heavy(found.nodes[n])):
        with suppress(Refusal):
            bodies[position] = _planned_bodies(found, position, patterns, depth + 1)
    placed = {n: sides[key] for n, node in enumerate(found.nodes) if (key := node.get_instance_id()) in sides}
    placement = Placement(found, placed | dict.fromkeys(refused, Side.HOST) | dict.fromkeys(bodies, Side.CONTROL))
    bodies = {position: own for position, own in bodies.items() if position in placement.levels}
    names = _patterns_of(found, placement, patterns) or [inner.name for own in bodies.values() for _, inner in own]
    positions = {node.get_instance_id(): n for n, node in enumerate(found.nodes)}
    results = [positions[result.get_instance_id()] for result in model.get_results()]
    division = Division(found, placement, results, {n: [body for body, _ in own] for n, own in bodies.items()})
    _check_tensors(found, division)
    _check_costs(found, division, refused)
    native = {
        step: host_model(found, placement.fixed, step.members, [*step.reads], [*step.handed])
        for step in division.steps
        if step.side is Side.HOST
    }
    return Whole(model, found, "+".join(dict.fromkeys(filter(None, names))), division, native, bodies)


def _planned_bodies(found: Survey, position: int, patterns: list[Pattern], depth: int) -> list[tuple[BodyModel, Whole]]:
    bodies = body_models(found, fixed_nodes(found), position)
    for body in bodies:
        check_ports(body.model)
    return [(body, plan(body.model, patterns, depth)) for body in bodies]


def _patterns_of(found: Survey, placement: Placement, patterns: list[Pattern]) -> list[str]:
    on_device = (n for n, level in sorted(placement.levels.items()) if Side.of(level) is Side.DEVICE)
    computing, owners = [n for n in on_device if found.roles[n] is Role.COMPUTES], owners_in(found, patterns)
    for position in (n for n in computing if n not in owners):
        raise stays_native(found.nodes[position], "no pattern asks for it")
    return [owners[position] for position in computing]


def _check_tensors(found: Survey, division: Division) -> None:
    of_states = (n for n, node in enumerate(found.nodes) if node.get_type_name() in STATE_OPS)
    ports = [*((x.source, 0) for x in found.states), *(port for n in of_states for port in found.sources[n])]
    if not found.values.keys() >= {*ports, *(port for port, _ in division.ends)}:
        raise Refusal("a state or a constant result has a type or a rank that only a plugin can hold")
    for port in (port for step in division.steps for port in step.handed):
        if port not in found.values or found.values[port].element.is_only_for_weights:
            raise stays_native(found.nodes[port[0]], "only a plugin can hold its result's type or rank")
    caches = {state.source: state.name for state in found.states if state.concat is not None}
    starts = [port for state in found.states for port in found.sources[state.read]]
    for position in caches.keys() & found.needed_for(starts):
        raise Refusal(f"a state's initial value depends on the cache {caches[position]!r}")


def _check_costs(found: Survey, division: Division, refused: dict[int, str]) -> None:
    hosts, crossing = [step for step in division.steps if step.side is Side.HOST], 0
    for position in (n for step in hosts for n in step.members if is_heavy(found.nodes[n])):
        raise stays_native(found.nodes[position], f"{refused[position]}, and its work is too heavy for the host")
    if len(division.steps) > _MOST_STEPS:
        raise Refusal(f"its native nodes would cut it into more than {_MOST_STEPS} steps")
    for step in (step for step in hosts if step is not division.steps[-1]):
        for value in map(found.values.__getitem__, (*step.reads, *step.handed)):
            sizes = (1 if extent.constant is None else extent.constant for extent in value.shape)
            crossing += math.prod(sizes) * value.element.dtype.bits // 8
        for position in (n for n in step.members if n in refused and crossing > _MOST_CROSSING):
            raise stays_native(
                found.nodes[position], f"{refused[position]}, and its tensors are too large for the host"
            )
