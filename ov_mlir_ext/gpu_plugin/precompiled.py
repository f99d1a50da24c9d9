"""Shortens the wait when a capacity doubles, on NVIDIA's driver.

The plugin builds its layers one after the other, from source, and its macros spoil the driver's cache each time. So
we compile each layer once, and hand the plugin the PTX inside an `asm` statement. That leaves the C compiler nothing
to do, and the machine code for that PTX is in the driver's cache by then.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from functools import lru_cache, partial

import pyopencl as cl

from ov_mlir_ext._errors import DeviceError
from ov_mlir_ext._settings import log
from ov_mlir_ext.gpu_plugin.layer import Layer
from ov_mlir_ext.runtime.device import Device, build_threads

# A module that holds nothing but the kernel. Its parameters are named after it, so they are the wrapper's too.
_LONE_KERNEL = re.compile(
    r"(?:\s*\.(?:version|target|address_size) .*\n)+\s*(?:\.visible )?\.entry [^{]*\{((?s:.*))\}\s*"
)


def precompiled_sources(layers: Iterable[Layer], device: Device) -> dict[Layer, str]:
    """For those layers that it works for. Their float inputs must be f32."""
    distinct = list(dict.fromkeys(layers)) if device.info.nvidia_capability else []
    with build_threads() as pool:
        sources = pool.map(partial(_source, device), distinct)
        return {layer: source for layer, source in zip(distinct, sources, strict=True) if source}


@lru_cache(maxsize=256)
def _source(device: Device, layer: Layer) -> str | None:
    try:
        program = device.program(layer.usual_macros + layer.source, layer.options)
        binaries = dict(zip(program.devices, program.get_info(cl.program_info.BINARIES), strict=True))
        ptx = re.sub(r"//.*", "", bytes(binaries[device.queue.device]).rstrip(b"\0").decode(errors="replace"))
        ptx = ptx.partition(".metadata_section")[0]  # the arguments' names and the like; the wrapper gets its own
        if (kernel := _LONE_KERNEL.fullmatch(ptx)) is None or ".entry" in kernel[1] or ".func" in kernel[1]:
            return None
        lines = (
            json.dumps(" ".join(line.split()) + "\n") for line in f"{{\n{kernel[1]}}}".splitlines() if line.strip()
        )
        source = layer.with_usual_body("  __asm__ volatile(\n" + "\n".join(lines) + ");\n")
        device.program(layer.usual_macros + source, layer.options)
    except DeviceError as error:
        log.debug("%s is built from C: %s", layer.name, error)
        return None
    return source
