"""Builds custom layers ahead of the plugin, which builds dynamic ones during inference, too late to fall back.

The plugin also builds one layer at a time from C, with macros that defeat the driver's cache. So on NVIDIA we build in
parallel, and hand it our PTX inside an `asm` statement. That leaves the C compiler nothing to do, and the machine code
for that PTX is already in the driver's cache.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from functools import partial

from ov_mlir_ext.base.disk_cache import cached
from ov_mlir_ext.base.errors import DeviceError
from ov_mlir_ext.base.settings import log
from ov_mlir_ext.gpu_plugin.layer import Layer
from ov_mlir_ext.runtime.builders import built_by_helper, in_parallel
from ov_mlir_ext.runtime.device import Device

# A module that holds nothing but the kernel. Its parameters are named after it, so they are the wrapper's too.
_LONE_KERNEL = re.compile(
    r"(?:\s*\.(?:version|target|address_size) .*\n)+\s*(?P<head>(?:\.visible )?\.entry [^{]*)\{(?P<body>(?s:.*))\}\s*"
)


def prebuild(layers: Iterable[Layer], device: Device, floats_are_f32: bool) -> dict[Layer, str]:
    """Builds the layers ahead, and raises if one fails. Returns the quicker source of those that have one."""

    def build(layer: Layer) -> str:
        binary = _binary(layer, layer.source, device)
        return _as_ptx(layer, binary, device) if device.info.nvidia_capability and floats_are_f32 else ""

    def cached_build(layer: Layer) -> str:
        key = (device.identity, layer.plain_port_macros, layer.source, layer.options, floats_are_f32)
        return cached("layer-builds", key, partial(build, layer))

    distinct = list(dict.fromkeys(layers))
    sources = in_parallel(device.queue.device, cached_build, distinct)
    return {layer: text for layer, text in zip(distinct, sources, strict=True) if text}


def _binary(layer: Layer, source: str, device: Device) -> bytes:
    whole = layer.plain_port_macros + source
    return built_by_helper(device.queue.device, whole, layer.options) or device.binary_of(
        device.program(whole, layer.options, layer.kernel.kind)
    )


def _as_ptx(layer: Layer, binary: bytes, device: Device) -> str:
    try:
        ptx = re.sub(r"//.*", "", binary.partition(b"\0")[0].decode(errors="replace"))
        ptx = ptx.partition(".metadata_section")[0]  # the arguments' names and the like; the wrapper gets its own
        if (kernel := _LONE_KERNEL.fullmatch(ptx)) is None or re.search(r"\.entry|\.func", kernel["body"]):
            return ""
        source = _wrapper(layer, kernel["head"], kernel["body"])
        _binary(layer, source, device)
    except DeviceError as error:
        log.debug("%s is built from C: %s", layer.name, error)
        return ""
    return source


def _wrapper(layer: Layer, head: str, body: str) -> str:
    text, before = f"{{\n{body}}}", ""
    if limit := layer.kernel.register_limit:
        # The plugin drops the options when it loads a stored model, and no attribute puts the limit in the PTX.
        # So a PTX comment hides the head that the compiler writes, and ours follows.
        text, before = f"*/\n{head}\n.maxnreg {limit}\n{{\n{text}", '__asm__("/*");\n'
    lines = (json.dumps(" ".join(line.split()) + "\n") for line in text.splitlines() if line.strip())
    return layer.with_body_for_plain_ports("  __asm__ volatile(\n" + "\n".join(lines) + ");\n", before)
