"""Matches named patterns: connected groups whose op types, in some topological order, are a given sequence."""

from __future__ import annotations

from collections.abc import Iterator

from ov_mlir_ext.patterns.attention import written_out_attention
from ov_mlir_ext.patterns.graph import Graph, Partition
from ov_mlir_ext.patterns.spec import Pattern

Places = dict[int, int]  # node -> its place in the sequence
# How exporters repeat the keys or values of grouped heads, last node first.
_REPEATED_HEADS = (("Reshape",), ("Broadcast", "Tile"), ("Unsqueeze", "Reshape"))


class SequenceMatcher:
    """Matches patterns that list their ops. It remembers its matches, since a cycle may pass through any of them."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.taken: dict[int, Partition] = {}
        self._last_linked = list(range(len(graph.types)))  # the end of the longest partition that spans each node

    def match(self, pattern: Pattern) -> list[Partition]:
        found = []
        for node, type_ in enumerate(self.graph.types):
            if type_ == pattern.ops[0] and self._is_free(node):
                groups = self._grow(pattern.ops, {node: 0}, set())
                if places := next((group for group in groups if not self._closes_a_cycle(group)), None):
                    members = {*places, *(view for member in places for view in self._repeated_heads(member))}
                    found.append(self._take(Partition(pattern.name, tuple(sorted(members)))))
        for chain in written_out_attention(self.graph) if pattern.takes_written_out_attention else ():
            if all(map(self._is_free, chain)) and not self._closes_a_cycle({n: k for k, n in enumerate(chain)}):
                found.append(self._take(Partition(pattern.name, tuple(chain))))
        return found

    def _repeated_heads(self, node: int) -> Iterator[int]:
        """The nodes that repeat grouped heads for an attention.

        It takes them along and reads through them, since outside they would copy each head.
        """
        graph = self.graph
        for source in graph.feeds[node] if graph.types[node] == "ScaledDotProductAttention" else ():
            chain = [source]
            for types in _REPEATED_HEADS:
                last = chain[-1]
                if graph.types[last] not in types or not self._is_free(last) or len(graph.users[last]) > 1:
                    break
                chain.append(graph.feeds[last][0])
            else:
                yield from chain[:-1]

    def _is_free(self, node: int) -> bool:
        return node in self.graph.supported and node not in self.taken

    def _take(self, partition: Partition) -> Partition:
        self.taken.update(dict.fromkeys(partition.members, partition))
        for node in range(partition.members[0], partition.members[-1]):
            self._last_linked[node] = max(self._last_linked[node], partition.members[-1])
        return partition

    def _grow(self, ops: tuple[str, ...], places: Places, tried: set[frozenset[tuple[int, int]]]) -> Iterator[Places]:
        """Adds neighbours at the earliest places first, so a plain chain is found before any odd branch."""
        if len(places) == len(ops):
            yield places
            return
        graph = self.graph
        neighbours = [n for node in reversed(places) for n in (*graph.users[node], *graph.feeds[node])]
        candidates = [n for n in dict.fromkeys(neighbours) if n not in places and self._is_free(n)]
        for place in (place for place in range(len(ops)) if place not in places.values()):
            for node in (node for node in candidates if graph.types[node] == ops[place]):
                grown = places | {node: place}
                if frozenset(grown.items()) not in tried and self._keeps_order(node, grown):
                    tried.add(frozenset(grown.items()))
                    yield from self._grow(ops, grown, tried)

    def _keeps_order(self, node: int, places: Places) -> bool:
        feeds = self.graph.feeds
        return all(
            (other not in feeds[node] or place < places[node]) and (node not in feeds[other] or places[node] < place)
            for other, place in places.items()
        )

    def _closes_a_cycle(self, group: Places) -> bool:
        """Whether a path leaves the group and comes back. Past `horizon`, none can turn back."""
        horizon = max(group)
        while self._last_linked[horizon] > horizon:
            horizon = self._last_linked[horizon]

        def waiting_for(node: int) -> list[int]:
            converted = [user for user in self.graph.needed_by[node] if user in group or user in self.taken]
            return converted + [user for user in self.graph.users[node] if user not in group and user not in self.taken]

        stack = [user for node in group for user in waiting_for(node) if user not in group]
        seen: set[int] = set()
        while stack:
            node = stack.pop()
            if node in group:
                return True
            if node <= horizon and node not in seen:
                together = self.taken[node].members if node in self.taken else (node,)
                seen.update(together)
                stack += [user for member in together for user in waiting_for(member)]
        return False
