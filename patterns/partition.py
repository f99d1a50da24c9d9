"""Splits a graph into partitions, none of which depends on itself through anything outside it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter

from ov_mlir_ext.patterns.graph import Graph, Partition
from ov_mlir_ext.patterns.sequences import SequenceMatcher
from ov_mlir_ext.patterns.spec import Pattern


def find_partitions(graph: Graph, patterns: Iterable[Pattern]) -> list[Partition]:
    """The partitions that the patterns match. The first pattern that matches a node wins it."""
    matcher, found = SequenceMatcher(graph), []
    for pattern in patterns:
        if not pattern.ops:
            found += _largest_groups(graph, matcher.taken, pattern.name)
            break
        found += matcher.match(pattern)
    return sorted(found, key=lambda partition: partition.members)


def _largest_groups(graph: Graph, taken: Mapping[int, Partition], name: str) -> list[Partition]:
    """The largest groups of supported nodes that form no cycle with the rest, in linear time.

    Each node gets a level, which rises whenever a path leaves the supported nodes. So no path can leave a level and
    return to it, and the connected nodes of one level are a group.
    """
    free = graph.supported - taken.keys()
    sources: dict[int, set[int]] = defaultdict(set)
    for node in range(len(graph.types)):  # a partition that is already taken counts as one node
        inputs = graph.needs[node] if node in graph.supported else graph.feeds[node]
        unit, *others = (taken[n].members[0] if n in taken else n for n in (node, *inputs))
        sources[unit].update(other for other in others if other != unit)
    order = list(TopologicalSorter(sources).static_order())
    users: dict[int, list[int]] = defaultdict(list)
    level: dict[int, int] = {}
    for node in order:
        level[node] = max((level[s] + (s in free and node not in free) for s in sources[node]), default=0)
        for source in sources[node]:
            users[source].append(node)

    # A group that only later ones need, such as a mask's preparation, moves down to join the first of them.
    for group in sorted(_components(graph, free, level), key=lambda group: -level[group[0]]):
        inside = set(group)
        outside = [
            user for node in group for user in users[node] if user not in inside and graph.types[user] != "Result"
        ]
        latest = min((level[user] - (user not in free) for user in outside), default=level[group[0]])
        level.update(dict.fromkeys(group, latest))
    return [Partition(name, tuple(group)) for group in _components(graph, free, level)]


def _components(graph: Graph, free: set[int], level: Mapping[int, int]) -> list[Sequence[int]]:
    groups: list[Sequence[int]] = []
    seen: set[int] = set()
    for start in sorted(free):
        if start in seen:
            continue
        group = [start]
        seen.add(start)
        for node in group:
            for other in (*graph.needs[node], *graph.needed_by[node]):
                if other in free and other not in seen and level[other] == level[start]:
                    seen.add(other)
                    group.append(other)
        groups.append(sorted(group))
    return groups
