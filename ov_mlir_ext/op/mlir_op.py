"""The custom operation."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import openvino as ov
import pyopencl as cl

from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import CompileError, InputError
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.op.devices import device_for
from ov_mlir_ext.op.evaluate import Evaluator, Tensor
from ov_mlir_ext.op.lifetime import ReleasableOp, sweep
from ov_mlir_ext.op.ports import infer_shapes, output_type, ports_around_caches, storage_type
from ov_mlir_ext.runtime.device import Device

_making_evaluator = threading.Lock()


class Runs(Protocol):
    device: Device

    def run(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None: ...


class MLIROp(ReleasableOp):
    """An MLIR function as a node. `transform` makes these; pass the class to `Core.add_extension` to read them back.

    `evaluate` takes host tensors, or remote tensors of the op's context, and returns once the results are written.
    """

    _keeper: ClassVar[Callable[[MLIROp, Device], Runs]]  # runs an op that keeps caches. The package sets it on import.

    def __init__(
        self,
        inputs: Sequence[ov.Output] | None = None,
        *,
        _function: StoredFunction | None = None,
        _device: Device | None = None,
    ) -> None:
        self._function, self._device = _function, _device
        self._evaluator: Runs | None = None
        super().__init__(inputs)

    @property
    def _stored(self) -> StoredFunction:
        if self._function is None:
            raise CompileError("this MLIROp holds no MLIR: `transform` and `read_model` make ones that do")
        return self._function

    def get_type_info(self) -> ov.DiscreteTypeInfo:
        """The version is our own, since a source build of OpenVINO may have an internal op of this name."""
        return ov.DiscreteTypeInfo("MLIROp", "ov_mlir_ext")

    def visit_attributes(self, visitor: ov.AttributeVisitor) -> bool:
        before = (
            self._function.to_attributes()
            if self._function
            else dict.fromkeys(["format_version", "mlir", "options"], "")
        )
        attributes = dict(before)
        visitor.on_attributes(attributes)  # a reader writes into the dict
        if attributes != before:
            self._function, self._evaluator = StoredFunction.from_attributes(attributes), None
        return True

    def validate_and_infer_types(self) -> None:
        interface = self._stored.interface
        if self._stored.kept:
            interface = ports_around_caches(
                interface, self._stored.kept, [p.get_partial_shape() for p in self.inputs()]
            )
        shapes = infer_shapes(interface, [port.get_partial_shape() for port in self.inputs()])
        types = [port.get_element_type() for port in self.inputs()]
        for n, (port, type_) in enumerate(zip(interface.inputs, types, strict=True)):
            storage_type(port, type_, f"{interface.name}: input {n}")
        self._evaluator = None
        self.set_output_size(len(shapes))
        for n, (port, shape) in enumerate(zip(interface.outputs, shapes, strict=True)):
            self.set_output_type(n, output_type(port, types), shape)

    def clone_with_new_inputs(self, new_inputs: Sequence[ov.Output]) -> MLIROp:
        return type(self)(new_inputs, _function=self._function, _device=self._device)

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *_: Any) -> bool:
        self._evaluator_for([*outputs, *inputs]).run(list(outputs), list(inputs))
        return True

    def enqueue(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], wait_for: Sequence[cl.Event] = ()
    ) -> cl.Event:
        """As `evaluate` on remote tensors, but it starts after `wait_for`, and returns its last event at once."""
        evaluator = self._evaluator_for([*outputs, *inputs])
        if not isinstance(evaluator, Evaluator):
            raise InputError("an op that keeps KV caches takes only host tensors, through `evaluate`")
        return evaluator.enqueue(list(outputs), list(inputs), wait_for)

    def _evaluator_for(self, tensors: Sequence[Tensor]) -> Runs:
        device, evaluator = self._device or device_for(tensors), self._evaluator
        if evaluator is None or evaluator.device is not device:
            settings.apply_debug_switch()
            sweep()  # under a stock Core, this is our only chance to free an earlier model's device memory
            with _making_evaluator:  # streams that start together would each upload the weights
                if self._evaluator is None or self._evaluator.device is not device:
                    keeps = self._stored.kept is not None
                    self._evaluator = MLIROp._keeper(self, device) if keeps else Evaluator(self, self._stored, device)
                evaluator = self._evaluator
        return evaluator


def mlir_ops(model: ov.Model) -> list[MLIROp]:
    return [node for node in model.get_ordered_ops() if isinstance(node, MLIROp)]
