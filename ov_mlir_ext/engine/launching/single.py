"""Launches one kernel outside its program, as the setup of weights and tuning do."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyopencl as cl

from ov_mlir_ext.program.f16_range import FEW_WARPS, NOTE_BYTES
from ov_mlir_ext.program.program import Launch
from ov_mlir_ext.program.shapes import SizeValues
from ov_mlir_ext.runtime.device import Device, DeviceMemory
from ov_mlir_ext.runtime.dispatch import set_argument


class SingleLaunch:
    """A launch at fixed sizes, with a buffer for each tensor. A `sample` of its warps takes notes of f16's range."""

    def __init__(
        self, device: Device, launch: Launch, values: SizeValues, wide_index: bool, sample: int = FEW_WARPS
    ) -> None:
        kernel, self._device, self._launch = launch.kernel, device, launch
        self._built, self._items = device.build([kernel], wide_index)[kernel], values(launch.groups) * kernel.group_size
        self._sizes = [device.constant(np.array([*map(values, launch.sizes)], np.int32))] if launch.sizes else []
        self._notes = np.zeros(kernel.notes * NOTE_BYTES, np.uint8)
        self._for_notes = [device.upload(self._notes), np.uint32(sample)] if kernel.notes else []

    def enqueue(self, buffers: Mapping[int, DeviceMemory]) -> cl.Event:
        device, launch = self._device, self._launch
        inputs, outputs = ([buffers[n] for n in side] for side in (launch.inputs, launch.outputs))
        with device.lock:
            for position, argument in enumerate([*inputs, *self._sizes, *outputs, *self._for_notes]):
                set_argument(self._built, position, argument)
            device.keep_order()
            return cl.enqueue_nd_range_kernel(device.queue, self._built, (self._items,), (launch.kernel.group_size,))

    def notes(self) -> np.ndarray:
        """The notes of f16's range, once the launch has ended."""
        if self._for_notes:
            cl.enqueue_copy(self._device.queue, self._notes, self._for_notes[0])
        return self._notes
