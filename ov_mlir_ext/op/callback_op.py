"""An op for the CPU plugin that stands for a whole model, and calls a function of ours with its tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.op.lifetime import ReleasableOp
from ov_mlir_ext.program.tensor_type import Dims


@dataclass(frozen=True)
class Callback:
    """What the op gives, and how.

    `evaluate` takes the outputs and the inputs. If `shape_for` can tell a single result's shape from the inputs, the
    plugin lends the memory that the result ends in. Otherwise it copies each result once more.
    """

    results: Sequence[tuple[ov.Type, ov.PartialShape]]
    evaluate: Callable[[Sequence[ov.Tensor], Sequence[ov.Tensor]], None]
    shape_for: Callable[[Sequence[ov.Output]], Dims | None] = lambda _: None


def hosted_type(type_: ov.Type) -> ov.Type:
    """The type in which the op gives a result, since the plugin would change any other."""
    return ov.Type.f32 if type_.is_real() else ov.Type.i32


def restored(value: ov.Output, type_: ov.Type) -> ov.Output:
    """One of the op's results in the model's type."""
    if type_ == ov.Type.boolean:  # the CPU plugin reconnects a Convert to boolean to the op's first output
        return ops.not_equal(value, ops.constant(0, ov.Type.i32)).output(0)
    return value if value.get_element_type() == type_ else ops.convert(value, type_).output(0)


class CallbackOp(ReleasableOp):
    def __init__(self, inputs: Sequence[ov.Output], callback: Callback) -> None:
        self._callback = callback
        self._stand_in: tuple[Dims | None, ov.Node] | None = None
        super().__init__(inputs)

    def get_type_info(self) -> ov.DiscreteTypeInfo:
        return ov.DiscreteTypeInfo("MLIROp", "ov_mlir_ext_resident")

    def validate_and_infer_types(self) -> None:
        self.set_output_size(len(self._callback.results))
        for n, (type_, shape) in enumerate(self._callback.results):
            self.set_output_type(n, type_, shape)

    def visit_attributes(self, visitor: ov.AttributeVisitor) -> bool:
        return True

    def clone_with_new_inputs(self, new_inputs: Sequence[ov.Output]) -> ov.Node:
        """A copy of the op, or a node with its shapes if only those are wanted."""
        if not self.is_asked_for_shapes(new_inputs):
            return CallbackOp(new_inputs, self._callback)
        if (shape := self._callback.shape_for(new_inputs)) is None:
            return self
        if (stand_in := self._stand_in) is None or stand_in[0] != shape:
            stand_in = self._stand_in = (
                shape,
                ov.op.Parameter(self.get_output_element_type(0), ov.PartialShape([*shape])),
            )
        return stand_in[1]

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: Sequence[ov.Tensor], inputs: Sequence[ov.Tensor], *_: Any) -> bool:
        self._callback.evaluate(outputs, inputs)
        return True
