"""What an instance holds at each of the model's ports: one of the caller's tensors, or an array in pinned memory."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ov_mlir_ext.base.errors import InputError, RunError
from ov_mlir_ext.engine.spec import ModelPort
from ov_mlir_ext.engine.tensors import CallerTensor
from ov_mlir_ext.program.tensor_type import Dims
from ov_mlir_ext.runtime.device import Device, DeviceMemory
from ov_mlir_ext.runtime.host_views import HostView, can_be_viewed
from ov_mlir_ext.runtime.pinned import Download, Pinned, is_better_unpinned
from ov_mlir_ext.runtime.pinned_in_place import PinnedInPlace
from ov_mlir_ext.runtime.scratch import DeviceBuffer


class Slot:
    """One port's data. The caller's `tensor`, if there is one, is kept up to date. Otherwise `array` has the data."""

    def __init__(self, port: ModelPort, device: Device) -> None:
        self.port, self.dtype, self.pinned = port, port.type.numpy_type, Pinned(device)
        self._blank = np.broadcast_to(np.zeros((), self.dtype), port.type.first_shape)
        self.tensor: CallerTensor | None = None
        self.memory: DeviceMemory | None = None
        self.array: np.ndarray = self._blank
        self.version = object()  # another one whenever `memory` is
        self._view, self._has_own_memory = HostView(device), not device.shares_host_memory
        self.may_block = False  # whether the caller waits for the call anyway, and so for a copy within it
        self._allowed: Dims | None = None

    def check(self, shape: Dims) -> Dims:
        if shape != self._allowed and not self.port.type.allows(shape):
            label, wanted = self.port.label, self.port.type.shape_text
            raise RunError(f"{label} must have shape {wanted}, so the shape {list(shape)} is incompatible")
        self._allowed = shape
        return shape

    def set(self, tensor: CallerTensor) -> None:
        self.tensor, self.memory, self.version = tensor, tensor.memory, object()

    def let_go(self) -> None:
        """Drops every reference to the caller's memory."""
        self.tensor, self.memory, self.array = None, None, self._blank
        self._view.drop()

    def viewed(self, own: np.ndarray, others: Iterable[np.ndarray]) -> DeviceBuffer | None:
        """A buffer over the caller's memory, if kernels can use that in place and it overlaps none of the `others`."""
        if not can_be_viewed(own, self.dtype) or any(np.may_share_memory(own, x) for x in others):
            return None
        return self._view.of(own)

    @property
    def host_data(self) -> np.ndarray | None:
        """The data, or None if it isn't in host memory."""
        return self.on_host() if self.tensor is None or self.tensor.is_on_host else None

    def in_place(self) -> np.ndarray | None:
        """The caller's array, if the device should copy straight to or from that."""
        if self.may_block and self._has_own_memory and self.tensor is not None and self.tensor.is_on_host:
            return data if is_better_unpinned(data := self.tensor.read()) else None
        return None

    def on_host(self) -> np.ndarray:
        return self.array if self.tensor is None else self.tensor.read()


class Input(Slot):
    """An input's slot, which can also hold a plain array of the caller's.

    An array that `is_borrowed` may change once the call has started. One that `is_shared` is read anew by each call.
    One that `is_pinned` comes from an earlier step, and stays as it is during the call.
    """

    is_borrowed = is_shared = is_pinned = False

    def give(self, array: np.ndarray, is_shared: bool) -> None:
        """Takes an array of any type. As in OpenVINO, it is shared only if it needs no conversion."""
        self.check(array.shape)
        self.is_shared = (
            is_shared and array.dtype == self.dtype and (flags := array.flags).c_contiguous and flags.writeable
        )
        self.array, self.is_borrowed = np.asarray(array), not self.is_shared
        self.tensor, self.memory, self.is_pinned = None, None, False

    def set(self, tensor: CallerTensor) -> None:
        super().set(tensor)
        self.is_borrowed = self.is_shared = self.is_pinned = False

    def in_place(self) -> np.ndarray | None:
        return self.array if self.is_pinned and self._has_own_memory else super().in_place()

    def current_shape(self) -> Dims:
        """The shape at the start of a call. The caller may have changed the tensor after setting it."""
        return self.check((self.array if self.tensor is None else self.tensor).shape)

    def keep(self, copy: np.ndarray | None = None) -> None:
        """Lets go of a borrowed array, for a `copy` that has been made anyway, or else for a new one."""
        if self.is_borrowed:
            self.array, self.is_borrowed = self.array.astype(self.dtype) if copy is None else copy, False


class Output(Slot):
    """A result's slot. `_room` is the most elements that it has given its tensor, for which that needn't move."""

    def __init__(self, port: ModelPort, device: Device) -> None:
        super().__init__(port, device)
        self._own_pages, self._room, self._fitted = PinnedInPlace(device), 0, port.type.first_shape

    def set(self, tensor: CallerTensor) -> None:
        self._own_pages.release()
        self._room = 0
        super().set(tensor)

    def fit(self, shape: Dims) -> None:
        """Gives the caller's tensor the shape of this call's result."""
        if (tensor := self.tensor) is None:
            return
        if (present := tensor.shape) != self._fitted or math.prod(shape) > self._room:  # it has moved, or will
            self._own_pages.release()
        self._room, self._fitted = max(self._room, math.prod(shape)), shape
        if present != shape:
            try:
                tensor.resize(shape)
            except InputError as error:
                raise RunError(f"{self.port.label} {error}") from None
            super().set(tensor)

    def in_place(self) -> np.ndarray | None:
        if self._has_own_memory and self.tensor is not None and self.tensor.is_ours:
            return data if self._own_pages.covers(data := self.tensor.read()) else None
        return super().in_place()

    def deliver(self, download: Download) -> None:
        """Copies a result that is on its way to `array` into the caller's tensor."""
        if self.tensor is not None and self.tensor.is_on_host:
            download.copy_to(self.tensor.read())
        elif self.tensor is not None:
            download.wait()
            self.tensor.write(self.array)

    def fill(self, result: np.ndarray) -> None:
        """Takes a result that was computed on the host."""
        self.array = result
        self.fit(result.shape)
        if self.tensor is not None and result.size:
            self.tensor.write(result)
