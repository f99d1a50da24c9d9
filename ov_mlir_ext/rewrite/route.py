"""Decides whether a model takes the resident route, where we launch its kernels ourselves."""

from __future__ import annotations

from dataclasses import dataclass

import openvino as ov

from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import REGISTRY
from ov_mlir_ext.converters.survey import caches_of
from ov_mlir_ext.op.mlir_op import MLIROp, mlir_ops
from ov_mlir_ext.op.ports import declared_type
from ov_mlir_ext.op.spec import weights_of
from ov_mlir_ext.patterns.spec import Pattern, take_every_op
from ov_mlir_ext.rewrite.canonical import canonical
from ov_mlir_ext.rewrite.matching import PLUMBING, read_patterns
from ov_mlir_ext.rewrite.steps.placement import Side
from ov_mlir_ext.rewrite.steps.sizes import is_carrier
from ov_mlir_ext.rewrite.steps.whole import Whole, check_ports, plan, stays_native
from ov_mlir_ext.rewrite.steps.work import STATE_OPS, refused_nodes

_CONVERTS = "the whole model converts"


class NotResidentError(ConfigError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"MLIR_ROUTE is resident, but {reason}")
        self.reason = reason


@dataclass(frozen=True)
class Route:
    """The route that a model takes, and why.

    For the resident route, `whole` is what runs there: the model's nodes, or the one MLIROp that it holds.
    """

    reason: str
    whole: Whole | MLIROp | None = None

    @property
    def name(self) -> str:
        return "plugin" if self.whole is None else "resident"


class RoutedModel:
    """A model in canonical form, with its route and the patterns that it gets there."""

    def __init__(self, model: ov.Model, patterns: str | None, route: str | None) -> None:
        self.wanted = settings.route(route)
        self.tried = patterns_for(self.wanted, patterns, model)
        self.source = canonical(model, self.tried)
        self.route = choose_route(self.source, self.tried, self.wanted)
        self.patterns = read_patterns(patterns) if self.route.whole is None else self.tried


def patterns_for(route: str, given: str | None, model: ov.Model) -> list[Pattern]:
    """The patterns to try the resident route with. Inside the plugin, they are `read_patterns(given)`.

    The default, attention alone, would rule that route out. So asking for it takes every op, as a language model does.
    """
    takes_all = _is_unset(given) and (route == "resident" or is_language_default(route, given, model))
    return read_patterns("*" if takes_all else given)


def is_language_default(route: str, given: str | None, model: ov.Model) -> bool:
    """Whether the model has KV caches, and the user has chosen neither patterns nor a route."""
    return route == "auto" and _is_unset(given) and bool(model.get_sinks()) and any(caches_of(model))


def _is_unset(patterns: str | None) -> bool:
    return patterns is None and settings.patterns_variable() is None


def choose_route(model: ov.Model, patterns: list[Pattern], wanted: str) -> Route:
    """Decides on the model's route. `wanted` is the value of MLIR_ROUTE."""
    if wanted == "plugin":
        return Route("MLIR_ROUTE asks for it")
    try:
        if not model.inputs or not model.outputs:
            raise Refusal("the model has no inputs, or no outputs")
        check_ports(model)
        if mlir_ops(model):
            return Route(_CONVERTS, _only_op(model))
        _check_quickly(model, patterns)
        if not (whole := plan(model, patterns)).name:
            for position, reason in refused_nodes(whole.survey).items():
                raise stays_native(whole.survey.nodes[position], reason)
            raise Refusal("the model computes nothing from its inputs")
    except Refusal as refusal:
        if wanted == "resident":
            raise NotResidentError(str(refusal)) from None
        return Route(str(refusal))
    return Route(_reason_for(whole), whole)


def _reason_for(whole: Whole) -> str:
    kinds: dict[Side, dict[str, None]] = {Side.HOST: {}, Side.CONTROL: {}}
    for own in whole.with_bodies():
        refused = refused_nodes(own.survey)
        for side in (Side.HOST, Side.CONTROL):
            nodes = (own.survey.nodes[n] for n in own.nodes_on(side) if n in refused)
            kinds[side] |= dict.fromkeys("a few sizes" if is_carrier(node) else node.get_type_name() for node in nodes)
    jobs = [
        f"{doer} {', '.join(kinds[side])}"
        for side, doer in ((Side.HOST, "the CPU plugin runs"), (Side.CONTROL, "the host steers"))
        if kinds[side]
    ]
    return f"the model converts but for light work: {', and '.join(jobs)}" if jobs else _CONVERTS


def _check_quickly(model: ov.Model, patterns: list[Pattern]) -> None:
    """Refuses by the ops' types alone, which spares a model the survey if the patterns take only a part of it."""
    types, named = {node.get_type_name() for node in model.get_ops()}, {op for x in patterns for op in x.ops}
    if not take_every_op(patterns) and types <= {*REGISTRY, *PLUMBING, *STATE_OPS}:
        for last in (result.input_value(0).get_node() for result in model.get_results()):
            if last.get_type_name() not in (*named, *PLUMBING):
                raise stays_native(last, "no pattern asks for it")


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
