"""Decides what happens to each node of a model. `transform` carries that out, and `explain` reports it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

import openvino as ov

from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.converters.registry import REGISTRY
from ov_mlir_ext.converters.survey import PortKey, Role, Survey, survey
from ov_mlir_ext.patterns.graph import Graph, Partition
from ov_mlir_ext.patterns.partition import find_partitions
from ov_mlir_ext.patterns.spec import DEFAULT_PATTERNS, Pattern, parse_patterns, take_every_op

PLUMBING = ("Parameter", "Result", "Constant")


@dataclass(frozen=True)
class Matching:
    """The partitions that the patterns found.

    `survivors` are the nodes that stay native. `results` lists each partition's outputs that something else reads.
    """

    survey: Survey
    patterns: list[Pattern]
    partitions: list[Partition]
    results: list[list[PortKey]]
    survivors: set[int]

    def reason(self, position: int) -> str:
        """Why a survivor stays native."""
        node, role = self.survey.nodes[position], self.survey.roles[position]
        if refusal := self.survey.refusals.get(position):
            return refusal
        if role is Role.HOST:
            return "it is arithmetic on shapes or small constants that a native node or an output needs"
        if role is Role.CONSTANT:
            return "it is a constant expression that a native node or an output needs"
        is_named = any(node.get_type_name() in pattern.ops for pattern in self.patterns)
        return "it isn't in a group that fits a pattern" if is_named else "no pattern asks for it"

    def refused(self) -> list[tuple[ov.Node, str]]:
        """The nodes that a pattern asks for and that stay native, with the reasons."""
        asked = {op for pattern in self.patterns for op in pattern.ops}
        takes_all = take_every_op(self.patterns)
        return [
            (node, self.reason(position))
            for position, node in ((n, self.survey.nodes[n]) for n in sorted(self.survivors))
            if node.get_type_name() in asked or (takes_all and node.get_type_name() not in PLUMBING)
        ]


def read_patterns(text: str | None) -> list[Pattern]:
    text = settings.patterns_variable() if text is None else text
    if not isinstance(text, str | None):
        raise ConfigError(f'patterns must be a string such as "*" or "name=Op,Op", not {text!r}')
    if text is None:
        return [replace(one, takes_written_out_attention=True) for one in parse_patterns(DEFAULT_PATTERNS, REGISTRY)]
    return parse_patterns(text, REGISTRY)


def as_model(model: object) -> ov.Model:
    if isinstance(model, ov.Model):
        return model
    if isinstance(model, ov._pyopenvino.Model):  # what ov.compile_model passes on
        return ov.Model(model)
    raise TypeError(f"expected an openvino.Model, not {type(model).__name__}")


def partitions_of(found: Survey, patterns: list[Pattern]) -> list[Partition]:
    types = [node.get_type_name() for node in found.nodes]
    feeds = [list(dict.fromkeys(port[0] for port in sources)) for sources in found.sources]
    supported = {n for n, role in enumerate(found.roles) if role is Role.COMPUTES}
    needs = [found.dependencies(n) if n in supported else item for n, item in enumerate(feeds)]
    softmaxes = [n for n in supported if types[n] == "Softmax" and _goes_along_rows(found.nodes[n])]
    return find_partitions(Graph(types, feeds, needs, supported, softmaxes), patterns)


def _goes_along_rows(softmax: ov.Node) -> bool:
    rank = softmax.get_output_partial_shape(0).rank.get_length()
    return bool(rank >= 3 and softmax.get_attributes()["axis"] % rank == rank - 1)


def match(model: ov.Model, patterns: list[Pattern], native: Collection[Partition] = ()) -> Matching:
    found = survey(model)
    partitions = [item for item in partitions_of(found, patterns) if item not in native]
    owner = {member: n for n, partition in enumerate(partitions) for member in partition.members}
    survivors, results = _what_is_read(found, owner)
    live = [(partition, sorted(results[n])) for n, partition in enumerate(partitions) if results[n]]
    return Matching(found, patterns, [p for p, _ in live], [ports for _, ports in live], survivors)


def _what_is_read(found: Survey, owner: dict[int, int]) -> tuple[set[int], dict[int, set[PortKey]]]:
    """The native nodes that are still needed, and the outputs that each partition must give."""
    results: dict[int, set[PortKey]] = defaultdict(set)
    fed = {port[0] for sources in found.sources for port in sources}
    alive = set(range(len(found.nodes))) - fed
    for position in reversed(range(len(found.nodes))):
        ports = found.sources[position] if position in alive else []
        if ports and position in owner:
            ports = [*found.data_ports(position), *found.size_ports(position)]
        for port in ports:
            alive.add(port[0])
            if port[0] in owner and owner[port[0]] != owner.get(position):
                results[owner[port[0]]].add(port)
    return alive - owner.keys(), results
