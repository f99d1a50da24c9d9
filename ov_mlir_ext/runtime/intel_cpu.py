"""Loads Intel's CPU runtime from the `cpu` extra. pip installs the library, but registers it with no OpenCL loader."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from importlib import metadata

import pyopencl as cl

from ov_mlir_ext.base.settings import log

HOW_TO_INSTALL = "install this package's `cpu` extra, or `pip install intel-opencl-rt intel-cmplr-lib-rt`"


def _library(distribution: str, name: str) -> str:
    for file in metadata.files(distribution) or ():
        if file.name == name:
            return str(file.locate())
    raise FileNotFoundError(f"{distribution} has no {name}")


def _runtime() -> ctypes.CDLL:
    if sys.platform == "win32":
        return ctypes.CDLL(_library("intel-opencl-rt", "intelocl64.dll"))
    path = _library("intel-opencl-rt", "libintelocl.so")
    # OpenVINO has loaded an older TBB under the same name. Global symbols take precedence over that one's.
    ctypes.CDLL(_library("tbb", "libtbb.so.12"), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(path)


@cache
def platforms() -> list[cl.Platform]:
    """The platforms of Intel's CPU runtime.

    It asks the driver directly, as a loader would, which works even after pyopencl's loader has listed its drivers.
    """
    try:
        find_function = _runtime().clGetExtensionFunctionAddress
    except metadata.PackageNotFoundError:
        return []
    except OSError as error:
        log.warning("Intel's CPU runtime is installed, but can't be loaded: %s", error)
        return []
    find_function.restype = ctypes.c_void_p
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, ctypes.c_void_p)
    handle = ctypes.c_void_p()
    status = signature(find_function(b"clIcdGetPlatformIDsKHR"))(1, ctypes.byref(handle), None)
    return [] if status else [cl.Platform.from_int_ptr(handle.value)]
