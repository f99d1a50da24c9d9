"""Writes the XML file and the sources that the plugin reads its custom layers from."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from ov_mlir_ext._errors import ConfigError
from ov_mlir_ext._files import store_by_content
from ov_mlir_ext.gpu_plugin.layer import Layer


def write_config_file(layers: Iterable[Layer], users_file: str) -> Path:
    """The plugin takes one CONFIG_FILE, so the layers of the user's own go in as well."""
    elements = [*map(_describe, layers), *(_users_layers(Path(users_file)) if users_file else [])]
    return store_by_content(b"\n".join(ElementTree.tostring(element) for element in elements), ".xml")


def _describe(layer: Layer) -> Element:
    root = Element("CustomLayer", name=layer.type_name, type="SimpleGPU", version="1")
    kernel = SubElement(root, "Kernel", entry=layer.entry)
    SubElement(kernel, "Source", filename=store_by_content(layer.source.encode(), ".cl").name)
    buffers = SubElement(root, "Buffers")
    ports = [("input", n) for n in range(len(layer.kernel.inputs))] + [("output", 0)]
    for argument, (kind, port) in enumerate(ports):
        SubElement(
            buffers, "Tensor", {"arg-index": str(argument), "type": kind, "port-index": str(port), "format": "BFYX"}
        )
    SubElement(root, "CompilerOptions", options=layer.options)
    SubElement(root, "WorkSizes", {"global": layer.global_size, "local": str(layer.kernel.group_size)})
    return root


def _users_layers(path: Path) -> list[Element]:
    """Sources are named relative to the XML file, so they are copied beside ours."""
    try:
        declaration, layers = re.fullmatch(
            rb"(?s)((?:\xef\xbb\xbf)?\s*<\?xml.*?\?>|\xef\xbb\xbf|)(.*)", path.read_bytes()
        ).groups()  # type: ignore[union-attr]
        root = ElementTree.fromstring(
            declaration.strip() + b"<layers>" + layers + b"</layers>"
        )  # the file has no one root
        for source in root.iter("Source"):
            content = (path.resolve().parent / source.get("filename", "").lstrip("/")).read_bytes()
            source.set("filename", store_by_content(content, ".cl").name)
    except (OSError, ElementTree.ParseError) as error:
        raise ConfigError(f"CONFIG_FILE {str(path)!r} can't be read: {error}") from None
    return list(root)
