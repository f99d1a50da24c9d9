"""Finds a model's states, and the KV caches among them: ReadValue, perhaps a Gather of beams, Concat, Assign."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from openvino import Dimension, Model, Node

from ov_mlir_ext.converters.refusal import Refusal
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


@dataclass(frozen=True)
class Variable:
    """A state, with its nodes by their positions. It has a `cache` if it can grow in place."""

    name: str
    read: int
    assign: int
    cache: Cache | None

    @property
    def source(self) -> int:
        """The node that gives the model the state's value. Beams are reordered before that, in place."""
        return self.read if self.cache is None or self.cache.gather is None else self.cache.gather


def find_variables(nodes: Sequence[Node], feeds: Sequence[Sequence[int]]) -> list[Variable]:
    found: dict[str, dict[str, list[int]]] = defaultdict(lambda: {"ReadValue": [], "Assign": []})
    for position, node in enumerate(nodes):
        if node.get_type_name() in ("ReadValue", "Assign"):
            found[node.get_variable_id()][node.get_type_name()].append(position)
    caches = {(c.read, c.concat): c for c in find_caches(nodes, feeds) if _grows_in_place(c, nodes, feeds)}
    variables = []
    for name, uses in found.items():
        if any(len(positions) != 1 for positions in uses.values()):
            raise Refusal(f"the state {name!r} doesn't have just one ReadValue and one Assign")
        (read,), (assign,) = uses.values()
        variables.append(Variable(name, read, assign, caches.get((read, feeds[assign][0]))))
    return variables


def _grows_in_place(cache: Cache, nodes: Sequence[Node], feeds: Sequence[Sequence[int]]) -> bool:
    """Whether it starts empty, and any Gather is the ReadValue's one reader and picks whole rows by a model input."""
    read = nodes[cache.read]
    shapes = [read.get_output_partial_shape(0), *(port.get_partial_shape() for port in read.inputs())]
    if any(shape.rank.is_dynamic for shape in shapes) or len(feeds[cache.concat]) != 2:
        return False
    length, *initial = (shape[cache.axis] for shape in shapes)
    if length.is_static or length.get_min_length() or any(size.get_max_length() for size in initial):
        return False
    if cache.gather is None:
        return True
    _, order, axis = (nodes[n] for n in feeds[cache.gather])
    picks_rows = axis.get_type_name() == "Constant" and not axis.get_data().any() and cache.axis > 0
    is_input = order.get_type_name() == "Parameter" and order.get_output_partial_shape(0).rank == Dimension(1)
    is_plain = not attribute(nodes[cache.gather], "batch_dims", 0)
    return picks_rows and is_input and is_plain and len(read.output(0).get_target_inputs()) == 1


def has_kv_cache(model: Model) -> bool:
    appends = (sink.input_value(0).get_node().get_type_name() == "Concat" for sink in model.get_sinks())
    return any(appends)
