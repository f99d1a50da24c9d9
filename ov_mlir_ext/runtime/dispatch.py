"""Enqueues kernels that nobody waits for. pyopencl makes an event for each, which costs the driver time."""

from __future__ import annotations

from ctypes import byref, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

import pyopencl as cl

from ov_mlir_ext.runtime.discovery import loader_function


@cache
def _enqueue_function() -> Any:
    return loader_function("clEnqueueNDRangeKernel", c_int)


class Dispatch:
    """A kernel whose arguments are set, with its queue and work sizes."""

    def __init__(self, queue: cl.CommandQueue, kernel: cl.Kernel, items: tuple[int], group: tuple[int]) -> None:
        self.queue, self.kernel, self._sizes = queue, kernel, (items, group)
        sizes = (byref(c_size_t(size)) for (size,) in self._sizes)
        self._arguments = (c_void_p(queue.int_ptr), c_void_p(kernel.int_ptr), 1, None, *sizes, 0, None, None)

    def with_event(self) -> cl.Event:
        return cl.enqueue_nd_range_kernel(self.queue, self.kernel, *self._sizes)

    def without_event(self) -> None:
        if _enqueue_function()(*self._arguments):
            self.with_event()  # for pyopencl's error
