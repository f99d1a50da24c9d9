"""Native nodes that adapt tensors where they enter and leave our custom layers.

The plugin builds a custom layer again for every new shape. So a layer never sees a dynamic tensor's true shape, only a
flat buffer whose capacity rarely changes:

    input [?, 64] ─ Reshape ─ Pad ─▶ [1, 1, 1, capacity] ─ our layers ─▶ Pad (negative) ─ Reshape ─▶ result [?, 64]

A static tensor only needs the Reshapes, which cost no kernel.
"""

from __future__ import annotations

import math

import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.gpu_plugin.capacity import Capacity
from ov_mlir_ext.gpu_plugin.size_layer import integers, without_first
from ov_mlir_ext.gpu_plugin.sizes import OpSizes
from ov_mlir_ext.program.shapes import Shape
from ov_mlir_ext.program.symbolic import ONE, ZERO, Expr, expr, product, select

_ONLY_MOVE = {"Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice", "StridedSlice", "Gather", "Broadcast"}


def flat(value: ov.Output) -> ov.Output:
    """The tensor as one row, which has the same addresses in every layout that the plugin may choose."""
    return ops.reshape(value, integers(1, 1, 1, -1), False).output(0)


def with_true_type(value: ov.Output) -> ov.Output:
    """Makes sure that an i8 or u8 tensor lies in memory as such.

    The plugin's reductions, pools and GEMMs give f32 for 8-bit inputs, whatever the graph says, and later nodes pass
    that on. A Convert names its result's type, but a single one to the same type would be removed.
    """
    producer, type_ = value.get_node(), value.get_element_type()
    while producer.get_type_name() in _ONLY_MOVE:
        producer = producer.input_value(0).get_node()
    if type_ not in (ov.Type.i8, ov.Type.u8) or producer.get_type_name() in ("Parameter", "Constant", "Convert"):
        return value
    return ops.convert(ops.convert(value, ov.Type.i32), type_).output(0)


def positions_of(elements: Expr) -> tuple[Expr, int]:
    """Splits an element count into its dynamic part, such as the number of tokens, and a constant factor."""
    factor = elements.factor if elements.constant is None else 1
    return elements // factor, factor


def room_of(capacity: Capacity | int) -> Expr:
    return expr(capacity) if isinstance(capacity, int) else capacity.room


def padded(sizes: OpSizes, value: ov.Output, shape: Shape) -> ov.Output:
    """Flattens an input and pads it to its capacity. So it is never empty, which a custom layer couldn't take."""
    elements = product(shape)
    if elements.constant is not None:
        return ops.reshape(value, sizes.flat_shape(elements), False).output(0)
    positions, factor = positions_of(elements)
    room = room_of(sizes.room(positions, factor, value.get_element_type().size, is_padded=True)) * factor
    return _pad(sizes, ops.reshape(value, integers(1, -1), False).output(0), (ONE, elements), 1, room)


def padded_along(sizes: OpSizes, value: ov.Output, shape: Shape, axis: int) -> tuple[ov.Output, Expr]:
    """Pads a KV cache along its length, and returns that padded length too.

    Flattening the cache first would make the plugin build a native kernel at every token.
    """
    factor = product([*shape[:axis], *shape[axis + 1 :]]).factor
    room = room_of(sizes.room(shape[axis], factor, value.get_element_type().size, is_padded=True))
    return _pad(sizes, value, shape, axis, room), room


def _pad(sizes: OpSizes, value: ov.Output, shape: Shape, axis: int, room: Expr) -> ov.Output:
    """Pads one axis to `room`.

    The final Reshape names the exact count, so the plugin raises if the input isn't of the size that we inferred.
    """
    extra, count = room - shape[axis], product([*shape[:axis], room, *shape[axis + 1 :]])
    if count.constant is None:
        extra, count = select(sizes.shapes_agree, extra, 1), select(sizes.shapes_agree, count, -1)
    ends = sizes.vector(extra if n == axis else ZERO for n in range(1, len(shape)))
    with_room = ops.pad(value, integers(*[0] * len(shape)), ends, "constant")
    return ops.reshape(with_room, sizes.flat_shape(count), False).output(0)


def cut_to_size(sizes: OpSizes, value: ov.Output, room: Expr, shape: Shape) -> ov.Output:
    """Crops a layer's padded output, and gives it its true shape.

    A negative Pad does the cropping where possible, since a slice would read its limits back from the device in every
    call. If the input shapes failed a check, a dynamic result is empty, and a static one is all NaN, or 0 for integers.
    """
    elements = product(shape)
    static = [extent.constant for extent in shape if extent.constant is not None]
    if len(static) == len(shape) or (len(static) == len(shape) - 1 and elements is not ZERO):
        target = integers(*(-1 if extent.constant is None else extent.constant for extent in shape))
    else:
        target = without_first(sizes.vector(e if e.constant is not None else e * sizes.shapes_agree for e in shape))
    if elements is ZERO:
        return ops.broadcast(_any_scalar(sizes, value.get_element_type()), target).output(0)
    if sizes.shapes_agree is ONE and value.get_partial_shape() == ov.PartialShape(static):
        return value
    row, count = ops.reshape(value, integers(1, -1), False), elements * sizes.shapes_agree
    if room.constant is None:
        value = ops.pad(row, integers(0, 0), sizes.size_layer.crop(room - count), "constant").output(0)
    elif room is not count:  # OpenVINO would infer that a Pad can't make a static tensor smaller
        value = ops.strided_slice(row, integers(0, 0), sizes.vector([count]), integers(1, 1), [1, 1], [1, 0]).output(0)
    if sizes.shapes_agree is not ONE and elements.constant is not None:
        filler = ops.constant(math.nan if value.get_element_type().is_real() else 0, value.get_element_type())
        missing = ops.add(sizes.vector([elements * (1 - sizes.shapes_agree)]), integers(1, 0))
        value = ops.concat([value, ops.broadcast(filler, missing)], 1).output(0)
    return ops.reshape(value, target, False).output(0)


def _any_scalar(sizes: OpSizes, type_: ov.Type) -> ov.Node:
    """A scalar to broadcast into an empty result.

    What follows from shapes alone runs on the host, which lacks u16 and u32.
    """
    if type_ != ov.Type.i32 or not sizes.size_layer.inputs:
        return ops.constant(0, type_)
    return ops.reduce_max(ops.convert(flat(sizes.size_layer.inputs[0]), type_), integers(0, 1, 2, 3))


def fold_empty_outputs(model: ov.Model) -> None:
    """Makes each statically empty output a Constant. The plugin gives one element to an op on empty constants."""
    for result in model.get_results():
        shape, names = result.get_input_partial_shape(0), result.output(0).get_names()
        if shape.is_static and 0 in list(shape.to_shape()):
            empty = ov.op.Constant(result.get_input_element_type(0), shape.to_shape(), [0])
            result.input(0).replace_source_output(empty.output(0))
            result.output(0).set_names(names)


def copied_for_output(sizes: OpSizes, value: ov.Output, shape: Shape) -> ov.Output:
    """Copies a dynamic result that may end the model. The copy is a Pad by zero, which the plugin can't optimise away.

    Without it, a Reshape would come last, and that trips the plugin in two ways. It gives a remote output tensor's
    memory to every input of the Reshape, even the one with the shape. And when two requests in a row have the same
    shape, it leaves the second with the first one's output memory.
    """
    dynamic = [axis for axis, extent in enumerate(shape) if extent.constant is None]
    if not dynamic:
        return value
    nothing = sizes.shapes_agree * (1 - sizes.shapes_agree)
    ends = without_first(sizes.vector(nothing if axis == dynamic[0] else ZERO for axis in range(len(shape))))
    return ops.pad(value, integers(*[0] * len(shape)), ends, "constant").output(0)
