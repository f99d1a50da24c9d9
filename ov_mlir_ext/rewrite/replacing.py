"""Puts one tensor in another's place, so that the model's users see no difference in its type, names or notes."""

from __future__ import annotations

import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.rewrite.rt_info import plain_rt_info


def replace_output(old: ov.Output, new: ov.Output) -> None:
    if new.get_element_type() != old.get_element_type():
        converted = ops.convert(new, old.get_element_type())
        converted.set_friendly_name(f"{new.get_node().get_friendly_name()}/convert{new.get_index()}")
        new = converted.output(0)
    names, notes = old.get_names(), plain_rt_info(old)
    old.replace(new)
    new.add_names(names)
    for key, value in notes.items():
        new.set_rt_info(value, key)
