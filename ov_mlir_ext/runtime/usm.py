"""Intel's unified shared memory, which pyopencl doesn't know."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import cache
from typing import Any

import pyopencl as cl

from ov_mlir_ext.base.errors import DeviceError, InputError
from ov_mlir_ext.runtime.discovery import loader_function

_ALLOCATION_BASE, _ALLOCATION_SIZE = 0x419B, 0x419C
_POINTER, _NUMBER = ctypes.c_void_p, ctypes.c_uint


@cache
def _extension(platform: int, name: str, *arguments: Any) -> Any:
    address = loader_function("clGetExtensionFunctionAddressForPlatform", _POINTER, _POINTER, ctypes.c_char_p)
    if not (found := address(platform, name.encode())):
        raise DeviceError("this OpenCL driver has no cl_intel_unified_shared_memory")
    return ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(found)


@dataclass(frozen=True)
class UsmPointer:
    """A pointer into unified shared memory. `size` is what its allocation has from there on."""

    platform: int
    int_ptr: int
    size: int

    def set_as_argument(self, kernel: cl.Kernel, position: int) -> None:
        setter = _extension(self.platform, "clSetKernelArgMemPointerINTEL", _POINTER, _NUMBER, _POINTER)
        if status := setter(kernel.int_ptr, position, self.int_ptr):
            raise DeviceError(f"the driver refuses a USM pointer, with the OpenCL error {status}")


def usm_pointer(queue: cl.CommandQueue, address: int) -> UsmPointer:
    platform, base, size = queue.device.platform.int_ptr, ctypes.c_size_t(), ctypes.c_size_t()
    query = _extension(
        platform, "clGetMemAllocInfoINTEL", _POINTER, _POINTER, _NUMBER, ctypes.c_size_t, *[_POINTER] * 2
    )
    for key, value in ((_ALLOCATION_BASE, base), (_ALLOCATION_SIZE, size)):
        query(queue.context.int_ptr, address, key, ctypes.sizeof(value), ctypes.byref(value), None)
    if not base.value:
        raise InputError("a remote tensor's pointer is no USM allocation of the op's context")
    if address % 16:
        raise InputError("a remote tensor's USM pointer must be a multiple of 16")
    return UsmPointer(platform, address, base.value + size.value - address)
