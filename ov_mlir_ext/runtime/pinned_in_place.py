"""Pins a tensor's own memory, so that a result arrives there by DMA, and the host needn't copy it once more."""

from __future__ import annotations

import weakref
from contextlib import suppress

import numpy as np
import pyopencl as cl

from ov_mlir_ext.runtime.device import Bytes, Device

_FEWEST_CALLS = 4  # with one size. Pinning takes as long as some dozens of copies.
_SIZES = range(2**17, 2**26 + 1)  # bytes


class PinnedInPlace:
    """Pins the start of one block of host memory, once results of the same size keep coming.

    The driver knows pinned memory by its address. So call `release` before the block may be freed.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._address, self._pinned = device, 0, 0
        self._size = self._calls = 0
        self._unpin: weakref.finalize[..., PinnedInPlace] | None = None

    def covers(self, array: np.ndarray) -> bool:
        """Whether this call's result, which is to go to `array`, finds it pinned."""
        if (address := array.ctypes.data) != self._address:
            self.release()
        self._calls = self._calls + 1 if array.nbytes == self._size else 1
        self._address, self._size = address, array.nbytes
        if self._size > self._pinned and self._calls == _FEWEST_CALLS and self._size in _SIZES:
            with suppress(cl.Error):  # the system limits pinned memory
                self._pin(array.reshape(-1).view(np.uint8))
        return 0 < self._size <= self._pinned

    def _pin(self, data: Bytes) -> None:
        self.release()
        queue = cl.CommandQueue(self._device.context, self._device.queue.device)  # the device's own may be busy
        buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=data)
        mapped, _ = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, data.shape, np.uint8)
        self._unpin, self._pinned = weakref.finalize(self, _unpin, queue, buffer, mapped), data.size
        self._unpin.atexit = False

    def release(self) -> None:
        if self._unpin is not None:
            self._unpin()
        self._unpin, self._pinned, self._calls = None, 0, 0


def _unpin(queue: cl.CommandQueue, buffer: cl.Buffer, mapped: Bytes) -> None:
    """The buffer keeps its host memory alive until this has returned."""
    with suppress(cl.Error):
        mapped.base.release(queue).wait()  # type: ignore[union-attr]
        buffer.release()
