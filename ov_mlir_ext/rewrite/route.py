"""Decides whether a model takes the resident route, where it is one function whose kernels we launch ourselves."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

import openvino as ov

from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.converters.elements import ELEMENTS, type_name
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import REGISTRY
from ov_mlir_ext.converters.survey import PortKey, Role, Survey, survey
from ov_mlir_ext.op.mlir_op import MLIROp, mlir_ops
from ov_mlir_ext.op.ports import declared_type
from ov_mlir_ext.op.spec import weights_of
from ov_mlir_ext.patterns.spec import Pattern
from ov_mlir_ext.rewrite.matching import PLUMBING, partitions_of, read_patterns
from ov_mlir_ext.rewrite.tail import HeadAndTail, split_off_tail

_STATE_OPS = ("ReadValue", "Assign")


class NotResidentError(ConfigError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"MLIR_ROUTE is resident, but {reason}")
        self.reason = reason


@dataclass(frozen=True)
class Whole:
    """A model that converts whole. `name` is that of the patterns that cover it."""

    survey: Survey
    name: str
    split: HeadAndTail | None = None  # if the survey is of the model's head alone


@dataclass(frozen=True)
class Route:
    """The route that a model takes, and why.

    For the resident route, `whole` is what runs there: the model's nodes, or the one MLIROp that it holds.
    """

    reason: str
    whole: Whole | MLIROp | None = None

    @property
    def split(self) -> HeadAndTail | None:
        return self.whole.split if isinstance(self.whole, Whole) else None

    @property
    def name(self) -> str:
        return "plugin" if self.whole is None else "resident"


def patterns_for(route: str, given: str | None) -> list[Pattern]:
    """The patterns to use on this route.

    The default, attention alone, would rule the resident route out. So asking for that route takes every op.
    """
    takes_all = route == "resident" and given is None and settings.patterns_variable() is None
    return read_patterns("*" if takes_all else given)


def choose_route(model: ov.Model, patterns: list[Pattern], wanted: str) -> Route:
    """Decides on the model's route. `wanted` is the value of MLIR_ROUTE."""
    if wanted == "plugin":
        return Route("MLIR_ROUTE asks for it")
    try:
        _check_ports(model)
        if not mlir_ops(model) and (split := split_off_tail(model)):
            _check_ports(split.head)
            head = replace(_whole(split.head, patterns), split=split)
            return Route(f"the model converts up to its {split.cause}, from which on the CPU plugin runs it", head)
        whole = _only_op(model) if mlir_ops(model) else _whole(model, patterns)
    except Refusal as refusal:
        if wanted == "resident":
            raise NotResidentError(str(refusal)) from None
        return Route(str(refusal))
    return Route("the whole model converts", whole)


def _check_ports(model: ov.Model) -> None:
    if not model.inputs or not model.outputs:
        raise Refusal("the model has no inputs, or no outputs")
    for port in (*model.inputs, *model.outputs):
        element = ELEMENTS.get(type_name(port.get_element_type()))
        if element is None or element.dtype.bits < 8 or port.get_partial_shape().rank.is_dynamic:
            described = f"{type_name(port.get_element_type())}{port.get_partial_shape()}"
            raise Refusal(f"only a plugin can hold the port {port.get_node().get_friendly_name()!r}, of {described}")


def _stays_native(node: ov.Node, reason: str) -> Refusal:
    return Refusal(f"{node.get_type_name()} {node.get_friendly_name()!r} stays native, as {reason}")


def _whole(model: ov.Model, patterns: list[Pattern]) -> Whole:
    takes_all = any(not pattern.ops for pattern in patterns)
    _check_quickly(model, None if takes_all else {op for pattern in patterns for op in pattern.ops})
    found = survey(model, owns_states=True)
    owners = owners_in(found, patterns)
    for position, reason in obstacles(found, owners):
        raise _stays_native(found.nodes[position], reason)
    if any((state.source, 0) not in found.values for state in found.states) or not found.values.keys() >= set(
        _ends(found)
    ):
        raise Refusal("a state or a constant result has a type or a rank that only a plugin can hold")
    computing = [
        position for position in sorted(found.needed_for(_ends(found))) if found.roles[position] is Role.COMPUTES
    ]
    if not computing:
        raise Refusal("the model computes nothing from its inputs")
    _check_initial_values(found)
    return Whole(found, "+".join(dict.fromkeys(owners[position] for position in computing)))


def _ends(found: Survey) -> list[PortKey]:
    """The tensors that leave the model, or enter its states."""
    readers = (n for n, node in enumerate(found.nodes) if node.get_type_name() in ("Result", *_STATE_OPS))
    return [port for n in readers for port in found.sources[n]]


def owners_in(found: Survey, patterns: list[Pattern]) -> dict[int, str]:
    """The name of the pattern that takes each node."""
    return {member: part.name for part in partitions_of(found, patterns) for member in part.members}


def obstacles(found: Survey, owners: Container[int]) -> Iterator[tuple[int, str]]:
    """The nodes that keep a model off the resident route, with the reasons. `owners` are the nodes that patterns take.

    A node that fails only because it reads such a node's result is left out.
    """
    types, states = [node.get_type_name() for node in found.nodes], {state.source for state in found.states}
    refused = {n: reason for n, reason in found.refusals.items() if types[n] not in (*PLUMBING, *_STATE_OPS)}
    for position, reason in refused.items():
        if not any(port[0] in refused and port not in found.values for port in found.sources[position]):
            yield position, reason
    inputs = [port for position in refused for port in found.data_ports(position)]
    for position in sorted(
        found.needed_for([*(x for x in _ends(found) if x in found.values), *inputs]).difference(refused, states)
    ):
        if found.roles[position] is Role.NATIVE and types[position] != "Parameter":
            yield position, "another node reads its result"
        elif found.roles[position] is Role.COMPUTES and position not in owners:
            yield position, "no pattern asks for it"


def _check_quickly(model: ov.Model, named: set[str] | None) -> None:
    """Refuses by the ops' types alone, which spares most other models the survey.

    `named` are the ops that the patterns ask for, or None for all.
    """
    for node in model.get_ordered_ops():
        if node.get_type_name() not in REGISTRY and node.get_type_name() not in (*PLUMBING, *_STATE_OPS):
            raise _stays_native(node, f"{node.get_type_name()} has no converter")
    for last in (result.input_value(0).get_node() for result in model.get_results()):
        if named is not None and last.get_type_name() not in (*named, *PLUMBING):
            raise _stays_native(last, "no pattern asks for it")


def _check_initial_values(found: Survey) -> None:
    caches = {state.source: state.name for state in found.states if state.concat is not None}
    starts = [port for state in found.states for port in found.sources[state.read]]
    for position in caches.keys() & found.needed_for(starts):
        raise Refusal(f"a state's initial value depends on the cache {caches[position]!r}")


def _only_op(model: ov.Model) -> MLIROp:
    """The op of a model that was converted whole before. Only the Converts that restore its results' types follow."""
    op, *others = mlir_ops(model)
    if op.keeps_caches and not others and _only_keeps_its_table(model, op):
        return op
    if op.keeps_caches:
        raise Refusal("the model has more in it than the MLIROp that keeps its caches")
    ports, sources = op.interface, [value.get_node() for value in op.input_values()]
    weights = weights_of(op, ports)
    reads_inputs = all(
        n in weights or (source.get_type_name() == "Parameter" and source.get_element_type() == declared_type(port))
        for n, (source, port) in enumerate(zip(sources, ports.inputs, strict=True))
    )
    written = [(output, declared_type(port)) for output, port in zip(op.outputs(), ports.outputs, strict=True)]
    if others or model.get_sinks() or not reads_inputs or _results_of(model) != written:
        raise Refusal("the model already holds an MLIROp, and that isn't all of it")
    return op


def _only_keeps_its_table(model: ov.Model, op: MLIROp) -> bool:
    """Whether the model is as `keep_caches.py` wrote it. The table isn't needed where we own the requests."""
    assert op.function.kept is not None
    arguments = [op.interface.inputs[n] for n in op.function.kept.inputs]
    *read, table = (value.get_node() for value in op.input_values()[: len(arguments) + 1])
    written = op.interface.outputs[: op.get_output_size() - 1]
    return (
        [(node.get_type_name(), node.get_element_type()) for node in read]
        == [("Parameter", declared_type(port)) for port in arguments]
        and table.get_type_name() == "Gather"
        and [value.get_node().get_type_name() for value in table.input_values()[:2]] == ["ReadValue", "Parameter"]
        and len(model.get_sinks()) == 1
        and _results_of(model) == list(zip(op.outputs()[:-1], map(declared_type, written), strict=True))
    )


def _results_of(model: ov.Model) -> list[tuple[ov.Output, ov.Type]]:
    return [(_before_convert(result.input_value(0)), result.get_element_type()) for result in model.get_results()]


def _before_convert(value: ov.Output) -> ov.Output:
    node = value.get_node()
    return node.input_value(0) if node.get_type_name() == "Convert" else value
