"""Turns the f64 inside a model into f32, as every plugin does. Flux computes its rotary tables in f64."""

from __future__ import annotations

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.patterns.spec import Pattern, take_every_op

_TYPE_ATTRIBUTES = {"Convert": "destination_type", "Range": "output_type"}


def _makes_doubles(node: ov.Node) -> bool:
    return any(port.get_element_type() == ov.Type.f64 for port in node.outputs())


def without_inner_doubles(model: ov.Model, patterns: list[Pattern]) -> ov.Model:
    """A copy with f32 for f64, if the patterns take every op and f64 comes only from constants, Converts and Ranges.

    Otherwise it is the model itself.
    """
    doubles = [node for node in model.get_ops() if _makes_doubles(node)] if take_every_op(patterns) else []
    makers = (n for n in doubles if not any(port.get_element_type() == ov.Type.f64 for port in n.inputs()))
    is_at_an_edge = any(node.get_type_name() in ("Result", "ReadValue", "Assign") for node in doubles)
    if not doubles or is_at_an_edge or any(n.get_type_name() not in ("Constant", *_TYPE_ATTRIBUTES) for n in makers):
        return model
    result = model.clone()
    for node in filter(_makes_doubles, result.get_ops()):
        if node.get_type_name() == "Constant":
            node.output(0).replace(ops.constant(node.get_data().astype(np.float32)).output(0))
        elif (name := _TYPE_ATTRIBUTES.get(node.get_type_name())) in node.get_attributes():
            node.set_attribute(name, "f32")
    try:
        result.validate_nodes_and_infer_types()
    except RuntimeError:  # some op insists on f64
        return model
    return result
