"""The custom operation."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import openvino as ov
import pyopencl as cl

from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import CompileError
from ov_mlir_ext.engine.spec import ModelSpec
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.op.devices import device_for
from ov_mlir_ext.op.evaluate import CacheEvaluator, Evaluator
from ov_mlir_ext.op.lifetime import ReleasableOp, sweep
from ov_mlir_ext.op.ports import infer_shapes, output_type, ports_around_caches, storage_type
from ov_mlir_ext.op.spec import hosted_types, spec_around_caches, spec_of_node
from ov_mlir_ext.op.tensors import AnyTensor
from ov_mlir_ext.program.program import Interface
from ov_mlir_ext.runtime.device import Device

_making_evaluator = threading.Lock()


class MLIROp(ReleasableOp):
    """An MLIR function as a node. `transform` makes these; pass the class to `Core.add_extension` to read them back.

    `evaluate` takes host tensors, or remote tensors of the op's context, and returns once the results are written.
    An op with a `device` always runs there.
    """

    def __init__(
        self,
        inputs: Sequence[ov.Output] | None = None,
        *,
        function: StoredFunction | None = None,
        device: Device | None = None,
    ) -> None:
        self._function, self.device = function, device
        self._evaluator: Evaluator | CacheEvaluator | None = None
        self._probes: dict[int, MLIROp] = {}  # for shape inference, by thread
        super().__init__(inputs)

    @property
    def function(self) -> StoredFunction:
        """The MLIR and its options, as an IR file stores them."""
        if self._function is None:
            raise CompileError("this MLIROp holds no MLIR: `transform` and `read_model` make ones that do")
        return self._function

    @property
    def interface(self) -> Interface:
        """The function's ports. They are the op's too, unless it `keeps_caches`."""
        return self.function.interface

    @property
    def keeps_caches(self) -> bool:
        return self.function.kept is not None

    def hosted_spec(self, runs_in_f16: bool = False) -> ModelSpec:
        """The op as a model for the engine, with the types that a plugin gives its ports."""
        if self.keeps_caches:
            return spec_around_caches(self.function)
        return spec_of_node(self, self.function, hosted_types(self, self.interface, runs_in_f16))

    def scale_activations(self, scale: float) -> None:
        self._function, self._evaluator = replace(self.function, activation_scale=scale), None

    def get_type_info(self) -> ov.DiscreteTypeInfo:
        """The op's name and version.

        The version is our own, since a source build of OpenVINO may have an internal op of this name.
        """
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
        interface = self.interface
        if kept := self.function.kept:
            interface = ports_around_caches(interface, kept, [port.get_partial_shape() for port in self.inputs()])
        shapes = infer_shapes(interface, [port.get_partial_shape() for port in self.inputs()])
        types = [port.get_element_type() for port in self.inputs()]
        for n, (port, type_) in enumerate(zip(interface.inputs, types, strict=True)):
            storage_type(port, type_, f"{interface.name}: input {n}")
        self._evaluator = None
        self.set_output_size(len(shapes))
        for n, (port, shape) in enumerate(zip(interface.outputs, shapes, strict=True)):
            self.set_output_type(n, output_type(port, types), shape)

    def clone_with_new_inputs(self, new_inputs: Sequence[ov.Output]) -> MLIROp:
        if not self.is_asked_for_shapes(new_inputs):
            return type(self)(new_inputs, function=self._function, device=self.device)
        if (probe := self._probes.get(thread := threading.get_ident())) is None:
            probe = self._probes[thread] = type(self)(new_inputs, function=self._function, device=self.device)
        else:
            probe.set_arguments(list(new_inputs))
        return probe

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: Sequence[AnyTensor], inputs: Sequence[AnyTensor], *_: Any) -> bool:
        self._evaluator_for([*outputs, *inputs]).run(list(outputs), list(inputs))
        return True

    def enqueue(
        self, outputs: Sequence[AnyTensor], inputs: Sequence[AnyTensor], wait_for: Sequence[cl.Event] = ()
    ) -> cl.Event:
        """As `evaluate` on remote tensors, but it starts after `wait_for`, and returns its last event at once."""
        return self._evaluator_for([*outputs, *inputs]).enqueue(list(outputs), list(inputs), wait_for)

    def _evaluator_for(self, tensors: Sequence[AnyTensor]) -> Evaluator | CacheEvaluator:
        device, evaluator = self.device or device_for(tensors), self._evaluator
        if evaluator is None or evaluator.device is not device:
            settings.apply_debug_switch()
            sweep()  # under a stock Core, this is our only chance to free an earlier model's device memory
            with _making_evaluator:  # streams that start together would each upload the weights
                if self._evaluator is None or self._evaluator.device is not device:
                    kind = CacheEvaluator if self.keeps_caches else Evaluator
                    self._evaluator = kind(self, self.function, device)
                evaluator = self._evaluator
        return evaluator


def mlir_ops(model: ov.Model) -> list[MLIROp]:
    return [node for node in model.get_ordered_ops() if isinstance(node, MLIROp)]
