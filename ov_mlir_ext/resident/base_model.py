"""The real compiled model under ours. OpenVINO's classes can be subclassed, but only around an object of a plugin.

It is the CPU plugin with one op between the model's ports. That gives us the ports, and serves code that goes round
our methods, such as a request that was made in C++.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.op.lifetime import ReleasableOp
from ov_mlir_ext.resident.description import Description

Evaluate = Callable[[Sequence[ov.Tensor], Sequence[ov.Tensor]], None]

_STOCK_COMPILE, _STOCK_IMPORT = ov.Core.compile_model, ov.Core.import_model
_CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "CACHE_DIR": "", "NUM_STREAMS": "1", "PERF_COUNT": False}


class _WholeModelOp(ReleasableOp):
    """The plugin would change narrow and wide types around it, so its results are f32 or i32."""

    def __init__(self, inputs: Sequence[ov.Output], description: Description, evaluate: Evaluate) -> None:
        self._description, self._evaluate = description, evaluate
        super().__init__(inputs)

    def get_type_info(self) -> ov.DiscreteTypeInfo:
        return ov.DiscreteTypeInfo("MLIROp", "ov_mlir_ext_resident")

    def validate_and_infer_types(self) -> None:
        self.set_output_size(len(self._description.outputs))
        for n, port in enumerate(self._description.outputs):
            self.set_output_type(n, ov.Type.f32 if port.type.element.is_float else ov.Type.i32, port.type.partial_shape)

    def visit_attributes(self, visitor: ov.AttributeVisitor) -> bool:
        return True

    def clone_with_new_inputs(self, new_inputs: Sequence[ov.Output]) -> _WholeModelOp:
        return _WholeModelOp(new_inputs, self._description, self._evaluate)

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: Sequence[ov.Tensor], inputs: Sequence[ov.Tensor], *_: Any) -> bool:
        self._evaluate(list(outputs), list(inputs))
        return True


def compile_base(core: ov.Core, description: Description, evaluate: Evaluate) -> ov.CompiledModel:
    parameters = [ops.parameter(port.type.partial_shape, port.type.element.ov_type) for port in description.inputs]
    op = _WholeModelOp([parameter.output(0) for parameter in parameters], description, evaluate)
    op.set_friendly_name(description.step.signature.name)
    results = []
    for value, port in zip(op.outputs(), description.outputs, strict=True):
        is_boolean, type_ = port.type.type_name == "boolean", port.type.element.ov_type
        # The CPU plugin reconnects a Convert to boolean to the op's first output.
        results.append(
            ops.result(ops.not_equal(value, ops.constant(0, ov.Type.i32)) if is_boolean else ops.convert(value, type_))
        )
    for node, port in zip([*parameters, *results], [*description.inputs, *description.outputs], strict=True):
        node.set_friendly_name(port.name)
        node.output(0).get_tensor().set_names(set(port.names))
        node.set_layout(ov.Layout(port.layout))
        for key, value in port.rt_info.items():
            node.output(0).set_rt_info(value, key)
    return compile_for_host(core, ov.Model(results, parameters, description.name))


def compile_for_host(core: ov.Core, model: ov.Model) -> ov.CompiledModel:
    return _STOCK_COMPILE(core, model, "CPU", _CONFIG)


def import_for_host(core: ov.Core, exported: bytes) -> ov.CompiledModel:
    return _STOCK_IMPORT(core, exported, "CPU", _CONFIG)
