"""Reports what converts in a model, which route it takes on a GPU, and why."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import openvino as ov

from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.survey import Role, survey
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.patterns.spec import Pattern
from ov_mlir_ext.rewrite.matching import PLUMBING, Matching, as_model, match
from ov_mlir_ext.rewrite.route import RoutedModel
from ov_mlir_ext.rewrite.steps.placement import Side
from ov_mlir_ext.rewrite.steps.sizes import is_carrier
from ov_mlir_ext.rewrite.steps.whole import Whole, owners_in
from ov_mlir_ext.rewrite.steps.work import refused_nodes


@dataclass(frozen=True)
class NodeReport:
    """What happens to one node.

    A converted node has a `partition`, a number into `Explanation.partitions`. A native one has a `reason`.
    """

    name: str
    type: str
    partition: int | None
    reason: str | None


@dataclass(frozen=True)
class Explanation:
    """What converts in a model.

    `nodes` leaves out parameters, results and constants. `partitions` holds each partition's pattern name.

    `route` is the one that the model would take on a GPU, "resident" or "plugin". `obstacles` are the nodes that keep
    it off the resident route. Other native nodes, such as those of states, are native only because of these.
    """

    nodes: tuple[NodeReport, ...]
    partitions: tuple[str, ...]
    route: str = "plugin"
    route_reason: str = ""
    obstacles: tuple[NodeReport, ...] = ()

    @property
    def totals(self) -> dict[str, dict[str, int]]:
        """For each op type, how many nodes are "converted" and how many "native"."""
        counts = Counter((node.type, node.reason is None) for node in self.nodes)
        types = sorted({node.type for node in self.nodes})
        return {type_: {"converted": counts[type_, True], "native": counts[type_, False]} for type_ in types}

    def to_json(self) -> str:
        return json.dumps({**dataclasses.asdict(self), "totals": self.totals}, indent=1)

    def __str__(self) -> str:
        def outcome(node: NodeReport) -> str:
            if node.partition is None:
                return f"native: {node.reason}" if node.reason else "not needed"
            return f"partition {node.partition} ({self.partitions[node.partition]})"

        converted = [node for node in self.nodes if node.reason is None]
        shown = dataclasses.replace(self, nodes=(*converted, *self.obstacles)) if self.obstacles else self
        totals = [(type_, str(count["converted"]), str(count["native"])) for type_, count in shown.totals.items()]
        lines = [f"On a GPU it takes the {self.route} route, since {self.route_reason}"]
        if (others := len(self.nodes) - len(shown.nodes)) > 0:
            lines.append(f"The native nodes above keep it off the resident route, and so {others} more stay native")
        lines.append(f"{len(converted)} of {len(self.nodes)} nodes convert, into {len(self.partitions)} MLIROp nodes")
        nodes = table([("node", "op", "outcome"), *((node.name, node.type, outcome(node)) for node in shown.nodes)])
        return "\n\n".join([nodes, table([("op", "converted", "native"), *totals]), "\n".join(lines)])


def table(rows: Sequence[Sequence[str]]) -> str:
    shown = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in shown)


def explain(model: ov.Model, patterns: str | None = None, route: str | None = None) -> Explanation:
    """For each node, its partition or the reason that it stays native. This needs no device.

    `route` defaults to OV_MLIR_ROUTE. States convert only on the resident route, so for `transform`, ask for "plugin".
    """
    return explanation_of(RoutedModel(as_model(model), patterns, route))


def explanation_of(routed: RoutedModel) -> Explanation:
    source, patterns, taken = routed.source, routed.patterns, routed.route
    if taken.whole is None:
        obstacles = () if routed.wanted == "plugin" else _obstacles(source, routed.tried)
        return dataclasses.replace(report(match(source, patterns)), route_reason=taken.reason, obstacles=obstacles)
    if isinstance(taken.whole, MLIROp):
        return Explanation(
            _alike(source.get_ordered_ops(), 0, None), (taken.whole.interface.name,), taken.name, taken.reason
        )
    partitions: list[str] = []
    reports = tuple(_of_steps(source, taken.whole, partitions))
    return Explanation(reports, tuple(partitions), taken.name, taken.reason)


def _of_steps(source: ov.Model, whole: Whole, partitions: list[str]) -> Iterator[NodeReport]:
    """Each step of the device's is added to `partitions`. What is folded away counts to the first.

    Of the nodes that we added to the `source`, only the carriers of sizes are listed.
    """
    found, outcomes = whole.survey, dict[int, tuple[int | None, str | None]]()
    inner, first = list[NodeReport](), None
    for step in whole.division.steps:
        if step.side is Side.DEVICE:
            first = len(partitions) if first is None else first
            outcomes |= dict.fromkeys(step.members, (len(partitions), None))
            partitions.append(whole.name)
        elif step.side is Side.HOST:
            outcomes |= {n: (None, _why_on_the_host(found.nodes[n], found.refusals.get(n))) for n in step.members}
        else:
            (position,) = step.members
            outcomes[position] = None, f"{found.refusals[position]}, so the host steers it, and its body is resident"
            inner += [x for body, planned in whole.bodies[position] for x in _of_steps(body.model, planned, partitions)]
    names = {node.get_friendly_name() for node in source.get_ops()}
    for position, node in enumerate(found.nodes):
        if node.get_friendly_name() in names or is_carrier(node):
            yield from _alike([node], *outcomes.get(position, (first, None)))
    yield from inner


def _why_on_the_host(node: ov.Node, refusal: str | None) -> str:
    if is_carrier(node):
        return "later sizes depend on these integers, so the host reads them"
    return f"{refusal or 'it is light work beside a native node'}, so the CPU plugin runs it"


def _obstacles(source: ov.Model, patterns: list[Pattern]) -> tuple[NodeReport, ...]:
    """A node that fails only because it reads a refused node's result is left out."""
    try:
        found = survey(source, owns_states=True)
    except Refusal:  # the route's reason names the state
        return ()
    refused, owners = refused_nodes(found), owners_in(found, patterns)
    causes = {
        position: reason
        for position, reason in refused.items()
        if not any(port[0] in refused and port not in found.values for port in found.sources[position])
    }
    read = (port for n in found.refusals for port in found.sources[n] if port in found.values)
    for position in sorted(found.needed_for([*read]).difference(owners)):
        if found.roles[position] is Role.COMPUTES:
            causes[position] = "no pattern asks for it"
    return tuple(report for n, reason in causes.items() for report in _alike([found.nodes[n]], None, reason))


def _alike(nodes: Sequence[ov.Node], partition: int | None, reason: str | None) -> tuple[NodeReport, ...]:
    shown = (node for node in nodes if node.get_type_name() not in PLUMBING)
    return tuple(NodeReport(node.get_friendly_name(), node.get_type_name(), partition, reason) for node in shown)


def report(matching: Matching) -> Explanation:
    survey = matching.survey
    owner = {member: n for n, partition in enumerate(matching.partitions) for member in partition.members}
    for position in reversed(range(len(survey.nodes))):  # what is folded away counts to a partition that reads it
        if position in owner:
            folded = (source for source, _ in survey.sources[position] if source not in matching.survivors)
            owner |= {source: owner[position] for source in folded if source not in owner}
    nodes = (
        NodeReport(node.get_friendly_name(), node.get_type_name(), None, matching.reason(n))
        if n in matching.survivors
        else NodeReport(node.get_friendly_name(), node.get_type_name(), owner.get(n), None)
        for n, node in enumerate(survey.nodes)
        if node.get_type_name() not in PLUMBING
    )
    return Explanation(tuple(nodes), tuple(partition.name for partition in matching.partitions))
