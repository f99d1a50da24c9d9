"""The files that make up a model, which no command may write over."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path

import click

# In an ONNX file, the key "location", and then the length of its value as a varint.
_EXTERNAL_DATA = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")
_IR_START = re.compile(rb"(\xef\xbb\xbf)?\s*<")


def models_in(path: Path) -> dict[str, Path]:
    """The model at `path`, or those in a folder that optimum-intel exported, by name. Tokenizers don't run on a GPU."""
    if not path.is_dir():
        return {path.name: path}
    found = (x for x in sorted(path.rglob("openvino*.xml")) if "tokenizer" not in x.name)
    if not (models := {x.relative_to(path).as_posix(): x for x in found}):
        raise click.UsageError(f"the folder {str(path)!r} has no openvino*.xml, so optimum-intel didn't export it")
    return models


def files_of(model: Path) -> set[Path]:
    """The model's own file, and those that hold its weights."""
    if not model.stat().st_size:
        return {model}
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if _IR_START.match(data):
            return {model, model.with_suffix(".bin")}
        spans = [(found.end(), found[1]) for found in _EXTERNAL_DATA.finditer(data)]
        names = {data[at : at + sum((x & 127) << 7 * n for n, x in enumerate(length))] for at, length in spans}
    return {model, *(model.parent / os.fsdecode(name) for name in names)}


def refuse_to_overwrite(model: str, written: Iterable[str | Path]) -> None:
    if existing := [*filter(os.path.exists, written)]:
        own = [*filter(os.path.exists, files_of(Path(model)))]
        if clash := next((path for path in existing if any(os.path.samefile(path, x) for x in own)), None):
            raise click.UsageError(f"writing {str(clash)!r} would overwrite the model, which couldn't be recovered")
