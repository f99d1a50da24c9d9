"""Replaces each MLIROp in a model with the custom layers that run its kernels."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pyopencl as cl

from ov_mlir_ext._dtypes import DType
from ov_mlir_ext._evaluate import constant_inputs
from ov_mlir_ext._matching import PLUMBING
from ov_mlir_ext._op import MLIROp
from ov_mlir_ext._ports import plugin_type, static_shape, storage_type
from ov_mlir_ext._program import NARROW_INDEX_LIMIT, Launch, Port, Program
from ov_mlir_ext._self_check import target_for
from ov_mlir_ext._shapes import SizeValues
from ov_mlir_ext._symbolic import ZERO
from ov_mlir_ext._transform import replace_output, words_constant
from ov_mlir_ext.converters.elements import raw_bytes, type_name
from ov_mlir_ext.gpu_plugin.layer import Layer, OutputRule, identifier, op_class
from ov_mlir_ext.gpu_plugin.sizes import Sizes, integers
from ov_mlir_ext.runtime.device import Bytes, Device
from ov_mlir_ext.runtime.executable import prepare_constants

_LARGE_SIZE = 4096  # for estimating how many elements a work-group writes
_LEAST_GROUPS_A_UNIT = 4  # a few positions in a large batch need more groups than their elements suggest


def lower(model: ov.Model, device: Device, runs_in_f16: bool) -> list[Layer]:
    """Changes `model`, and returns the layers that the plugin must be told about."""
    layers: dict[Layer, None] = {}
    # The plugin pads a static layer's shape to rank 4. It takes that back only in a static graph of plain ops.
    others = [node for node in model.get_ops() if not isinstance(node, MLIROp)]
    keeps_ranks = not model.is_dynamic() and all(node.get_type_name() in (*PLUMBING, "Convert") for node in others)
    for number, op in enumerate(node for node in model.get_ordered_ops() if isinstance(node, MLIROp)):
        lowering = _Lowering(op, f"{identifier(op.get_friendly_name())}_{number}", device, runs_in_f16, keeps_ranks)
        for n, output in enumerate(lowering.run()):
            replace_output(op.output(n), output)
        layers |= dict.fromkeys(lowering.layers)
        op.set_arguments([])  # OpenVINO never frees a Python op, and this one would keep its weights alive
    for node in model.get_ops():
        # A layer may inherit the name of a node that the plugin removes, and that name goes into a C comment.
        if not (name := node.get_friendly_name()).isprintable():
            node.set_friendly_name(repr(name))
    model.validate_nodes_and_infer_types()
    return list(layers)


def _with_constant_results_folded(program: Program) -> Program:
    """The plugin can't build a layer that reads only constants, so such a result is computed with the weights."""
    fixed, folded = set(program.resident), []
    for launch in program.launches:
        if not launch.reads_sizes and fixed.issuperset(launch.inputs):
            fixed.add(launch.output)
            folded.append(launch)
    others = tuple(launch for launch in program.launches if launch.output not in fixed)
    return replace(program, setup=(*program.setup, *folded), launches=others)


class _Lowering:
    def __init__(self, op: MLIROp, name: str, device: Device, runs_in_f16: bool, keeps_ranks: bool) -> None:
        self.exact_ranks = range(1 if keeps_ranks else 4, 5)
        self.op, self.name, self.device, self.layers = op, name, device, list[Layer]()
        interface, self.constants = op._stored.interface, constant_inputs(op)
        self.output_types = [
            ov.Type.f16 if port.dtype.is_float and runs_in_f16 else plugin_type(port) for port in interface.outputs
        ]
        input_types = [
            op.get_input_element_type(n) if n in self.constants or port.packed else plugin_type(port)
            for n, port in enumerate(interface.inputs)
        ]
        stored, written = (
            tuple(storage_type(port, type_, interface.name) for port, type_ in zip(ports, types, strict=True))
            for ports, types in ((interface.inputs, input_types), (interface.outputs, self.output_types))
        )
        self.program = _with_constant_results_folded(
            op._stored.compile(target_for(device), frozenset(self.constants), stored, written)
        )
        self.sizes = Sizes(self.program, op.input_values())
        self.buffers: dict[int, ov.Output] = {}

    def run(self) -> list[ov.Output]:
        for n, data in self._constant_data().items():
            if n in self.program.outputs and data.size:
                type_ = self.output_types[self.program.outputs.index(n)]
                self.buffers[n] = ops.constant(data.view(type_.to_dtype())).output(0)
            else:
                self.buffers[n] = _flat(words_constant(data if data.size else np.zeros(4, np.uint8)).output(0))
        for position, launch in enumerate(self.program.launches):
            self.buffers[launch.output] = self._layer(position, launch)
        return [
            self._result(n, port) for n, port in zip(self.program.outputs, self.program.interface.outputs, strict=True)
        ]

    def _constant_data(self) -> dict[int, Bytes]:
        """What `setup` makes of the weights is computed here, once, and enters the model as constants."""
        program, given = self.program, {n: raw_bytes(constant) for n, constant in self.constants.items()}
        untouched = {n: given[n] for n in sorted(program.resident) if n in given}
        wanted = program.resident | {launch.output for launch in program.setup if launch.output in program.outputs}
        prepared = prepare_constants(program, self.device, given, wanted - untouched.keys())
        for n in sorted(prepared):
            untouched[n] = np.empty(program.byte_size(n, SizeValues({})), np.uint8)
            if untouched[n].size:
                cl.enqueue_copy(self.device.queue, untouched[n], prepared.pop(n))
        return untouched

    def _buffer(self, number: int) -> ov.Output:
        if number not in self.buffers:
            port, elements = self.program.interface.inputs[number], self.program.buffers[number].elements
            value = self.op.input_value(number)
            if not port.packed and value.get_element_type() not in (plugin_type(port), ov.Type.f16):
                value = ops.convert(value, plugin_type(port)).output(0)
            if elements.constant is None:
                # Never empty, as a side effect, which the plugin's custom layers couldn't take.
                extra = ops.subtract(self.sizes.capacity(elements), self.sizes(elements))
                value = ops.pad(ops.reshape(value, integers(-1), False), integers(0), extra, "constant").output(0)
            self.buffers[number] = _flat(value)
        return self.buffers[number]

    def _layer(self, position: int, launch: Launch) -> ov.Output:
        program, kernel, buffer = self.program, launch.kernel, self.program.buffers[launch.output]
        inputs = [self._buffer(n) for n in launch.inputs]
        if launch.groups is ZERO:
            return _flat(integers(0).output(0))
        is_result = launch.output in program.outputs
        type_ = self.output_types[program.outputs.index(launch.output)] if is_result else ov.Type.i32
        rule = OutputRule(
            type_name(type_),
            self.sizes.least_elements(buffer.elements) * (2 if buffer.dtype is DType.I64 else 1),
            elements_an_item=1 if is_result else max(32 // buffer.dtype.bits, 1),
        )
        if launch.reads_sizes:
            inputs.append(self.sizes.tensor(buffer.elements))
            rule = replace(rule, failures=self.sizes.failures)
        elif (
            is_result and not program.interface.checks
        ):  # a Reshape between a layer and a model's output would cost a copy
            shape = static_shape(program.interface.outputs[program.outputs.index(launch.output)])
            rule = replace(rule, exact_shape=shape if len(shape) in self.exact_ranks else None)
        if launch.groups.constant is None:
            large = SizeValues({source.symbol: _LARGE_SIZE for source in program.interface.sizes})
            each = max(large(buffer.elements) // max(large(launch.groups), 1), 1)
            rule = replace(
                rule, elements_a_group=each, least_groups=_LEAST_GROUPS_A_UNIT * self.device.info.compute_units
            )
        retyped = frozenset(n for n, value in enumerate(inputs) if value.get_element_type().is_real())
        is_wide = any((extent.constant or 0) > NARROW_INDEX_LIMIT for extent in program.index_ranges)
        is_dynamic = launch.reads_sizes or any(value.get_partial_shape().is_dynamic for value in inputs)
        layer = Layer(
            kernel, program.interface.name, retyped, launch.groups.constant, is_wide, is_dynamic, launch.reads_sizes
        )
        self.layers.append(layer)
        node = op_class(layer.type_name)(inputs, rule)
        node.set_friendly_name(f"{self.name}_{position}_{kernel.kind}")
        # The plugin retypes what reads a float, but not our output, so it needs a Convert to work on.
        return (
            ops.convert(node, ov.Type.f32, name=f"{node.get_friendly_name()}_result") if type_.is_real() else node
        ).output(0)

    def _result(self, number: int, port: Port) -> ov.Output:
        value, elements = self.buffers[number], self.program.buffers[number].elements
        if elements is ZERO:
            zero = ops.constant(0, plugin_type(port))
            return ops.broadcast(zero, self.sizes.shape(port.shape)).output(0)
        sizes, is_static = self.sizes, elements.constant is not None
        may_fail = bool(self.program.interface.checks)
        if is_static and not may_fail and value.get_partial_shape() == ov.PartialShape(list(static_shape(port))):
            return value
        if not is_static or may_fail or value.get_partial_shape().is_dynamic:
            flat, count = ops.reshape(value, integers(-1), False), sizes.unless_failed(sizes(elements))
            value = ops.strided_slice(flat, integers(0), count, integers(1), [0], [0]).output(0)
            if is_static and may_fail:
                filler = ops.constant(math.nan if port.dtype.is_float else 0, value.get_element_type())
                value = ops.concat([value, ops.broadcast(filler, ops.subtract(sizes(elements), count))], 0).output(0)
        extents = [sizes(e) if e.constant is not None else sizes.unless_failed(sizes(e)) for e in port.shape]
        return ops.reshape(value, ops.concat(extents, 0) if extents else integers(), False).output(0)


def _flat(value: ov.Output) -> ov.Output:
    return ops.reshape(value, integers(1, 1, 1, -1), False).output(0)
