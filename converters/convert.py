"""Converts one node, with the checks that every op shares."""

from __future__ import annotations

from collections.abc import Sequence

from openvino import Node

from ov_mlir_ext.converters.elements import element_of, type_name
from ov_mlir_ext.converters.refusal import Refusal
from ov_mlir_ext.converters.registry import LOOPS, REGISTRY, Entry
from ov_mlir_ext.converters.states import POOL_PORTS
from ov_mlir_ext.converters.writing.linalg import require_shape
from ov_mlir_ext.converters.writing.values import Value
from ov_mlir_ext.program.symbolic import Expr, expr


def entry_for(node: Node) -> Entry:
    """The registry's entry, if the node's ports are of a kind that it covers."""
    entry, version = REGISTRY.get(node.get_type_name()), str(node.get_type_info().version_id)
    if entry is None or not (entry.has_pools or version.startswith(("opset", "ie_internal_opset"))):
        raise Refusal(f"{node.get_type_name()} has no converter")
    if entry.has_pools and any(node.input_value(n).get_node().get_type_name() != "ReadValue" for n in POOL_PORTS):
        raise Refusal("its caches belong to the caller")
    for port in [*node.inputs(), *node.outputs()]:
        element_of(port.get_element_type())
        if port.get_partial_shape().rank.is_dynamic:
            raise Refusal("one of its tensors has a dynamic rank")
    data = node.output(0) if entry.name in LOOPS else node.input(1 if entry.name == "Select" else 0)
    data_type = type_name(data.get_element_type())
    if data_type not in entry.types:
        raise Refusal(f"{entry.name} isn't supported for {data_type}")
    for source in node.input_values():
        element = element_of(source.get_element_type())
        if element.is_only_for_weights and source.get_node().get_type_name() != "Constant":
            raise Refusal(f"it reads a tensor of {element.name} that isn't a constant")
        if element.is_only_for_weights and entry.name != "Convert":
            raise Refusal(f"{entry.name} isn't supported for {element.name}")
    return entry


def convert_node(node: Node, inputs: Sequence[Value]) -> list[Value]:
    """Converts a node that `entry_for` accepts, and returns its outputs, and then any pools that it has written."""
    results = REGISTRY[node.get_type_name()].convert(node, *inputs)
    results = results if isinstance(results, list) else [results]
    count = node.get_output_size()
    outputs = [
        with_static_sizes(result, [expr(d.get_length()) if d.is_static else None for d in output.get_partial_shape()])
        for result, output in zip(results[:count], node.outputs(), strict=True)
    ]
    return outputs + results[count:]


def with_static_sizes(value: Value, sizes: Sequence[Expr | None]) -> Value:
    """The value, with the sizes that another analysis knows to be constant."""
    if len(sizes) != value.rank:
        raise Refusal("the rank of its result depends on a dynamic dimension")
    shape = [
        size if size and size.constant is not None else actual for actual, size in zip(value.shape, sizes, strict=True)
    ]
    return require_shape(value, shape, "a tensor doesn't have the size that the model declares")
