"""Enqueues kernels that nobody waits for. pyopencl makes an event for each, which costs the driver time."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import PYFUNCTYPE, byref, c_int, c_size_t, c_uint, c_void_p, cast, sizeof
from functools import cache, cached_property
from itertools import starmap
from typing import Any

import pyopencl as cl

from ov_mlir_ext.base.errors import DeviceError
from ov_mlir_ext.runtime.discovery import loader_function
from ov_mlir_ext.runtime.usm import UsmPointer


@cache
def _enqueue_function() -> Any:
    """clEnqueueNDRangeKernel, as a function that keeps the GIL.

    Beside a busy thread, getting that back could take 5 ms for each launch.
    """
    function = PYFUNCTYPE(c_int)(cast(loader_function("clEnqueueNDRangeKernel", c_int), c_void_p).value or 0)
    function.argtypes = None  # type: ignore[assignment]
    return function


@cache
def _set_argument_function() -> Any:
    return loader_function("clSetKernelArg", c_int, c_void_p, c_uint, c_size_t, c_void_p)


def set_argument(kernel: cl.Kernel, position: int, argument: cl.Buffer | UsmPointer) -> None:
    if isinstance(argument, UsmPointer):
        argument.set_as_argument(kernel, position)
    else:
        kernel.set_arg(position, argument)


def set_number(kernel: cl.Kernel, position: int, number: int) -> None:
    """Sets a `uint` argument. pyopencl finds out that it is no buffer by C++ exceptions, which are slow."""
    if status := _set_argument_function()(kernel.int_ptr, position, sizeof(c_uint), byref(c_uint(number))):
        raise DeviceError(f"the driver refuses an argument: {cl.status_code.to_string(status, 'error %d')}")


class Dispatch:
    """A kernel whose arguments are set, with its queue and work sizes. Its owner may change the number of `items`."""

    def __init__(self, queue: cl.CommandQueue, kernel: cl.Kernel, items: c_size_t, group: int) -> None:
        self.queue, self.kernel, self._items, self._group = queue, kernel, items, group
        sizes = byref(items), byref(c_size_t(group))
        self.arguments = (*map(c_void_p.from_param, (queue.int_ptr, kernel.int_ptr)), 1, None, *sizes, 0, None, None)

    def with_event(self) -> cl.Event:
        return cl.enqueue_nd_range_kernel(self.queue, self.kernel, (self._items.value,), (self._group,))


class Batch:
    """Dispatches that are enqueued with no Python between them."""

    def __init__(self, dispatches: Sequence[Dispatch]) -> None:
        self.dispatches, self._arguments = dispatches, [dispatch.arguments for dispatch in dispatches]

    @cached_property
    def all_but_the_last(self) -> Batch:
        return Batch(self.dispatches[:-1])

    def enqueue(self) -> None:
        if status := next(filter(None, starmap(_enqueue_function(), self._arguments)), 0):
            raise DeviceError(f"the driver refuses a launch: {cl.status_code.to_string(status, 'error %d')}")
