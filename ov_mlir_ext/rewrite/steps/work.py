"""Tells the nodes whose work belongs on the GPU from the light ones, which may run wherever their inputs are."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import openvino as ov

from ov_mlir_ext.converters.registry import LOOPS
from ov_mlir_ext.converters.survey import Role, Survey

STATE_OPS = ("ReadValue", "Assign")
# Parts of the ops' names. The paged ops also write to their inputs, which would be our copies.
_HEAVY = ("MatMul", "Convolution", "Attention", "Einsum", "LSTM", "GRU", "RNN", "ROIAlign", "DeltaNet", "SSM", "Paged")
_BULKY = ("Pool", "Interpolate", "GridSample", "DFT", "STFT", *LOOPS)


def bodies_of(node: ov.Node) -> list[ov.Model]:
    if node.get_type_name() == "If":
        return [node.get_then_body(), node.get_else_body()]
    return [node.get_function()] if node.get_type_name() in LOOPS else []


def is_heavy(node: ov.Node) -> bool:
    inner = (own for body in bodies_of(node) for own in body.get_ops())
    return any(part in node.get_type_name() for part in _HEAVY) or any(map(is_heavy, inner))


def suits_the_device(node: ov.Node) -> bool:
    """Whether it is worth a step on the device, if it converts."""
    return is_heavy(node) or any(part in node.get_type_name() for part in _BULKY)


def fixed_nodes(found: Survey) -> set[int]:
    """The nodes whose values are the same in every call. Each step that needs one takes a copy."""

    def is_fixed(position: int, node: ov.Node) -> bool:
        if found.roles[position] is not Role.HOST:
            return found.roles[position] is Role.CONSTANT or node.get_type_name() == "Constant"
        known = (found.values[position, n].known for n in range(node.get_output_size()))
        return all(array is not None and array.dtype != object for array in known)

    return {position for position, node in enumerate(found.nodes) if is_fixed(position, node)}


def refused_nodes(found: Survey) -> dict[int, str]:
    """The nodes with work to do that don't convert, and the reasons."""
    idle = ("Parameter", "Result", "Constant", *STATE_OPS)
    return {n: reason for n, reason in found.refusals.items() if found.nodes[n].get_type_name() not in idle}


def reached(
    starts: Collection[int], links: Iterable[tuple[int, Sequence[int]]], walls: Collection[int] = ()
) -> set[int]:
    """The `starts`, and the nodes that a path through no wall links to them. Each node must come after its links."""
    found = set(starts)
    for position, others in links:
        if position not in walls and not found.isdisjoint(others):
            found.add(position)
    return found
