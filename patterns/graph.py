"""A model, reduced to what matching needs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Partition:
    name: str
    members: tuple[int, ...]


def _reversed(edges: Sequence[Sequence[int]]) -> list[list[int]]:
    users: list[list[int]] = [[] for _ in edges]
    for node, sources in enumerate(edges):
        for source in sources:
            users[source].append(node)
    return users


class Graph:
    """A model's graph, as the matchers see it.

    Nodes are numbered in topological order. `feeds` are each node's inputs.

    Inside a partition a node waits for less, `needs`, since arithmetic on shapes moves to the host.
    `row_softmaxes` go along the last axis of a batch of matrices, as attention's does.
    """

    def __init__(
        self,
        types: Sequence[str],
        feeds: Sequence[Sequence[int]],
        needs: Sequence[Sequence[int]],
        supported: set[int],
        row_softmaxes: Collection[int] = (),
    ) -> None:
        self.types, self.feeds, self.needs, self.supported = types, feeds, needs, supported
        self.row_softmaxes = row_softmaxes
        self.users, self.needed_by = _reversed(feeds), _reversed(needs)
