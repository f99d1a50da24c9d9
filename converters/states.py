"""Finds a model's states, and the KV caches among them.

ReadValue ─ Gather of beams (optional) ─ Concat ─ Slice of a sliding window (optional) ─ Assign
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from openvino import Dimension, Model, Node

from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import attribute

Feeds = Sequence[Sequence[int]]  # for each node, the positions of the nodes that it reads
PAGED_ATTENTION, POOL_PORTS = "PagedAttentionExtension", (3, 4)  # the op, and its inputs for keys and values
_SLICES = ("Slice", "StridedSlice")


@dataclass(frozen=True)
class StateNodes:
    """Where a state lies in the graph, as positions of nodes. A cache has a `concat`, which appends along `axis`.

    A pool's new value is the `written` port of its paged attention: the node, and a number behind its outputs.
    """

    name: str
    read: int
    assign: int
    concat: int | None = None
    axis: int = 0
    gather: int | None = None
    start: int | None = None  # the Broadcast that gives a cache its empty first value
    is_window: bool = False
    written: tuple[int, int] | None = None

    @property
    def source(self) -> int:
        """The node that gives the model the state's value. Beams are reordered before that, in place."""
        return self.read if self.gather is None else self.gather

    @property
    def updating_nodes(self) -> list[int]:
        """The nodes that the GPU plugin turns into an append in place, and which so stay native there."""
        return [node for node in (self.start, self.gather, self.concat) if node is not None]


def find_caches(nodes: Sequence[Node], feeds: Feeds) -> Iterator[StateNodes]:
    types = [node.get_type_name() for node in nodes]
    for assign in (n for n, type_ in enumerate(types) if type_ == "Assign"):
        is_window = types[kept := feeds[assign][0]] in _SLICES
        concat = feeds[kept][0] if is_window else kept
        rank = nodes[concat].get_output_partial_shape(0).rank
        if types[concat] != "Concat" or rank.is_dynamic:
            continue
        past = feeds[concat][0]
        gather, read = (past, feeds[past][0]) if types[past] == "Gather" else (None, past)
        if types[read] == "ReadValue":
            start = next((node for node in feeds[read] if types[node] == "Broadcast"), None)
            axis = attribute(nodes[concat], "axis") % rank.get_length()
            yield StateNodes(nodes[read].get_variable_id(), read, assign, concat, axis, gather, start, is_window)


def find_states(nodes: Sequence[Node], feeds: Feeds) -> list[StateNodes]:
    """All states. Only those that can grow in place count as caches."""
    found: dict[str, dict[str, list[int]]] = defaultdict(lambda: {"ReadValue": [], "Assign": []})
    for position, node in enumerate(nodes):
        if node.get_type_name() in ("ReadValue", "Assign"):
            found[node.get_variable_id()][node.get_type_name()].append(position)
    caches = {(c.read, c.assign): c for c in find_caches(nodes, feeds) if _grows_in_place(c, nodes, feeds)}
    pools = {
        feeds[position][port]: (position, node.get_output_size() + n)
        for position, node in enumerate(nodes)
        if node.get_type_name() == PAGED_ATTENTION
        for n, port in enumerate(POOL_PORTS)
    }
    states = []
    for name, uses in found.items():
        if any(len(positions) != 1 for positions in uses.values()):
            raise Refusal(f"the state {name!r} doesn't have just one ReadValue and one Assign")
        (read,), (assign,) = uses.values()
        states.append(caches.get((read, assign)) or StateNodes(name, read, assign, written=pools.get(read)))
    return states


def _grows_in_place(cache: StateNodes, nodes: Sequence[Node], feeds: Feeds) -> bool:
    """Whether it starts empty, and any Gather is the ReadValue's one reader and picks whole rows by a model input."""
    read = nodes[cache.read]
    shapes = [read.get_output_partial_shape(0), *(port.get_partial_shape() for port in read.inputs())]
    if cache.concat is None or len(feeds[cache.concat]) != 2 or any(shape.rank.is_dynamic for shape in shapes):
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
