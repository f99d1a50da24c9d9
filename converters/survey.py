"""A dry run that converts the whole model and throws the text away. It learns which nodes convert, and every dynamic
size.

A node that passes here converts inside any partition, so a refusal never comes after matching.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino import Node, Output

from ov_mlir_ext.base import settings
from ov_mlir_ext.converters.convert import convert_node, entry_for
from ov_mlir_ext.converters.elements import element_of, numbers_in
from ov_mlir_ext.converters.folding import MOST_KNOWN_ELEMENTS, element_of_range, fold
from ov_mlir_ext.converters.indexing.new_tokens import new_tokens, takes_new_tokens
from ov_mlir_ext.converters.ratios import ratios_of, rounded
from ov_mlir_ext.converters.recurrent.loops import constants_in
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import LOOPS
from ov_mlir_ext.converters.states import StateNodes, find_caches, find_states
from ov_mlir_ext.converters.writing.values import Value, known_value
from ov_mlir_ext.converters.writing.writer import Writer
from ov_mlir_ext.program.shapes import Shape
from ov_mlir_ext.program.symbolic import ZERO, Expr, Symbol, expr, size

PortKey = tuple[int, int]  # a node's position, and the number of its output
ShapeRule = Callable[[Node, list[Shape]], list[Shape] | None]

CONVERTER_FAILED = "its converter failed"
_MOST_SYMBOLS = 8


class Role(Enum):
    COMPUTES = auto()  # it can join a partition
    CONSTANT = auto()  # it depends on constants alone, so each partition that needs it takes a copy
    HOST = auto()  # its small result is known on the host
    NATIVE = auto()


@dataclass
class Survey:
    """What the dry run learned of a model.

    Nodes are named by their position in `nodes`, which is a topological order.
    """

    nodes: list[Node]
    roles: list[Role] = field(default_factory=list)
    sources: list[list[PortKey]] = field(default_factory=list)
    refusals: dict[int, str] = field(default_factory=dict)
    values: dict[PortKey, Value] = field(default_factory=dict)
    ratios: dict[PortKey, np.ndarray] = field(default_factory=dict)  # of floats that follow from sizes
    size_origins: dict[Symbol, PortKey] = field(default_factory=dict)
    caches: dict[int, StateNodes] = field(default_factory=dict)  # by each of its nodes
    states: list[StateNodes] = field(default_factory=list)
    token_slices: set[int] = field(default_factory=set)  # see `indexing/new_tokens.py`

    def output(self, port: PortKey) -> Output:
        return self.nodes[port[0]].output(port[1])

    def constant(self, port: PortKey) -> ov.op.Constant:
        """The model's Constant, or a new one for a value that was folded."""
        value = self.values[port]
        is_folded = self.roles[port[0]] is Role.HOST
        return ops.constant(value.known, value.element.ov_type) if is_folded else self.nodes[port[0]]

    def size_ports(self, position: int) -> list[PortKey]:
        """The tensors whose sizes the node's shape arithmetic starts from."""
        return self._origins_of_sizes_in(self.sources[position])

    def _origins_of_sizes_in(self, ports: Sequence[PortKey]) -> list[PortKey]:
        known = (self.values[port].known for port in ports if self.roles[port[0]] is Role.HOST)
        sizes = (item for array in known if array is not None and array.dtype == object for item in array.flat)
        return [self.size_origins[symbol] for item in sizes for symbol in item.symbols]

    def data_ports(self, position: int) -> list[PortKey]:
        """What a partition must compute or be given for this node. It copies constants and shape arithmetic."""
        return self._data_in(self.sources[position])

    def _data_in(self, ports: Sequence[PortKey]) -> list[PortKey]:
        return [port for port in ports if self.roles[port[0]] in (Role.COMPUTES, Role.NATIVE)]

    def ports_behind(self, ports: Sequence[PortKey]) -> list[PortKey]:
        """What a function must compute or be given, to have these tensors."""
        return [*self._data_in(ports), *self._origins_of_sizes_in(ports)]

    def dependencies(self, position: int) -> list[int]:
        """The nodes that must run before this one, if it is in a partition."""
        return sorted({node for node, _ in self.ports_behind(self.sources[position])})

    def needed_for(self, ports: Sequence[PortKey], given: Container[int] = ()) -> set[int]:
        """The nodes that compute these tensors, and the native or `given` ones that those read. No constants."""
        needed = {node for node, _ in self.ports_behind(ports)}
        for position in reversed(range(len(self.nodes))):
            if position in needed and self.roles[position] is Role.COMPUTES and position not in given:
                needed.update(self.dependencies(position))
        return needed

    def is_size_of_an_input(self, extent: Expr) -> bool:
        origin = self.size_origins.get(extent.atom) if isinstance(extent.atom, Symbol) else None
        return origin is not None and self.nodes[origin[0]].get_type_name() == "Parameter"

    def converted(self, position: int, inputs: Sequence[Value]) -> list[Value]:
        return [new_tokens(inputs)] if position in self.token_slices else convert_node(self.nodes[position], inputs)

    def new_size(self, port: PortKey, axis: int) -> Expr:
        extent = size(f"node{port[0]}_{port[1]}_{axis}")
        self.size_origins[extent.symbol] = port
        return extent

    def simple_shape(self, port: PortKey, shape: Sequence[Expr]) -> list[Expr]:
        """Gives a new symbol to a size whose expression has grown long. Otherwise the work would be quadratic in the
        depth.
        """
        return [self.new_size(port, n) if len(e.symbols) > _MOST_SYMBOLS else e for n, e in enumerate(shape)]


def graph_of(model: ov.Model) -> tuple[list[Node], list[list[PortKey]]]:
    """The nodes in topological order, and the ports that each one reads."""
    nodes = list(model.get_ordered_ops())
    positions = {node.get_instance_id(): n for n, node in enumerate(nodes)}
    return nodes, [
        [(positions[source.get_node().get_instance_id()], source.get_index()) for source in node.input_values()]
        for node in nodes
    ]


def _with_constants_of_bodies(model: ov.Model) -> tuple[list[Node], list[list[PortKey]]]:
    """As `graph_of`, but a loop also reads the Constants in its body, so they can be arguments like other weights."""
    nodes, sources = graph_of(model)
    inner = {n: constants_in(node) for n, node in enumerate(nodes) if node.get_type_name() in LOOPS}
    if not (constants := [constant for own in inner.values() for constant in own]):
        return nodes, sources
    numbers, shift = iter(range(len(constants))), len(constants)
    return [*constants, *nodes], [[] for _ in constants] + [
        [*((position + shift, index) for position, index in own), *((next(numbers), 0) for _ in inner.get(n, ()))]
        for n, own in enumerate(sources)
    ]


def _feeds(sources: Sequence[Sequence[PortKey]]) -> list[list[int]]:
    return [[position for position, _ in ports] for ports in sources]


def caches_of(model: ov.Model) -> Iterator[tuple[StateNodes, Node]]:
    """The model's KV caches, each with the node that reads it."""
    nodes, sources = graph_of(model)
    return ((cache, nodes[cache.read]) for cache in find_caches(nodes, _feeds(sources)))


def plugins_caches(nodes: Sequence[Node], sources: Sequence[Sequence[PortKey]]) -> dict[int, StateNodes]:
    """The KV caches that the GPU plugin appends to in place, by the position of each node that updates one."""
    caches = (cache for cache in find_caches(nodes, _feeds(sources)) if not cache.is_window)
    return {node: cache for cache in caches for node in cache.updating_nodes}


def survey(model: ov.Model, shape_rule: ShapeRule = lambda *_: None, owns_states: bool = False) -> Survey:
    """Surveys a model. `shape_rule` may give the shapes of a node that has no converter.

    If the caller `owns_states`, the result has `states`. Otherwise it has `caches`, which a plugin keeps.
    """
    nodes, all_sources = _with_constants_of_bodies(model)
    result, writer = Survey(nodes, sources=all_sources), Writer(has_wide_inputs=owns_states)
    if owns_states:
        result.states = find_states(nodes, _feeds(all_sources))
    else:
        result.caches = plugins_caches(nodes, all_sources)
    reordered = {state.source: state.read for state in result.states if state.source != state.read}
    cache_lengths: dict[Expr, Expr] = {}
    for position, (node, sources) in enumerate(zip(result.nodes, result.sources, strict=True)):
        try:
            role, outputs = _visit(result, writer, node, sources)
            result.values.update({(position, n): value for n, value in enumerate(outputs)})
        except Exception as error:
            # Every node passes through here, so a form that a converter didn't foresee mustn't stop the model.
            if not isinstance(error, Refusal) and settings.switch("OV_MLIR_STRICT"):
                raise
            reason = str(error) if isinstance(error, Refusal) else f"{CONVERTER_FAILED}: {error!r}"
            role, result.refusals[position] = Role.NATIVE, reason
            _declare_outputs(result, writer, position, shape_rule)
        if role is Role.COMPUTES and position in result.caches:
            role, result.refusals[position] = Role.NATIVE, "it updates a state, which the plugin keeps in place"
            _name_cache_sizes(result, position, cache_lengths)
        if role is Role.COMPUTES and position in reordered:
            role = Role.NATIVE
            _take_sizes_from_gather(result, reordered[position], position)
        result.roles.append(role)
        writer.lines.clear()
    return result


def _take_sizes_from_gather(result: Survey, read: int, gather: int) -> None:
    for extent in set(result.values[gather, 0].shape) & set(result.values[read, 0].shape):
        result.size_origins.update(dict.fromkeys(extent.symbols, (gather, 0)))


def _name_cache_sizes(result: Survey, position: int, lengths: dict[Expr, Expr]) -> None:
    """Takes a KV cache's length from its Gather, since a second reader of a ReadValue gets wrong values in the GPU
    plugin.

    Caches that start empty and grow by the same amount have the same length. `lengths` holds it, by that amount.
    """
    cache, port = result.caches[position], (position, 0)
    value = result.values[port]
    if position == cache.gather and len(result.output((cache.read, 0)).get_target_inputs()) == 1:
        _take_sizes_from_gather(result, cache.read, position)
    if position != cache.concat or len(result.sources[position]) != 2 or value.shape[cache.axis].constant is not None:
        return
    added = result.values[result.sources[position][1]].shape
    starts = [result.values.get(start) for start in result.sources[cache.read]]
    length = value.shape[cache.axis]
    if any(result.size_origins[symbol][0] == cache.read for symbol in length.symbols):
        length = result.new_size(port, cache.axis)
    if all(start and start.shape[cache.axis] is ZERO for start in starts) and (cache.gather is None or cache.axis > 0):
        length = lengths.setdefault(added[cache.axis], length)
    shape = [extent if extent.constant is not None else new for extent, new in zip(value.shape, added, strict=True)]
    shape[cache.axis] = length
    result.values[port] = Value.named(value.writer, value.name, value.element, shape)


def _visit(result: Survey, writer: Writer, node: Node, sources: list[PortKey]) -> tuple[Role, list[Value]]:
    if node.get_type_name() == "Constant":
        return Role.CONSTANT, [_constant(writer, node)]
    entry_for(node)
    if any(key.startswith("memory_type") for value in node.input_values() for key in value.get_rt_info()):
        raise Refusal("it reads an image or a video surface, which the plugin converts in its own way")
    inputs = [result.values[port] for port in sources]
    ratios = [result.ratios.get(port) for port in sources]
    behind = [result.values[port] for port in result.sources[sources[0][0]] if port in result.values]
    if (folded := fold(node, inputs) or rounded(node, ratios[0]) or element_of_range(node, inputs, behind)) is not None:
        elements = [element_of(output.get_element_type()) for output in node.outputs()]
        return Role.HOST, [known_value(writer, *pair) for pair in zip(folded, elements, strict=True)]
    if result.states and takes_new_tokens(node, inputs, result.is_size_of_an_input):
        result.token_slices.add(len(result.roles))
    outputs = result.converted(len(result.roles), inputs)
    if (found := ratios_of(node, inputs, ratios)) is not None:
        result.ratios[len(result.roles), 0] = found
    if node.get_type_name() == "ShapeOf":
        return Role.HOST, outputs
    ports = [(len(result.roles), n) for n in range(len(outputs))]
    outputs = [
        Value.named(writer, "%result", v.element, result.simple_shape(p, v.shape))
        for p, v in zip(ports, outputs, strict=True)
    ]
    is_constant = all(
        result.roles[port[0]] is Role.CONSTANT or (value.known is not None and value.known.dtype != object)
        for port, value in zip(sources, inputs, strict=True)
    )
    return Role.CONSTANT if is_constant else Role.COMPUTES, outputs


def _constant(writer: Writer, node: ov.op.Constant) -> Value:
    element, shape = element_of(node.get_element_type()), tuple(node.get_output_shape(0))
    is_small = np.prod(shape) <= MOST_KNOWN_ELEMENTS and not element.is_only_for_weights
    known = numbers_in(np.array(node.get_data()), element).reshape(shape) if is_small else None
    return Value(writer, element, tuple(map(expr, shape)), lambda: "%constant", known)


def _declare_outputs(result: Survey, writer: Writer, position: int, shape_rule: ShapeRule) -> None:
    """Gives each dynamic dimension of a native node's outputs a new symbol, unless `shape_rule` knows it."""
    node, sources = result.nodes[position], result.sources[position]
    is_known = all(port in result.values for port in sources)
    ruled = shape_rule(node, [result.values[port].shape for port in sources]) if is_known else None
    for n, output in enumerate(node.outputs()):
        declared = output.get_partial_shape()
        try:
            element = element_of(output.get_element_type())
        except Refusal:
            continue
        if ruled is not None:
            shape = result.simple_shape((position, n), ruled[n])
        elif declared.rank.is_static:
            shape = [
                expr(d.get_length()) if d.is_static else result.new_size((position, n), axis)
                for axis, d in enumerate(declared)
            ]
        else:
            continue
        result.values[position, n] = Value.named(writer, "%native", element, shape)
