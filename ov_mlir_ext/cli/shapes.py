"""Shapes as benchmark_app spells them: `[1,128]`, or `ids[1,?],mask[1,1..512]`."""

from __future__ import annotations

import re

import openvino as ov

from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.program.symbolic import LARGEST_SIZE

_ENTRY = re.compile(r"\s*([^\[\]]*?)\s*\[([^\[\]]*)\]\s*(?:,|\Z)")
_RANGE = re.compile(r"([0-9]{0,10})\.\.([0-9]{0,10})")


def parse_shapes(text: str) -> dict[str, ov.PartialShape]:
    """The shapes by input name. A lone shape, which is for every input, has the name ""."""
    entries = list(_ENTRY.finditer(text))
    names = [entry[1] for entry in entries]
    if not entries or "".join(entry[0] for entry in entries) != text:
        raise ConfigError(f"--shape is {text!r}, but must look like [1,128] or ids[1,?],mask[1,1..512]")
    if len(set(names)) < len(names) or ("" in names and len(names) > 1):
        raise ConfigError(f"--shape is {text!r}, but each of several shapes needs the name of a different input")
    sizes = (entry[2].split(",") if entry[2].strip() else [] for entry in entries)
    return {
        name: ov.PartialShape([_dimension(size.strip()) for size in listed])
        for name, listed in zip(names, sizes, strict=True)
    }


def _dimension(text: str) -> ov.Dimension:
    limits = _RANGE.fullmatch(".." if text in ("?", "-1") else text if ".." in text or not text else f"{text}..{text}")
    low, high = (int(limits[1] or 0), int(limits[2] or LARGEST_SIZE)) if limits else (1, 0)
    if limits is None or not low <= high <= LARGEST_SIZE:
        raise ConfigError(f"--shape: {text!r} is no dimension; write a number, ?, or a range such as 1..512")
    return ov.Dimension(low, high if limits[2] else -1)


def reshape(model: ov.Model, shapes: dict[str, ov.PartialShape]) -> None:
    inputs = {
        name: n
        for n, port in enumerate(model.inputs)
        for name in (*port.get_names(), port.get_node().get_friendly_name())
    }
    if unknown := shapes.keys() - {"", *inputs}:
        raise ConfigError(f"--shape: the model has no input {min(unknown)!r}; its inputs are {sorted(inputs)}")
    wanted = (
        dict.fromkeys(range(len(model.inputs)), shapes[""])
        if "" in shapes
        else {inputs[n]: s for n, s in shapes.items()}
    )
    try:
        model.reshape(wanted)
    except RuntimeError as error:
        raise ConfigError(f"--shape doesn't fit the model: {error}") from None
