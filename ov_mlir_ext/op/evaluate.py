"""Runs an MLIROp on OpenVINO's tensors, host or remote, through the engine."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
import pyopencl as cl

from ov_mlir_ext.base.errors import InputError
from ov_mlir_ext.converters.elements import raw_bytes
from ov_mlir_ext.engine.conversations import Conversations
from ov_mlir_ext.engine.self_check import built_for
from ov_mlir_ext.engine.stateless import StatelessModel
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.engine.tensors import CallerTensor, DeviceArray
from ov_mlir_ext.op.ports import packed_words, static_shape
from ov_mlir_ext.op.spec import constant_inputs, spec_around_caches, spec_of_node, weight_bytes, weights_of
from ov_mlir_ext.op.tensors import AnyTensor, HostTensor, RemoteTensor, memory_of, numbers_of, shape_of
from ov_mlir_ext.program.tensor_type import Dims
from ov_mlir_ext.runtime.device import Device


@dataclass
class _Upload:
    """A weight that several ops read. It stays on the device as long as any of them holds this."""

    buffer: cl.Buffer


_uploads: weakref.WeakValueDictionary[tuple[Device, int], _Upload] = weakref.WeakValueDictionary()


def _upload_once(device: Device, constant: ov.op.Constant) -> _Upload:
    with device.lock:
        key = device, constant.get_instance_id()
        return _uploads.get(key) or _uploads.setdefault(key, _Upload(device.upload(raw_bytes(constant))))


class _Packed(CallerTensor):
    """A tensor of i32 words, which holds the bytes of a narrower one of this `shape`."""

    def __init__(self, words: CallerTensor, shape: Dims) -> None:
        self._words, self._shape, self.memory = words, shape, words.memory

    @property
    def shape(self) -> Dims:
        return self._shape

    def read(self) -> np.ndarray:
        return self._words.read()


class Evaluator:
    """Runs one op on one device. A port that a Constant feeds is uploaded once, and the tensor given for it is ignored.

    Callers may give any float type for a float port, so each combination of types gets its own program.
    """

    def __init__(self, node: ov.Node, function: StoredFunction, device: Device) -> None:
        self.device, self._function, self._interface = device, function, function.interface
        self._node, self._lock = weakref.ref(node), threading.Lock()
        self._port_types = [port.get_element_type() for port in (*node.inputs(), *node.outputs())]
        constants, weights = constant_inputs(node), weights_of(node, self._interface)
        self._fixed = {n: DeviceArray.of(device, x.get_data()) for n, x in constants.items() if n not in weights}
        self._given = [n for n in range(len(self._port_types)) if n not in constants]
        self._shared: dict[int, _Upload] = {}
        self.models: dict[tuple[object, ...], StatelessModel] = {}

    def run(self, outputs: Sequence[AnyTensor], inputs: Sequence[AnyTensor]) -> None:
        model, sources, results = self._bound(outputs, inputs)
        model.run(sources, results)

    def enqueue(
        self, outputs: Sequence[AnyTensor], inputs: Sequence[AnyTensor], wait_for: Sequence[cl.Event]
    ) -> cl.Event:
        given = [*inputs, *outputs]
        if not all(isinstance(given[n], ov.RemoteTensor) for n in self._given if n < len(given)):
            raise InputError("enqueue takes remote tensors alone; evaluate also takes host tensors")
        model, sources, results = self._bound(outputs, inputs)
        return model.enqueue(sources, results, wait_for)

    def _bound(
        self, outputs: Sequence[AnyTensor], inputs: Sequence[AnyTensor]
    ) -> tuple[StatelessModel, list[CallerTensor], list[CallerTensor]]:
        """The program for these tensors, and its inputs and outputs."""
        interface, tensors = self._interface, [*inputs, *outputs]
        if (len(inputs), len(outputs)) != (len(interface.inputs), len(interface.outputs)):
            counts = f"{len(interface.inputs)} inputs and {len(interface.outputs)} outputs"
            raise InputError(f"{interface.name} has {counts}, but got {len(inputs)} and {len(outputs)}")
        memories = {n: memory_of(x, self.device) for n in self._given if isinstance(x := tensors[n], ov.RemoteTensor)}
        types = {n: tensors[n].get_element_type() for n in self._given if n not in memories}
        model = self._model(types, any(map(self.device.is_misaligned, memories.values())))

        def wrapped(n: int, dtype: np.dtype[Any]) -> CallerTensor:
            if n in self._fixed:
                return self._fixed[n]
            own = HostTensor(tensors[n], dtype) if n in types else RemoteTensor(tensors[n], dtype, memories[n])
            if n >= len(inputs) or not (port := interface.inputs[n]).packed:
                return own
            if shape_of(tensors[n]) != (packed_words(port),):
                raise InputError(f"{interface.name}: input {n} must hold {packed_words(port)} words")
            return _Packed(own, static_shape(port))

        spec = model.loaded.spec
        sources = [wrapped(argument, spec.inputs[n].type.numpy_type) for argument, n in spec.step.inputs]
        return model, sources, [wrapped(len(inputs) + n, x.type.numpy_type) for n, x in enumerate(spec.outputs)]

    def _model(self, types: dict[int, ov.Type], is_misaligned: bool) -> StatelessModel:
        """The program for these types, loaded on first use.

        `types` are those of the host tensors. Remote ones have the types of the op's ports.
        """
        key = is_misaligned, *((n, type_.get_type_name()) for n, type_ in types.items() if type_ != self._port_types[n])
        if key not in self.models:
            with self._lock:
                if key not in self.models:
                    self.models[key] = self._load([types.get(*x) for x in enumerate(self._port_types)], is_misaligned)
        return self.models[key]

    def _load(self, types: Sequence[ov.Type], is_misaligned: bool) -> StatelessModel:
        node = self._node()
        spec, constants = spec_of_node(node, self._function, types), constant_inputs(node)
        self._shared |= {n: _upload_once(self.device, constants[n]) for n in spec.step.shared}
        weights = {**weight_bytes(node, self._function), **{n: x.buffer for n, x in self._shared.items()}}
        compiled = built_for(spec, self.device, lambda own: own.for_misaligned_buffers() if is_misaligned else own)
        return StatelessModel(compiled.load([weights]))


class CacheEvaluator:
    """Runs an op that keeps its KV caches on the device."""

    def __init__(self, node: ov.Node, function: StoredFunction, device: Device) -> None:
        self.device, self._spec = device, spec_around_caches(function)
        compiled = built_for(self._spec, device)
        self._conversations = Conversations(compiled.load([weight_bytes(node, function)]))

    def run(self, outputs: Sequence[ov.Tensor], inputs: Sequence[ov.Tensor]) -> None:
        *arrays, table = map(numbers_of, inputs[: len(self._spec.inputs)])
        with self._conversations.continued(arrays, table[:, 0, :, 0]) as (*results, slots):
            write_results(outputs, [*results, slots[:, None, :, None]])

    def enqueue(self, *_: object) -> cl.Event:
        raise InputError("an op that keeps KV caches takes only host tensors, through `evaluate`")


def write_results(outputs: Sequence[ov.Tensor], results: Sequence[np.ndarray]) -> None:
    """Copies results into the tensors that a plugin gave an op, whose types it may have widened."""
    for tensor, result in zip(outputs, results, strict=True):
        tensor.shape = ov.Shape(result.shape)
        tensor.data[...] = result
