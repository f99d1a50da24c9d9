"""What comes after a tensor in the model, as far as it decides how the plugin will treat a layer's output."""

from __future__ import annotations

import openvino as ov

from ov_mlir_ext.converters.survey import PortKey, Role, Survey

_ALWAYS_LAUNCH = {"MLIROp", "MatMul", "Convolution", "GroupConvolution", "Softmax", "MVN", "Assign"}


def natively_read(survey: Survey) -> set[PortKey]:
    """The tensors that a native kernel reads, directly or through Converts, which the plugin may remove."""
    found: set[PortKey] = set()
    for position, node in reversed(list(enumerate(survey.nodes))):
        type_ = node.get_type_name()
        if (position, 0) in found if type_ == "Convert" else type_ not in ("Result", "MLIROp"):
            found.update(survey.sources[position])
    return found


def _surely_launches(node: ov.Node) -> bool:
    """Whether the plugin has a kernel run for this node.

    A reduction may become a Reshape, but not if it removes a dynamic axis.
    """
    type_ = node.get_type_name()
    if type_.startswith("Reduce"):
        return bool(node.get_input_partial_shape(0).is_dynamic and node.get_output_partial_shape(0).is_static)
    return type_ in _ALWAYS_LAUNCH


def may_come_last(survey: Survey) -> set[PortKey]:
    """The tensors whose producer may end up right before one of the model's outputs.

    The plugin removes nodes that change nothing, and moves elementwise ones above a Reshape. So a node with a single
    data input hides nothing, unless it is sure to launch a kernel where it stands.
    """
    found: set[PortKey] = set()
    for position, node in reversed(list(enumerate(survey.nodes))):
        type_, outputs = node.get_type_name(), ((position, n) for n in range(node.get_output_size()))
        data = {port for port in survey.sources[position] if survey.roles[port[0]] not in (Role.CONSTANT, Role.HOST)}
        if type_ == "Result" or (len(data) == 1 and not _surely_launches(node) and not found.isdisjoint(outputs)):
            found |= data
    return found
