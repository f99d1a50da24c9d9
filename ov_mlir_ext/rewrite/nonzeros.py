"""Writes NonZero as a stream compaction, of which only the last Slice has a size that depends on the data.

A resident model needs that, and so does the GPU plugin on NVIDIA's driver, since its own kernel uses sub-groups.
"""

from __future__ import annotations

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.rewrite.replacing import replace_output

_ZERO, _ONE, _MINUS_ONE = (np.array([n], np.int32) for n in (0, 1, -1))


def _nonzeros(model: ov.Model) -> list[ov.Node]:
    found = (node for node in model.get_ops() if node.get_type_name() == "NonZero")
    return [node for node in found if node.get_input_partial_shape(0).rank.min_length > 0]


def without_nonzeros(model: ov.Model) -> ov.Model:
    """A copy in which each NonZero is written out, or the model itself if it has none."""
    result = model.clone() if _nonzeros(model) else model
    for node in _nonzeros(result):
        coordinates = first_columns(*compacted_nonzeros(node.input_value(0)))
        coordinates.set_friendly_name(node.get_friendly_name())
        replace_output(node.output(0), coordinates.output(0))
    return result


def compacted_nonzeros(x: ov.Output) -> tuple[ov.Node, ov.Node]:
    """The coordinates of all elements, with those of the nonzero ones first, and the number of these."""
    is_set = ops.reshape(ops.not_equal(x, ops.convert(_ZERO, x.get_element_type())), _MINUS_ONE, False)
    ones = ops.convert(is_set, np.int32)
    numbers = ops.cum_sum(ops.broadcast(_ONE, ops.shape_of(is_set, "i32")), 0) - _ONE
    # The zeros go behind the others, so that each place is written once.
    count, earlier = ops.reduce_sum(ones, _ZERO, True), ops.cum_sum(ones, 0) - ones
    places = ops.select(is_set, earlier, count + numbers - earlier)
    rest, coordinates = ops.scatter_elements_update(numbers, places, numbers, 0), list[ov.Node]()
    for axis in reversed(range(len(x.get_partial_shape()))):
        size = ops.gather(ops.shape_of(x, "i32"), np.array([axis]), 0)
        coordinates.insert(0, ops.unsqueeze(ops.mod(rest, size), 0))
        rest = ops.divide(rest, size)
    return ops.concat(coordinates, 0), count


def first_columns(coordinates: ov.Node, count: ov.Node) -> ov.Node:
    return ops.slice(coordinates, _ZERO, ops.convert(count, np.int32), _ONE, _ONE)
