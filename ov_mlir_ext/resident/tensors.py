"""The tensors that a user sets on a request's ports, and gets from them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import openvino as ov

from ov_mlir_ext.base.errors import InputError, RunError
from ov_mlir_ext.engine.slots import Input, Slot
from ov_mlir_ext.engine.tensors import CallerTensor
from ov_mlir_ext.op.ports import declared_type
from ov_mlir_ext.op.tensors import AnyTensor, HostTensor, OpenVinoTensor, RemoteTensor, memory_of, shape_of, type_of
from ov_mlir_ext.program.tensor_type import Dims
from ov_mlir_ext.resident.gpu import Gpu
from ov_mlir_ext.runtime.device import DeviceMemory


class _ResizableRemoteTensor(RemoteTensor):
    """A request takes any remote tensor. One that kernels can't use in place is copied through the host."""

    def __init__(self, wrapped: ov.RemoteTensor, dtype: np.dtype[Any], gpu: Gpu) -> None:
        super().__init__(wrapped, dtype, _usable_memory(wrapped, gpu))
        self._gpu = gpu

    @property
    def shape(self) -> Dims:
        return shape_of(self.wrapped)

    def resize(self, shape: Dims) -> None:
        self._gpu.resize(self.wrapped, shape)
        self.memory = _usable_memory(self.wrapped, self._gpu)


def _usable_memory(tensor: ov.RemoteTensor, gpu: Gpu) -> DeviceMemory | None:
    with suppress(InputError):
        if tensor.get_byte_size() and not gpu.device.is_misaligned(memory := memory_of(tensor, gpu.device)):
            return memory
    return None


class _Batch(CallerTensor):
    """One tensor for each element of an input's batch."""

    def __init__(self, parts: Sequence[CallerTensor]) -> None:
        self._parts = parts

    @property
    def shape(self) -> Dims:
        return sum(part.shape[0] for part in self._parts), *self._parts[0].shape[1:]

    def read(self) -> np.ndarray:
        return np.concatenate([part.read() for part in self._parts])


def _wrapped(slot: Slot, tensor: object, gpu: Gpu) -> OpenVinoTensor:
    if not isinstance(tensor, ov.Tensor | ov.RemoteTensor):
        raise TypeError(f"expected an openvino.Tensor, not {type(tensor).__name__}")
    if (given := type_of(tensor)) != (wanted := slot.port.type.name):
        raise RunError(f"{slot.port.label} has the element type {wanted}, not {given}")
    is_remote = isinstance(tensor, ov.RemoteTensor)
    return _ResizableRemoteTensor(tensor, slot.dtype, gpu) if is_remote else HostTensor(tensor, slot.dtype)


def set_tensor(slot: Slot, tensor: AnyTensor, gpu: Gpu) -> None:
    wrapped = _wrapped(slot, tensor, gpu)
    if tensor.get_byte_size() or slot.port.type.is_static:
        slot.check(shape_of(tensor))
    slot.set(wrapped)


def set_batch(slot: Input, tensors: Sequence[AnyTensor], gpu: Gpu) -> None:
    if len(tensors) == 1:
        set_tensor(slot, tensors[0], gpu)
        return
    parts, layout = [_wrapped(slot, tensor, gpu) for tensor in tensors], ov.Layout(slot.port.layout)
    shapes = {part.shape for part in parts}
    if not layout.has_name("N") or layout.get_index_by_name("N") or [shape[:1] for shape in shapes] != [(1,)]:
        raise RunError(f"{slot.port.label} needs a layout that starts with N, and tensors of one shape, of batch 1")
    slot.check((batch := _Batch(parts)).shape)
    slot.set(batch)


def get_tensor(slot: Slot) -> AnyTensor:
    """The port's tensor. If there is none, it makes one of the slot's array, which later calls keep up to date."""
    if isinstance(slot.tensor, OpenVinoTensor):
        return slot.tensor.wrapped
    if slot.tensor is not None:
        raise RunError(f"{slot.port.label} has a batch of tensors, so there is no one tensor to get")
    array, type_ = slot.array, declared_type(slot.port.type)
    if isinstance(slot, Input) and slot.is_shared and array.size:
        made = HostTensor(ov.Tensor(array, ov.Shape(array.shape), type_), slot.dtype)
    else:
        (made := HostTensor(ov.Tensor(type_, ov.Shape(array.shape)), slot.dtype)).write(array)
        made.is_ours = True
    slot.set(made)
    return made.wrapped
