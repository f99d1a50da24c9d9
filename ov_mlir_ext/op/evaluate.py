"""Runs an MLIROp on OpenVINO's tensors, host or remote."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import openvino as ov
import pyopencl as cl

from ov_mlir_ext.base.errors import ConfigError, InputError
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.converters.elements import raw_bytes
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.engine.tuning_records import tuned_program
from ov_mlir_ext.op.ports import packed_words, plugin_type, static_shape, storage_type
from ov_mlir_ext.op.remote_tensors import memory_of, shape_of
from ov_mlir_ext.program.program import Interface
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.executable import Data, Executable

Tensor: TypeAlias = ov.Tensor | ov.RemoteTensor


def constant_inputs(node: ov.Node) -> dict[int, ov.op.Constant]:
    sources = (value.get_node() for value in node.input_values())
    return {n: source for n, source in enumerate(sources) if isinstance(source, ov.op.Constant)}


def shared_constants(node: ov.Node) -> frozenset[int]:
    """The inputs whose Constant another MLIROp reads too."""

    def is_shared(constant: ov.op.Constant) -> bool:
        readers = (port.get_node() for port in constant.output(0).get_target_inputs())
        return any(r.get_type_name() == "MLIROp" and r.get_instance_id() != node.get_instance_id() for r in readers)

    return frozenset(n for n, constant in constant_inputs(node).items() if is_shared(constant))


def refuse_kept_caches(function: StoredFunction) -> None:
    if function.kept:
        raise ConfigError(
            "this model keeps its KV caches on the device, so it can only be run, and on a GPU only as a resident "
            "model. For anything else, convert it with `--route plugin`"
        )


def hosted_options(
    node: ov.Node,
    function: StoredFunction,
    target: Target,
    runs_in_f16: bool = False,
    pitched: tuple[tuple[int, int], ...] = (),
) -> Options:
    """The compiler's options for an op that runs inside a plugin, which changes its ports' types."""
    refuse_kept_caches(function)
    constants, interface = constant_inputs(node), function.interface
    types = [
        node.get_input_element_type(n) if n in constants or port.packed else plugin_type(port)
        for n, port in enumerate(interface.inputs)
    ]
    return _options(node, function, target, [*types, *hosted_output_types(interface, runs_in_f16)], pitched)


def hosted_output_types(interface: Interface, runs_in_f16: bool) -> list[ov.Type]:
    return [ov.Type.f16 if port.dtype.is_float and runs_in_f16 else plugin_type(port) for port in interface.outputs]


def _options(
    node: ov.Node,
    function: StoredFunction,
    target: Target,
    types: Sequence[ov.Type],
    pitched: tuple[tuple[int, int], ...] = (),
) -> Options:
    name, inputs, outputs = function.interface.name, function.interface.inputs, function.interface.outputs
    stored = tuple(storage_type(port, types[n], f"{name}: input {n}") for n, port in enumerate(inputs))
    written = tuple(
        storage_type(port, types[len(inputs) + n], f"{name}: output {n}", is_output=True)
        for n, port in enumerate(outputs)
    )
    plain = function.options(target, frozenset(constant_inputs(node)))
    return replace(plain, input_types=stored, output_types=written, shared=shared_constants(node), pitched=pitched)


@dataclass
class _Upload:
    buffer: cl.Buffer


_uploads: weakref.WeakValueDictionary[tuple[Device, int], _Upload] = weakref.WeakValueDictionary()


def _upload_once(device: Device, constant: ov.op.Constant) -> _Upload:
    with device.lock:
        key = device, constant.get_instance_id()
        return _uploads.get(key) or _uploads.setdefault(key, _Upload(device.upload(raw_bytes(constant))))


class Evaluator:
    """Runs one op on one device. A port that a Constant feeds is uploaded once, and the tensor given for it
    is ignored.
    """

    def __init__(self, node: ov.Node, function: StoredFunction, device: Device) -> None:
        self.device, self._function, self._interface = device, function, function.interface
        self._node, self._constants = weakref.ref(node), constant_inputs(node)
        self._shared = {n: _upload_once(device, self._constants[n]) for n in shared_constants(node)}
        self._port_types = [port.get_element_type() for port in (*node.inputs(), *node.outputs())]
        self._variable = [n for n in range(len(self._interface.inputs)) if n not in self._constants]
        self._constant_shapes = [
            () if n not in self._constants else static_shape(port) if port.packed else tuple(node.get_input_shape(n))
            for n, port in enumerate(self._interface.inputs)
        ]
        self._executables: dict[tuple[object, ...], Executable] = {}
        self._lock = threading.Lock()

    def run(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        events, results = self._enqueue(outputs, inputs, ())
        if events:
            events[-1].wait()
        for tensor, result in zip(outputs, results, strict=True):
            if isinstance(result, np.ndarray) and result.size and not tensor.is_continuous():
                tensor.data[...] = result.view(tensor.data.dtype).reshape(tensor.data.shape)

    def enqueue(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], wait_for: Sequence[cl.Event]) -> cl.Event:
        read = [inputs[n] for n in self._variable if n < len(inputs)]
        if not all(isinstance(tensor, ov.RemoteTensor) for tensor in (*outputs, *read)):
            raise InputError("enqueue takes remote tensors alone; evaluate also takes host tensors")
        events, _ = self._enqueue(outputs, inputs, wait_for)
        done = events[-1] if events else cl.enqueue_marker(self.device.queue, wait_for=list(wait_for))
        self.device.queue.flush()  # another queue may wait for the event
        return done

    def _enqueue(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], wait_for: Sequence[cl.Event]
    ) -> tuple[list[cl.Event], list[Data]]:
        interface = self._interface
        if (len(inputs), len(outputs)) != (len(interface.inputs), len(interface.outputs)):
            counts = f"{len(interface.inputs)} inputs and {len(interface.outputs)} outputs"
            raise InputError(f"{interface.name} has {counts}, but got {len(inputs)} and {len(outputs)}")
        sources: list[Data | None] = [None] * len(inputs)
        shapes = self._constant_shapes.copy()
        for n in self._variable:
            sources[n], shapes[n] = self._data(inputs[n]), self._shape(n, inputs[n])
        remote = {n: self._data(tensor) for n, tensor in enumerate(outputs) if isinstance(tensor, ov.RemoteTensor)}
        given = (*(sources[n] for n in self._variable), *remote.values())
        is_misaligned = any(map(self.device.is_misaligned, given))
        executable = self._executable([*inputs, *outputs], is_misaligned)
        plan = executable.plan(tuple(shapes))
        for n, (tensor, shape) in enumerate(zip(outputs, plan.output_shapes, strict=True)):
            if shape_of(tensor) != shape:
                if isinstance(tensor, ov.RemoteTensor):
                    raise InputError(
                        f"{interface.name}: output {n} needs the shape {list(shape)}, not {tensor.get_shape()}"
                    )
                tensor.shape = ov.Shape(shape)
        results = [remote[n] if n in remote else self._data(tensor) for n, tensor in enumerate(outputs)]
        return executable.run(plan, sources, results, wait_for), results

    def _shape(self, position: int, tensor: Tensor) -> tuple[int, ...]:
        port = self._interface.inputs[position]
        if port.packed and shape_of(tensor) != (packed_words(port),):
            raise InputError(f"{self._interface.name}: input {position} must hold {packed_words(port)} words")
        return static_shape(port) if port.packed else shape_of(tensor)

    def _executable(self, tensors: Sequence[Tensor], is_misaligned: bool) -> Executable:
        varying = (*self._variable, *range(len(self._interface.inputs), len(tensors)))
        given = {n: tensors[n].get_element_type() for n in varying if not isinstance(tensors[n], ov.RemoteTensor)}
        key = is_misaligned, *(given.get(n, self._port_types[n]).get_type_name() for n in varying)
        with self._lock:
            if key not in self._executables:
                types = [given.get(*pair) for pair in enumerate(self._port_types)]
                self._executables[key] = self._compile(types, is_misaligned)
            return self._executables[key]

    def _compile(self, types: Sequence[ov.Type], is_misaligned: bool) -> Executable:
        target = target_for(self.device)
        options = _options(self._node(), self._function, target.without_2d_blocks() if is_misaligned else target, types)
        program = tuned_program(self.device, self._function, options)
        data: dict[int, Data] = {n: raw_bytes(constant) for n, constant in self._constants.items()}
        return Executable(program, self.device, data | {n: upload.buffer for n, upload in self._shared.items()})

    def _data(self, tensor: Tensor) -> Data:
        if isinstance(tensor, ov.RemoteTensor):
            return memory_of(tensor, self.device)
        return np.ascontiguousarray(tensor.data).reshape(-1).view(np.uint8)
