"""The real compiled model under ours. OpenVINO's classes can be subclassed, but only around an object of a plugin.

It is the CPU plugin with one op between the model's ports. That gives us the ports, and serves code that goes round
our methods, such as a request that was made in C++.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.engine.steps.outline import Outline
from ov_mlir_ext.op.callback_op import Callback, CallbackOp, hosted_type, restored
from ov_mlir_ext.op.ports import declared_type, partial_shape

Evaluate = Callable[[Sequence[ov.Tensor], Sequence[ov.Tensor]], None]

_STOCK_COMPILE, _STOCK_IMPORT = ov.Core.compile_model, ov.Core.import_model
_CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "CACHE_DIR": "", "NUM_STREAMS": "1", "PERF_COUNT": False}
_CONFIG["ENABLE_CPU_PINNING"] = False  # each call would move the caller's thread to the plugin's core


def compile_base(core: ov.Core, outline: Outline, evaluate: Evaluate) -> ov.CompiledModel:
    parameters = [ops.parameter(partial_shape(port.type), declared_type(port.type)) for port in outline.inputs]
    types = [declared_type(port.type) for port in outline.outputs]
    ports = [(hosted_type(type_), partial_shape(port.type)) for type_, port in zip(types, outline.outputs, strict=True)]
    op = CallbackOp([parameter.output(0) for parameter in parameters], Callback(ports, evaluate))
    op.set_friendly_name(outline.pattern)
    results = [ops.result(restored(*pair)) for pair in zip(op.outputs(), types, strict=True)]
    for node, port in zip([*parameters, *results], [*outline.inputs, *outline.outputs], strict=True):
        node.set_friendly_name(port.node_name)
        node.output(0).get_tensor().set_names(set(port.names))
        node.set_layout(ov.Layout(port.layout))
        for key, value in port.rt_info.items():
            node.output(0).set_rt_info(value, key)
    return compile_for_host(core, ov.Model(results, parameters, outline.name))


def compile_for_host(core: ov.Core, model: ov.Model) -> ov.CompiledModel:
    return _STOCK_COMPILE(core, model, "CPU", _CONFIG)


def import_for_host(core: ov.Core, exported: bytes) -> ov.CompiledModel:
    return _STOCK_IMPORT(core, exported, "CPU", _CONFIG)
