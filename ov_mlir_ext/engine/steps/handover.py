"""How a tensor gets from one step to another."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from ov_mlir_ext.engine.launching.arenas import LARGEST_SMALL_INPUT
from ov_mlir_ext.engine.slots import Input, Output, Slot
from ov_mlir_ext.engine.tensors import DeviceArray
from ov_mlir_ext.program.tensor_type import Dims
from ov_mlir_ext.runtime.device import Device

_GROWTH, _MOST_WASTE = 1.25, 8


class _Resizable(DeviceArray):
    memory: cl.Buffer

    def resize(self, shape: Dims) -> None:
        size, device = math.prod(shape) * self._dtype.itemsize, self._device
        if not size <= self.memory.size <= max(size * _MOST_WASTE, 2**20):
            self.memory = device.allocate(max(size, min(int(size * _GROWTH), device.largest_buffer)))
        self._shape = shape

    def write(self, result: np.ndarray) -> None:
        self._device.keep_order()
        cl.enqueue_copy(self._device.queue, self.memory, np.ascontiguousarray(result).reshape(-1).view(np.uint8))


def keep_on_device(result: Output, device: Device) -> None:
    shape = result.port.type.first_shape
    result.set(_Resizable(device, device.allocate(math.prod(shape) * result.dtype.itemsize), shape, result.dtype))


def rooms_for(results: Sequence[Output]) -> dict[int, np.ndarray]:
    """Pinned arrays for a host step's large, static results, which the device then fetches without another copy."""
    shapes = {n: x.port.type.first_shape for n, x in enumerate(results) if x.dtype == np.float32}
    large = [n for n, shape in shapes.items() if math.prod(shape) * 4 > LARGEST_SMALL_INPUT]
    return {n: results[n].pinned.array(shapes[n], results[n].dtype) for n in large}


def hand_over(source: Slot, to: Input) -> None:
    """Makes an input the same tensor as the source. No data moves."""
    if source.tensor is None:
        to.give(source.array, is_shared=True)
        to.is_pinned = to.is_shared and source.pinned.holds(source.array)
    elif to.tensor is not source.tensor or to.memory is not source.memory:
        to.set(source.tensor)
