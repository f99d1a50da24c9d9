"""Cuts off a model's tail: the light work from a data-dependent op on, such as a detector's non-maximum suppression.

The head can then be resident, while the CPU plugin runs the tail.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import openvino as ov
import openvino.opset13 as ops

_DATA_DEPENDENT = {"NonZero", "Unique", "If", "Loop", "CTCGreedyDecoder", "CTCGreedyDecoderSeqLen"}
_DATA_DEPENDENT |= {"NonMaxSuppression", "NMSRotated", "MatrixNms", "MulticlassNms", "DetectionOutput"}
_HEAVY = ("MatMul", "Convolution", "Attention", "Einsum", "LSTM", "GRU", "RNN", "TensorIterator")  # parts of names


@dataclass(frozen=True)
class HeadAndTail:
    """A model in two parts. The head's first outputs are the tail's inputs.

    `places` has each of the model's outputs, as a number among the head's outputs and then the tail's.
    """

    head: ov.Model
    tail: ov.Model
    places: tuple[int, ...]
    cause: str  # the type of the op that starts the tail


def split_off_tail(model: ov.Model) -> HeadAndTail | None:
    """The model's head and tail.

    None if it has no tail, has states, or has work in its tail that belongs on the GPU.
    """
    if model.get_sinks() or _DATA_DEPENDENT.isdisjoint(node.get_type_name() for node in model.get_ops()):
        return None
    model = model.clone()
    varying, late = {node.get_instance_id() for node in model.get_parameters()}, dict[int, ov.Node]()
    for node in model.get_ordered_ops():
        sources = {value.get_node().get_instance_id() for value in node.input_values()}
        if not varying.isdisjoint(sources):
            varying.add(node.get_instance_id())
            if node.get_type_name() in _DATA_DEPENDENT or not late.keys().isdisjoint(sources):
                late[node.get_instance_id()] = node
    if not late or any(part in type_ for type_ in _types_in([*late.values()]) for part in _HEAVY):
        return None
    results = model.get_results()
    early, ends = ([r for r in results if (r.get_instance_id() in late) is side] for side in (False, True))
    cuts = _cut([*late.values()], varying - late.keys())
    handed = [ops.result(value) for value, _ in cuts]
    head = ov.Model([*handed, *early], model.get_parameters(), model.get_friendly_name())
    order = [result.get_instance_id() for result in (*handed, *early, *ends)]
    places = tuple(order.index(result.get_instance_id()) for result in results)
    tail = ov.Model(ends, [parameter for _, parameter in cuts])
    return HeadAndTail(head, tail, places, next(iter(late.values())).get_type_name())


def _types_in(nodes: Sequence[ov.Node]) -> Iterator[str]:
    for node in nodes:
        yield (type_ := node.get_type_name())
        if type_ == "If":
            yield from _types_in([*node.get_then_body().get_ops(), *node.get_else_body().get_ops()])
        elif type_ == "Loop":
            yield from _types_in(node.get_function().get_ops())


def _cut(late: Sequence[ov.Node], early: set[int]) -> list[tuple[ov.Output, ov.op.Parameter]]:
    """Makes the late nodes read new parameters in place of the early nodes' results."""
    cuts: dict[tuple[int, int], tuple[ov.Output, ov.op.Parameter]] = {}
    for port in (port for node in late for port in node.inputs()):
        value = port.get_source_output()
        if (key := (value.get_node().get_instance_id(), value.get_index()))[0] in early:
            if key not in cuts:
                cuts[key] = value, ops.parameter(value.get_partial_shape(), value.get_element_type())
            port.replace_source_output(cuts[key][1].output(0))
    return list(cuts.values())
