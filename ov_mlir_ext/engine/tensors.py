"""A caller's tensor, as the engine sees it. Each adapter wraps its own kinds of tensor in these."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pyopencl as cl

from ov_mlir_ext.base.errors import InputError
from ov_mlir_ext.program.tensor_type import Dims
from ov_mlir_ext.runtime.device import Device, DeviceMemory


class CallerTensor(ABC):
    """A tensor that the caller owns.

    `memory` is device memory that kernels can use in place. A tensor with none is copied through the host.
    """

    memory: DeviceMemory | None = None
    is_on_host = False  # whether `read` gives the tensor's own memory, which results can be written to
    is_ours = False  # whether we made it for the caller, in memory that nothing else uses

    @property
    @abstractmethod
    def shape(self) -> Dims: ...

    @abstractmethod
    def read(self) -> np.ndarray:
        """The elements on the host."""

    def write(self, result: np.ndarray) -> None:
        self.read()[...] = result

    def resize(self, shape: Dims) -> None:
        """Gives an output the shape of a call's result."""
        raise InputError(f"needs the shape {list(shape)}, not {list(self.shape)}")


class HostArray(CallerTensor):
    is_on_host = True

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    @property
    def shape(self) -> Dims:
        return self.array.shape

    def read(self) -> np.ndarray:
        return self.array

    def resize(self, shape: Dims) -> None:
        self.array = np.empty(shape, self.array.dtype)


class DeviceArray(CallerTensor):
    """A tensor at the start of an OpenCL buffer. An empty one needs no buffer."""

    def __init__(self, device: Device, memory: cl.Buffer | None, shape: Dims, dtype: np.dtype[Any]) -> None:
        self._device, self.memory, self._shape, self._dtype = device, memory, shape, dtype

    @staticmethod
    def of(device: Device, array: np.ndarray) -> DeviceArray:
        memory = device.upload(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return DeviceArray(device, memory, array.shape, array.dtype)

    @property
    def shape(self) -> Dims:
        return self._shape

    def read(self) -> np.ndarray:
        array = np.empty(self._shape, self._dtype)
        if array.size:
            self._device.keep_order()
            cl.enqueue_copy(self._device.queue, array.reshape(-1).view(np.uint8), self.memory)
        return array
