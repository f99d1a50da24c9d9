"""Gives an `atan2` that an exporter has written out its value at the origin.

ONNX has no such op, so PyTorch writes `atan(y / x)`, and adds π where `x < 0`. That is NaN where both are 0, and for
the phase of a spectrum's empty bin, only the rounding of the Fourier transform decides whether they are.
"""

from __future__ import annotations

import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.patterns.spec import Pattern, take_every_op


def with_whole_angles(model: ov.Model, patterns: list[Pattern]) -> ov.Model:
    """A copy in which each is 0 there, if it has any and the patterns take every op. Otherwise the model itself."""
    if not take_every_op(patterns) or not any(map(_is_slope, model.get_ops())):
        return model
    result = model.clone()
    for divide in filter(_is_slope, result.get_ops()):
        (y, x), (zero, one) = divide.input_values(), (ops.constant(n, divide.get_element_type()) for n in (0, 1))
        is_origin = ops.logical_and(ops.equal(y, zero), ops.equal(x, zero))
        divide.input(1).replace_source_output(ops.select(is_origin, one, x).output(0))
    return result


def _is_slope(node: ov.Node) -> bool:
    def readers(value: ov.Output) -> set[str]:
        return {port.get_node().get_type_name() for port in value.get_target_inputs()}

    return (
        node.get_type_name() == "Divide"
        and readers(node.output(0)) == {"Atan"}
        and "Less" in readers(node.input_value(1))
    )
