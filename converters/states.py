"""Finds the KV caches of a stateful model: ReadValue, perhaps a Gather of beams, Concat, Assign."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from openvino import Model, Node

from ov_mlir_ext.converters.registry import attribute


@dataclass(frozen=True)
class Cache:
    """Nodes by their positions. The Concat appends along `axis`."""

    start: int | None
    read: int
    gather: int | None
    concat: int
    axis: int

    @property
    def nodes(self) -> list[int]:
        """The GPU plugin turns these into an append in place, so they stay native."""
        return [node for node in (self.start, self.gather, self.concat) if node is not None]


def find_caches(nodes: Sequence[Node], feeds: Sequence[Sequence[int]]) -> Iterator[Cache]:
    types = [node.get_type_name() for node in nodes]
    for concat in (feeds[n][0] for n, type_ in enumerate(types) if type_ == "Assign"):
        rank = nodes[concat].get_output_partial_shape(0).rank
        if types[concat] != "Concat" or rank.is_dynamic:
            continue
        past = feeds[concat][0]
        gather, read = (past, feeds[past][0]) if types[past] == "Gather" else (None, past)
        if types[read] == "ReadValue":
            start = next((node for node in feeds[read] if types[node] == "Broadcast"), None)
            yield Cache(start, read, gather, concat, attribute(nodes[concat], "axis") % rank.get_length())


def has_kv_cache(model: Model) -> bool:
    appends = (sink.input_value(0).get_node().get_type_name() == "Concat" for sink in model.get_sinks())
    return any(appends)
