"""Puts a Softmax back together where it is spelled out, as torch.compile's back end spells it.

    e = exp(x - max(x)); e / sum(e)    becomes    Softmax(x)

Attention around it can then be found.
"""

from __future__ import annotations

import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.patterns.spec import Pattern


def with_whole_softmaxes(model: ov.Model, patterns: list[Pattern]) -> ov.Model:
    """A copy with a Softmax for each one that was written out, if the patterns would take its attention.

    Otherwise it is the model itself.
    """
    is_wanted = any(not pattern.ops or pattern.takes_written_out_attention for pattern in patterns)
    if not is_wanted or not any(map(_as_softmax, model.get_ops())):
        return model
    result = model.clone()
    for node in result.get_ordered_ops():
        if found := _as_softmax(node):
            ov.utils.replace_node(node, ops.softmax(*found, name=node.get_friendly_name()))
    return result


def _as_softmax(node: ov.Node) -> tuple[ov.Output, int] | None:
    """The input and the axis, if the node ends a softmax that was written out."""
    if node.get_type_name() != "Divide" or (sums := _reduction(node, "ReduceSum")) is None:
        return None
    powers = node.input_value(0).get_node()
    shifted = powers.input_value(0).get_node() if powers.get_type_name() == "Exp" else powers
    if shifted is powers or shifted.get_type_name() != "Subtract" or _reduction(shifted, "ReduceMax") != sums:
        return None
    return shifted.input_value(0), sums


def _reduction(node: ov.Node, type_name: str) -> int | None:
    """The axis, if the node's second operand reduces its first along one."""
    reduced = node.input_value(1).get_node()
    if reduced.get_type_name() != type_name or reduced.input_value(0) != node.input_value(0):
        return None
    axes, rank = reduced.input_value(1).get_node(), node.get_output_partial_shape(0).rank
    if axes.get_type_name() != "Constant" or axes.get_data().size != 1 or rank.is_dynamic:
        return None
    return int(axes.get_data().item() % rank.get_length()) if reduced.get_attributes()["keep_dims"] else None
