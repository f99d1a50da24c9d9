"""Finds OpenCL devices and describes them."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyopencl as cl

from ov_mlir_ext.base.errors import ConfigError, DeviceError
from ov_mlir_ext.program.program import DeviceInfo
from ov_mlir_ext.runtime import bundled_pocl, intel_cpu
from ov_mlir_ext.runtime.signals import keeping_signal_handlers

_SUB_GROUP_SIZES_INTEL = 0x4108


@keeping_signal_handlers()
def all_devices() -> dict[str, cl.Device]:
    """All OpenCL devices, by their numbers as PLATFORM:DEVICE."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # the loader reports "no platforms" as an error
        platforms = []
    platforms += [platform for platform in intel_cpu.platforms() if platform not in platforms]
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


def _best_first(devices: Iterable[cl.Device]) -> list[cl.Device]:
    """Sorts a GPU before a CPU, a discrete one before an integrated one, and PoCL last."""

    def merit(device: cl.Device) -> tuple[bool, bool, bool, int]:
        return not is_cpu(device), not device.host_unified_memory, not is_pocl(device), device.max_compute_units

    return sorted(devices, key=merit, reverse=True)


def candidates(name: str | None) -> list[cl.Device]:
    """The devices to try, in order. With no `name`, all of them.

    `name` is PLATFORM:DEVICE, "cpu", "gpu", "pocl", or a part of the name of a device or its platform.
    """
    devices = all_devices()
    if name is None:
        if not devices:
            cure = f"install your GPU's OpenCL driver. For the CPU, {intel_cpu.HOW_TO_INSTALL}"
            raise DeviceError(f"no OpenCL device was found: {cure}")
        return _best_first(devices.values())
    wanted = name.strip().lower()
    wanted = {"pocl": "portable computing language"}.get(wanted, wanted)

    def matches(number: str, device: cl.Device) -> bool:
        if re.fullmatch(r"\d+(:\d+)?", wanted):
            return number in (wanted, f"{wanted}:0")
        return {"cpu": is_cpu(device), "gpu": not is_cpu(device)}.get(wanted, wanted in label(device).lower())

    if found := [device for number, device in devices.items() if matches(number, device)]:
        return sorted(found, key=is_pocl)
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
        vector_width=8 if bundled_pocl.is_affected(device.platform.version) else device.native_vector_width_float,
        exact_division=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        nvidia_capability=capability,
        extensions=extensions,
        least_sub_group=_least_sub_group(device) if "cl_intel_required_subgroup_size" in extensions else None,
    )


def loader_function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of the OpenCL loader that pyopencl is linked with, for calls that pyopencl lacks."""
    # Windows looks for a name only in the library itself. pyopencl's wheel has its own loader there.
    bundled = Path(cl.__file__).parents[1].glob("pyopencl.libs/opencl*.dll")
    function = ctypes.CDLL(str(next(bundled, "OpenCL.dll")) if os.name == "nt" else cl._cl.__file__)[name]
    function.restype, function.argtypes = result, arguments
    return function


def _least_sub_group(device: cl.Device) -> int | None:
    pointer = ctypes.c_void_p
    query = loader_function("clGetDeviceInfo", ctypes.c_int, pointer, ctypes.c_uint, ctypes.c_size_t, pointer, pointer)
    sizes = (ctypes.c_size_t * 16)()
    status = query(device.int_ptr, _SUB_GROUP_SIZES_INTEL, ctypes.sizeof(sizes), sizes, None)
    return None if status else min(filter(None, sizes), default=None)
