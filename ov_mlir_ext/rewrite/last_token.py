"""Makes a language model compute its logits for the last position alone, which is all that generating needs."""

from __future__ import annotations

import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.base.errors import ConfigError

_AFTER_THE_HEAD = ("Add", "Convert", "Divide", "Multiply", "Tanh")  # a bias, or a soft cap


def with_last_token_only(model: ov.Model) -> ov.Model:
    result = model.clone()
    node = result.get_results()[0].input_value(0).get_node()
    while node.get_type_name() in _AFTER_THE_HEAD and all(map(_is_alike_for_all_positions, node.input_values()[1:])):
        node = node.input_value(0).get_node()
    is_head = node.get_type_name() == "MatMul" and not node.get_attributes()["transpose_a"]
    if (
        not is_head
        or node.get_input_partial_shape(0).rank != ov.Dimension(3)
        or len(node.output(0).get_target_inputs()) != 1
    ):
        raise ConfigError("the model's first output doesn't come from a MatMul of [batch, position, channel]")
    node.input(0).replace_source_output(ops.gather(node.input_value(0), [-1], 1).output(0))
    result.validate_nodes_and_infer_types()
    return result


def _is_alike_for_all_positions(value: ov.Output) -> bool:
    shape = value.get_partial_shape()
    return bool(shape.is_static and all(size == 1 for size in list(shape.to_shape())[:-1]))
