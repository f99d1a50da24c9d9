"""Lets kernels use host memory in place, on a GPU that shares its memory with the host.

OpenCL still asks for a copy between such a buffer and its own memory, before and after the kernels. A driver that
really shares the memory skips it, and any other driver stays right.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl

from ov_mlir_ext.runtime.device import CACHE_LINE, Bytes, Device
from ov_mlir_ext.runtime.scratch import DeviceBuffer

PAGE = 4096


def aligned_bytes(size: int) -> Bytes:
    """Host memory in whole pages, which every Intel driver can share."""
    size = -(-size // PAGE) * PAGE
    block = np.empty(size + PAGE, np.uint8)
    return block[-block.ctypes.data % PAGE :][:size]


def can_be_viewed(array: np.ndarray, dtype: np.dtype[Any]) -> bool:
    """Whether kernels can use the array in place.

    Intel's driver would copy memory that doesn't begin and end with a cache line.
    """
    is_whole = array.ctypes.data % CACHE_LINE == 0 and array.nbytes % CACHE_LINE == 0 and array.size > 0
    return is_whole and array.dtype == dtype and array.flags.c_contiguous and array.flags.writeable


class HostView:
    """A buffer over host memory. It keeps the last one, since making a buffer pins its pages."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._last: tuple[tuple[int, int], DeviceBuffer] | None = None

    def drop(self) -> None:
        self._last = None

    def of(self, array: np.ndarray) -> DeviceBuffer:
        span = array.ctypes.data, array.nbytes
        if self._last is None or self._last[0] != span:
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
            self._last = span, DeviceBuffer(self._device.context, flags, hostbuf=array.reshape(-1).view(np.uint8))
        return self._last[1]
