"""The real compiled model under ours. OpenVINO's classes can be subclassed, but only around an object of a plugin.

It is the CPU plugin with one op between the model's ports. That gives us the ports, and serves code that goes round
our methods, such as a request that was made in C++.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.engine.spec import ModelSpec
from ov_mlir_ext.op.lifetime import ReleasableOp
from ov_mlir_ext.op.ports import declared_type, partial_shape

Evaluate = Callable[[Sequence[ov.Tensor], Sequence[ov.Tensor]], None]

_STOCK_COMPILE, _STOCK_IMPORT = ov.Core.compile_model, ov.Core.import_model
_CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "CACHE_DIR": "", "NUM_STREAMS": "1", "PERF_COUNT": False}


class _WholeModelOp(ReleasableOp):
    """The one op of the base model. Its results are f32 or i32, since the plugin would change other types."""

    def __init__(self, inputs: Sequence[ov.Output], spec: ModelSpec, evaluate: Evaluate) -> None:
        self._spec, self._evaluate = spec, evaluate
        super().__init__(inputs)

    def get_type_info(self) -> ov.DiscreteTypeInfo:
        return ov.DiscreteTypeInfo("MLIROp", "ov_mlir_ext_resident")

    def validate_and_infer_types(self) -> None:
        self.set_output_size(len(self._spec.outputs))
        for n, port in enumerate(self._spec.outputs):
            self.set_output_type(n, ov.Type.f32 if port.type.dtype.is_float else ov.Type.i32, partial_shape(port.type))

    def visit_attributes(self, visitor: ov.AttributeVisitor) -> bool:
        return True

    def clone_with_new_inputs(self, new_inputs: Sequence[ov.Output]) -> _WholeModelOp:
        return _WholeModelOp(new_inputs, self._spec, self._evaluate)

    def has_evaluate(self) -> bool:
        return True

    def evaluate(self, outputs: Sequence[ov.Tensor], inputs: Sequence[ov.Tensor], *_: Any) -> bool:
        self._evaluate(list(outputs), list(inputs))
        return True


def compile_base(core: ov.Core, spec: ModelSpec, evaluate: Evaluate) -> ov.CompiledModel:
    parameters = [ops.parameter(partial_shape(port.type), declared_type(port.type)) for port in spec.inputs]
    op = _WholeModelOp([parameter.output(0) for parameter in parameters], spec, evaluate)
    op.set_friendly_name(spec.step.signature.name)
    results = []
    for value, port in zip(op.outputs(), spec.outputs, strict=True):
        is_boolean, type_ = port.type.name == "boolean", declared_type(port.type)
        # The CPU plugin reconnects a Convert to boolean to the op's first output.
        results.append(
            ops.result(ops.not_equal(value, ops.constant(0, ov.Type.i32)) if is_boolean else ops.convert(value, type_))
        )
    for node, port in zip([*parameters, *results], [*spec.inputs, *spec.outputs], strict=True):
        node.set_friendly_name(port.node_name)
        node.output(0).get_tensor().set_names(set(port.names))
        node.set_layout(ov.Layout(port.layout))
        for key, value in port.rt_info.items():
            node.output(0).set_rt_info(value, key)
    return compile_for_host(core, ov.Model(results, parameters, spec.name))


def compile_for_host(core: ov.Core, model: ov.Model) -> ov.CompiledModel:
    return _STOCK_COMPILE(core, model, "CPU", _CONFIG)


def import_for_host(core: ov.Core, exported: bytes) -> ov.CompiledModel:
    return _STOCK_IMPORT(core, exported, "CPU", _CONFIG)
