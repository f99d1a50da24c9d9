"""Writes the XML file and the sources that the plugin reads its custom layers from."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from ov_mlir_ext.base import settings
from ov_mlir_ext.base.disk_cache import LAYERS, account_for
from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.base.folders import cache_root, for_narrow_apis, temporary_folders, write_atomically


@dataclass(frozen=True)
class LayerEntry:
    """A custom layer, as the plugin is told of it. `outputs` are their formats."""

    type_name: str
    entry: str
    source: str
    inputs: int
    outputs: tuple[str, ...] = ("BFYX",)
    options: str = ""
    global_size: str = "1"
    group_size: int = 1


def write_config_file(layers: Iterable[LayerEntry], users_file: str) -> Path:
    """Writes the XML file that describes our layers.

    The plugin takes one CONFIG_FILE, so the layers of the user's own go in as well.
    """
    files: dict[str, bytes] = {}

    @cache
    def add(content: bytes, suffix: str = ".cl") -> str:
        files[name := hashlib.sha256(content).hexdigest()[:32] + suffix] = content
        return name

    ours = [_element(layer, add(layer.source.encode())) for layer in dict.fromkeys(layers)]
    elements = [*ours, *(_users_layers(Path(users_file), add) if users_file else [])]
    name = add(b"\n".join(ElementTree.tostring(element) for element in elements), ".xml")
    return _folder_with(files) / name


def _folder_with(files: Mapping[str, bytes]) -> Path:
    """A folder that holds these files.

    It is in the cache if possible, since a source's path ends up in what the driver's own cache hashes.
    """
    failure, root = None, cache_root() if settings.cache_size() else None
    for folder in chain([root] if root else [], temporary_folders()):
        try:
            written = sum(_write(folder / LAYERS / name, content) for name, content in files.items())
            spelling = for_narrow_apis(folder / LAYERS)
        except OSError as error:
            failure = error
            continue
        if folder is root:
            account_for(folder, written)
        return spelling
    raise ConfigError(f"the GPU plugin reads kernels from files, but none can be written ({failure}): set TMPDIR")


def _write(path: Path, content: bytes) -> int:
    with contextlib.suppress(OSError):
        if path.read_bytes() == content:
            os.utime(path)
            return 0
    write_atomically(path, content)
    return len(content)


def _element(layer: LayerEntry, source_file: str) -> Element:
    """A layer's XML element.

    An input in the format ANY needs no node in front of it. Ours are flat, so every format is the same.
    """
    root = Element("CustomLayer", name=layer.type_name, type="SimpleGPU", version="1")
    SubElement(SubElement(root, "Kernel", entry=layer.entry), "Source", filename=source_file)
    buffers = SubElement(root, "Buffers")
    ports = [("input", n, "ANY") for n in range(layer.inputs)]
    ports += [("output", n, format_) for n, format_ in enumerate(layer.outputs)]
    for argument, (kind, port, format_) in enumerate(ports):
        attributes = {"arg-index": str(argument), "type": kind, "port-index": str(port), "format": format_}
        SubElement(buffers, "Tensor", attributes)
    SubElement(root, "CompilerOptions", options=layer.options)
    SubElement(root, "WorkSizes", {"global": layer.global_size, "local": str(layer.group_size)})
    return root


def types_in(users_file: str) -> set[str]:
    """The ops that the user's own layers stand for. Those may be OpenVINO's, whose kernels they then replace."""
    layers = _users_layers(Path(users_file), lambda _: "") if users_file else []
    return {layer.get("name", "") for layer in layers}


def _users_layers(path: Path, add: Callable[[bytes], str]) -> list[Element]:
    """The layers of the user's CONFIG_FILE.

    Sources are named relative to the XML file, so they are copied beside ours.
    """
    try:
        declaration, layers = re.fullmatch(
            rb"(?s)((?:\xef\xbb\xbf)?\s*<\?xml.*?\?>|\xef\xbb\xbf|)(.*)", path.read_bytes()
        ).groups()  # type: ignore[union-attr]
        root = ElementTree.fromstring(
            declaration.strip() + b"<layers>" + layers + b"</layers>"
        )  # the file has no one root
        for source in root.iter("Source"):
            content = (path.resolve().parent / source.get("filename", "").lstrip("/")).read_bytes()
            source.set("filename", add(content))
    except (OSError, ElementTree.ParseError) as error:
        raise ConfigError(f"CONFIG_FILE {str(path)!r} can't be read: {error}") from None
    return list(root)
