"""Makes the folder that genai reads in place of the user's: links to its files, and each model's XML with a hook."""

from __future__ import annotations

import os
import sys
import tempfile
import xml.etree.ElementTree as ET
from dataclasses import dataclass, field
from pathlib import Path

from ov_mlir_ext.api.genai.hook import HOOK_TYPE, UnservedError

_link = os.link if sys.platform == "win32" else os.symlink  # a symbolic link takes a privilege there
_TAKE_WEIGHTS_LAST = ("MatMul", "Add", "Multiply", "Convolution")
_OTHER_DRAFTS = ("eagle3_mode", "dflash_mode")  # in a model's rt_info


@dataclass
class HookedFiles:
    """The hooked models of one pipeline. The folders last as long as this object.

    `weight_bytes` and `cache_heads`, the [heads, channels] of each KV cache, are summed over all models.
    """

    folders: list[tempfile.TemporaryDirectory[str]] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    weight_bytes: int = 0
    cache_heads: list[tuple[int, int]] = field(default_factory=list)

    def folder(self, source: Path, with_siblings: bool = False) -> Path:
        """The stand-in for a folder. A part of an image pipeline also reads the folders beside its own."""
        source = Path(os.path.abspath(source))
        self.folders.append(temporary := tempfile.TemporaryDirectory(prefix="ov-mlir-", ignore_cleanup_errors=True))
        copy = Path(temporary.name, source.name)
        others = {*source.glob("*/*"), *(source.parent.glob("*/*") if with_siblings else ())}
        own = {*source.glob("*"), *(source.glob("*/*") if (source / "model_index.json").exists() else ())}
        for path in filter(Path.is_file, sorted(own | others)):
            (place := Path(temporary.name, path.relative_to(source.parent))).parent.mkdir(parents=True, exist_ok=True)
            if path in own and path.match("openvino_*model*.xml") and path.with_suffix(".bin").is_file():
                place.write_bytes(self.text(path.read_bytes(), str(path), path.with_suffix(".bin").stat().st_size))
            else:
                _link(path, place)
        copy.mkdir(exist_ok=True)
        return copy

    def text(self, xml: bytes, label: str, weight_bytes: int) -> bytes:
        """A model's XML with a hook. `label` names the model for the user."""
        net = ET.fromstring(xml)
        if any(net.find(f"rt_info/{key}") is not None for key in _OTHER_DRAFTS):
            raise UnservedError("its draft model works on the main model's hidden states")
        _add_hook(net, label)
        self.labels.append(label)
        self.weight_bytes += weight_bytes
        for state in net.iterfind("layers/layer[@type='ReadValue']/data"):
            sizes = state.get("variable_shape", "").split(",")
            if len(static := [int(size) for size in sizes if size.isdigit()]) == 2 and len(sizes) == 4:
                self.cache_heads.append((static[0], static[1]))
        return bytes(ET.tostring(net, "utf-8"))


def _add_hook(net: ET.Element, label: str) -> None:
    """Puts the hook before the node that gives the first result.

    It goes on that node's weights if it has any, since genai finds a language model's head by the path of its data.
    """
    layers, edges = net.find("layers"), net.find("edges")
    result = net.find("layers/layer[@type='Result']")
    if layers is None or edges is None or result is None:
        raise UnservedError(f"{label} is no model that we can read")
    by_id = {layer.get("id"): layer for layer in layers}
    (last,) = (by_id[edge.get("from-layer")] for edge in edges if edge.get("to-layer") == result.get("id"))
    incoming = sorted((x for x in edges if x.get("to-layer") == last.get("id")), key=lambda x: int(x.attrib["to-port"]))
    edge, number = incoming[-(last.get("type") in _TAKE_WEIGHTS_LAST)], str(max(int(x or 0) for x in by_id) + 1)
    hook = ET.SubElement(
        layers, "layer", id=number, name=HOOK_TYPE.name, type=HOOK_TYPE.name, version=HOOK_TYPE.version_id
    )
    scale = net.find("rt_info/runtime_options/ACTIVATIONS_SCALE_FACTOR")
    ET.SubElement(hook, "data", label=label, scale="" if scale is None else scale.get("value", ""))
    ET.SubElement(ET.SubElement(hook, "input"), "port", id="0")
    ET.SubElement(ET.SubElement(hook, "output"), "port", id="1", precision="UNSPECIFIED")
    ET.SubElement(edges, "edge", edge.attrib | {"to-layer": number, "to-port": "0"})
    edge.attrib |= {"from-layer": number, "from-port": "1"}
