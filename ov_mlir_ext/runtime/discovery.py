"""Finds OpenCL devices and describes them."""

from __future__ import annotations

import ctypes
import os
import re
from typing import Any

import pyopencl as cl

from ov_mlir_ext import _bundled_pocl
from ov_mlir_ext._errors import ConfigError, DeviceError
from ov_mlir_ext._program import DeviceInfo

_SUB_GROUP_SIZES_INTEL = 0x4108


def all_devices() -> dict[str, cl.Device]:
    """By their numbers, as PLATFORM:DEVICE."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # the loader reports "no platforms" as an error
        return {}
    found: dict[str, cl.Device] = {}
    for p, platform in enumerate(platforms):
        try:
            found |= {f"{p}:{d}": device for d, device in enumerate(platform.get_devices()) if device.available}
        except cl.Error:  # a driver without its hardware
            continue
    return found


def is_cpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.CPU)


def is_pocl(device: cl.Device) -> bool:
    return "Portable Computing Language" in device.platform.name


def label(device: cl.Device) -> str:
    return f"{device.name.strip()} ({device.platform.name.strip()})"


def best_device() -> cl.Device:
    """A GPU before a CPU, a discrete one before an integrated one, and PoCL last."""
    devices = all_devices().values()
    if not devices:
        raise DeviceError(
            "no OpenCL device was found: install your GPU's OpenCL driver, or `pyopencl[pocl]` for the CPU"
        )

    def merit(device: cl.Device) -> tuple[bool, bool, bool, int]:
        return not is_cpu(device), not device.host_unified_memory, not is_pocl(device), device.max_compute_units

    return max(devices, key=merit)


def named_device(name: str) -> cl.Device:
    """`name` is PLATFORM:DEVICE, "cpu", "pocl", or a part of the name of a device or its platform."""
    devices, wanted = all_devices(), name.strip().lower()
    wanted = {"pocl": "portable computing language"}.get(wanted, wanted)
    for number, device in devices.items():
        if re.fullmatch(r"\d+(:\d+)?", wanted):
            matches = number in (wanted, f"{wanted}:0")
        else:
            matches = {"cpu": is_cpu(device), "gpu": not is_cpu(device)}.get(wanted, wanted in label(device).lower())
        if matches:
            return device
    listed = "; ".join(f"{number} = {label(device)}" for number, device in devices.items()) or "none"
    raise ConfigError(f"OV_MLIR_DEVICE: no OpenCL device matches {name!r}. The devices are: {listed}")


def describe_device(device: cl.Device) -> DeviceInfo:
    capability, extensions = None, frozenset(device.extensions.split())
    if "cl_nv_device_attribute_query" in extensions:
        capability = (device.compute_capability_major_nv, device.compute_capability_minor_nv)
    return DeviceInfo(
        local_memory=device.local_mem_size,
        max_group_size=device.max_work_group_size,
        compute_units=device.max_compute_units,
        is_cpu=is_cpu(device),
        vector_width=8 if _bundled_pocl.is_affected(device.platform.version) else device.native_vector_width_float,
        exact_division=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        nvidia_capability=capability,
        extensions=extensions,
        least_sub_group=_least_sub_group(device) if "cl_intel_required_subgroup_size" in extensions else None,
    )


def loader_function(name: str, result: Any, *arguments: Any) -> Any:
    """For what pyopencl doesn't know: a function of the OpenCL loader that it is linked with."""
    function = ctypes.CDLL(cl._cl.__file__ if os.name != "nt" else "OpenCL.dll")[name]
    function.restype, function.argtypes = result, arguments
    return function


def _least_sub_group(device: cl.Device) -> int | None:
    pointer = ctypes.c_void_p
    query = loader_function("clGetDeviceInfo", ctypes.c_int, pointer, ctypes.c_uint, ctypes.c_size_t, pointer, pointer)
    sizes = (ctypes.c_size_t * 16)()
    status = query(device.int_ptr, _SUB_GROUP_SIZES_INTEL, ctypes.sizeof(sizes), sizes, None)
    return None if status else min(filter(None, sizes), default=None)
