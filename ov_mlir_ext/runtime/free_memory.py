"""How much of a device's memory is free. OpenCL has no query for that."""

from __future__ import annotations

from contextlib import suppress

import psutil
import pynvml

from ov_mlir_ext.runtime.device import Device


def free_bytes(device: Device) -> int:
    """What our own buffers leave, or less if the system knows of others."""
    own = device.queue.device
    limits = [own.global_mem_size - device.allocated_bytes]
    if device.shares_host_memory:
        limits.append(psutil.virtual_memory().available)
    if device.info.nvidia_capability:
        with suppress(pynvml.NVMLError):  # a container may lack the library, and a MIG instance has no such figure
            pynvml.nvmlInit()
            place = f"{own.pci_domain_id_nv:04x}:{own.pci_bus_id_nv:02x}:{own.pci_slot_id_nv >> 3:02x}.0"
            limits.append(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByPciBusId(place)).free)
    return int(max(min(limits), 0))
