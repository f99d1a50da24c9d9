"""What a request holds at each of the model's ports: one of the user's tensors, or an array in pinned memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import openvino as ov
import pyopencl as cl

from ov_mlir_ext.base.errors import InputError, RunError
from ov_mlir_ext.op.remote_tensors import copy_on_host, memory_of, shape_of, type_of
from ov_mlir_ext.resident.description import ModelPort, Shape
from ov_mlir_ext.resident.gpu import Gpu
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.host_views import HostView, can_be_viewed
from ov_mlir_ext.runtime.pinned import Download, Pinned
from ov_mlir_ext.runtime.scratch import Buffer
from ov_mlir_ext.runtime.usm import UsmPointer

Tensor: TypeAlias = ov.Tensor | ov.RemoteTensor


class Slot:
    """A `tensor` that the user set or asked for is kept up to date. Without one, `array` has the data.

    `memory` is that of a remote tensor which kernels can use in place. Others are copied through the host.
    """

    def __init__(self, port: ModelPort, device: Device, gpu: Gpu | None) -> None:
        self.port, self.dtype, self.pinned = port, port.type.dtype, Pinned(device)
        self._device, self._gpu = device, gpu  # only a remote tensor that must change its shape needs the plugin
        self.tensor: Tensor | None = None
        self.memory: cl.Buffer | UsmPointer | None = None
        self.array: np.ndarray = np.broadcast_to(np.zeros((), self.dtype), port.type.first_shape)
        self.version = object()  # another one whenever `memory` is
        self.view = HostView(device)
        self._allowed: Shape | None = None

    def check(self, shape: Shape) -> Shape:
        if shape != self._allowed and not self.port.type.allows(shape):
            wanted = self.port.type.partial_shape
            raise RunError(f"the shape {list(shape)} is incompatible with the port {self.port}, of {wanted}")
        self._allowed = shape
        return shape

    def _check_type(self, tensor: object) -> None:
        if not isinstance(tensor, ov.Tensor | ov.RemoteTensor):
            raise TypeError(f"expected an openvino.Tensor, not {type(tensor).__name__}")
        if (given := type_of(tensor)) != self.port.type.type_name:
            raise RunError(f"the port {self.port} has the element type {self.port.type.type_name}, not {given}")

    def set(self, tensor: Tensor) -> None:
        self._check_type(tensor)
        if tensor.get_byte_size() or self.port.type.partial_shape.is_static:
            self.check(shape_of(tensor))
        self.tensor, self.memory, self.version = tensor, None, object()
        if isinstance(tensor, ov.RemoteTensor) and tensor.get_byte_size():
            with suppress(InputError):
                memory = memory_of(tensor, self._device)
                self.memory = None if self._device.is_misaligned(memory) else memory

    def get(self) -> Tensor:
        if self.tensor is None:
            self.tensor = ov.Tensor(self.port.type.element.ov_type, ov.Shape(self.array.shape))
            self.tensor.data[...] = self.array
        return self.tensor

    def viewed(self, own: np.ndarray, others: Iterable[np.ndarray]) -> Buffer | None:
        """A buffer over the user's memory, if kernels can use that in place. It mustn't overlap any of the `others`."""
        if not can_be_viewed(own, self.dtype) or any(np.may_share_memory(own, x) for x in others):
            return None
        return self.view.of(own)

    @property
    def host_data(self) -> np.ndarray | None:
        """Unless it is on the device."""
        return None if isinstance(self.tensor, ov.RemoteTensor) else self.on_host()

    def on_host(self) -> np.ndarray:
        return self.array if self.tensor is None else _data_of(self.tensor)


def _data_of(tensor: Tensor) -> np.ndarray:
    data: np.ndarray = copy_on_host(tensor) if isinstance(tensor, ov.RemoteTensor) else tensor.data
    return data


class Input(Slot):
    """An `array` that `is_borrowed` is the caller's, and may change once the call has started.

    A shared one is the caller's too, and each call reads it anew.
    """

    is_borrowed = _is_shared = False
    _batch: Sequence[Tensor] = ()

    def give(self, array: np.ndarray, is_shared: bool) -> None:
        """OpenVINO shares only an array that it needn't convert."""
        self.check(array.shape)
        self._is_shared = (
            is_shared and array.dtype == self.dtype and (flags := array.flags).c_contiguous and flags.writeable
        )
        self.array, self.is_borrowed = np.asarray(array), not self._is_shared
        self.tensor, self.memory, self._batch = None, None, ()

    def set(self, tensor: Tensor) -> None:
        super().set(tensor)
        self.is_borrowed, self._is_shared, self._batch = False, False, ()

    def set_batch(self, tensors: Sequence[Tensor]) -> None:
        """One tensor for each element of the batch."""
        layout = ov.Layout(self.port.layout)
        if len(tensors) == 1:
            self.set(tensors[0])
            return
        for tensor in tensors:
            self._check_type(tensor)
        shapes = {shape_of(tensor) for tensor in tensors}
        if not layout.has_name("N") or layout.get_index_by_name("N") or [shape[:1] for shape in shapes] != [(1,)]:
            raise RunError(f"{self.port} needs a layout that starts with N, and tensors of one shape, of batch 1")
        self.check((len(tensors), *shapes.pop()[1:]))
        self.tensor, self.memory, self.is_borrowed, self._is_shared, self._batch = None, None, False, False, tensors

    def get(self) -> Tensor:
        if self._batch:
            raise RunError(f"the port {self.port} has a batch of tensors, so there is no one tensor to get")
        if self.tensor is None and self._is_shared and self.array.size:
            self.tensor = ov.Tensor(self.array, ov.Shape(self.array.shape), self.port.type.element.ov_type)
        return super().get()

    def current_shape(self) -> Shape:
        """For the start of a call, since the user may have changed the tensors after setting them."""
        if self.tensor is not None:
            return self.check(shape_of(self.tensor))
        if self._batch:
            self.array = np.concatenate([*map(_data_of, self._batch)])
        return self.check(self.array.shape)

    def keep(self, copy: np.ndarray | None = None) -> None:
        """Lets go of a borrowed array, for a `copy` that has been made anyway, or else for a new one."""
        if self.is_borrowed:
            self.array, self.is_borrowed = self.array.astype(self.dtype) if copy is None else copy, False


class Output(Slot):
    def fit(self, shape: Shape) -> None:
        """Gives the user's tensor the shape of this call's result."""
        if self.tensor is None or shape_of(self.tensor) == shape:
            return
        if isinstance(self.tensor, ov.RemoteTensor):
            assert self._gpu is not None
            self._gpu.resize(self.tensor, shape)
            self.set(self.tensor)
        else:
            self.tensor.shape = ov.Shape(shape)

    def deliver(self, download: Download) -> None:
        """Copies a result that is on its way to `array` into the user's tensor."""
        if isinstance(self.tensor, ov.RemoteTensor):
            download.wait()
            self._upload(self.tensor)
        elif self.tensor is not None:
            download.copy_to(self.tensor.data)

    def fill(self, result: np.ndarray) -> None:
        """With a result that was computed on the host."""
        self.array = result
        self.fit(result.shape)
        if isinstance(self.tensor, ov.RemoteTensor) and result.size:
            self._upload(self.tensor)
        elif self.tensor is not None and result.size:
            self.tensor.data[...] = result

    def _upload(self, tensor: ov.RemoteTensor) -> None:
        tensor.copy_from(ov.Tensor(self.array, ov.Shape(self.array.shape), self.port.type.element.ov_type))
