"""Pinned host memory. A GPU copies to and from it by DMA, several times as fast as with pageable memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pyopencl as cl

from ov_mlir_ext.runtime.device import Bytes, Device
from ov_mlir_ext.runtime.host_copies import Copies
from ov_mlir_ext.runtime.host_views import PAGE, HostView, aligned_bytes
from ov_mlir_ext.runtime.scratch import DeviceBuffer

_HEADROOM = 1.5
PIECE = 2**21  # bytes; the DMA of one piece overlaps the host's copy of another
_LEAST_FOR_THREADS = (
    2**22
)  # bytes; below it, waking threads costs more than they save, and smaller pieces overlap better
_LEAST_UNPINNED = 2**18  # bytes
_ZERO = np.zeros((), np.uint8)


def _piece_for(size: int) -> int:
    return PIECE if size >= _LEAST_FOR_THREADS else PIECE // 4


def is_better_unpinned(array: np.ndarray) -> bool:
    """Whether the driver's own staging is quicker for this array. Such a copy may block until the queue gets to it."""
    return _LEAST_UNPINNED < array.nbytes < _LEAST_FOR_THREADS and array.flags.c_contiguous


def _mapped(device: Device, size: int) -> Bytes:
    buffer, access = device.allocate(size, cl.mem_flags.ALLOC_HOST_PTR), cl.map_flags.READ | cl.map_flags.WRITE
    mapped: Bytes = cl.enqueue_map_buffer(device.queue, buffer, access, 0, (size,), np.uint8)[0]
    return mapped


class Pinned:
    """A block of pinned memory that grows when it must. Arrays over an outgrown block keep it alive."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._bytes: Bytes = np.empty(0, np.uint8)
        self._view = HostView(device)

    def buffer(self, size: int) -> DeviceBuffer:
        """The block as a buffer of at least so many bytes, for kernels on a device that `shares_host_memory`."""
        self.array((size,), _ZERO.dtype)
        return self._view.of(self._bytes)

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """An array over the start of the block."""
        size = math.prod(shape) * dtype.itemsize
        if size > self._bytes.size:
            device = self._device
            size = max(size, min(int(self._bytes.size * _HEADROOM), device.largest_buffer))
            self._bytes = aligned_bytes(size) if device.shares_host_memory else _mapped(device, size)
        return np.ndarray(shape, dtype, self._bytes)

    def holds(self, array: np.ndarray) -> bool:
        return np.may_share_memory(array, self._bytes)

    def send(self, source: np.ndarray, dtype: np.dtype[Any], buffer: cl.Buffer, events: list[cl.Event]) -> np.ndarray:
        """Starts a copy to the device, as `dtype`. Returns the pinned copy, and adds to `events`."""
        queue, staged = self._device.queue, self.array(source.shape, dtype)
        if not source.flags.c_contiguous:
            staged[...], source = source, staged
        flat, flat_source, step = staged.reshape(-1), source.reshape(-1), _piece_for(staged.nbytes) // dtype.itemsize
        starts = range(0, flat.size, step)
        with Copies(staged.nbytes >= _LEAST_FOR_THREADS) as copies:
            staging = [copies.start(flat[n : n + step], flat_source[n : n + step]) for n in starts]
            for n, copy in zip(starts, staging, strict=True):
                events.append(
                    cl.enqueue_copy(queue, buffer, copy.result(), dst_offset=n * dtype.itemsize, is_blocking=False)
                )
                queue.flush()
        return staged


class Download:
    """A copy from the device into `array`. If that is pinned, the host can pass each piece on as it arrives."""

    def __init__(self, queue: cl.CommandQueue, buffer: cl.Buffer, array: np.ndarray, is_pinned: bool = True) -> None:
        self._array, self._bytes = array, array.reshape(-1).view(np.uint8)
        piece = _piece_for(self._bytes.size) if is_pinned else self._bytes.size
        self._pieces = [slice(start, start + piece) for start in range(0, self._bytes.size, piece)]
        self.events = [
            cl.enqueue_copy(queue, self._bytes[piece], buffer, src_offset=piece.start, is_blocking=False)
            for piece in self._pieces
        ]

    def wait(self) -> None:
        for event in self.events:
            event.wait()

    def copy_to(self, destination: np.ndarray) -> None:
        if not destination.flags.c_contiguous:
            self.wait()
            destination[...] = self._array
            return
        flat = destination.reshape(-1).view(np.uint8)
        if flat.ctypes.data == self._bytes.ctypes.data:
            self.wait()
            return
        is_parallel = flat.size >= _LEAST_FOR_THREADS
        if len(self.events) > 1 and self.events[0].command_execution_status > cl.command_execution_status.COMPLETE:
            with Copies(is_parallel) as copies:  # these take the page faults while the device is still computing
                for piece in self._pieces:
                    copies.start(flat[piece][::PAGE], _ZERO)
        with Copies(is_parallel) as copies:
            for piece, event in zip(self._pieces, self.events, strict=True):
                event.wait()
                copies.start(flat[piece], self._bytes[piece])

    def copy(self) -> np.ndarray:
        self.copy_to(copy := np.empty_like(self._array))
        return copy
