"""The folder for generated files, which only the user can write."""

from __future__ import annotations

import atexit
import hashlib
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import platformdirs


@cache
def folder_for(kind: str) -> Path:
    """Files keep their paths from run to run, since a source's path ends up in what the driver's own cache hashes."""
    folder = platformdirs.user_cache_path("ov-mlir-ext") / kind
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="ov-mlir-ext-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
        partial.write(content)
    os.replace(partial.name, path)


def store_by_content(content: bytes, suffix: str) -> Path:
    path = folder_for("layers") / (hashlib.sha256(content).hexdigest()[:32] + suffix)
    if not path.is_file() or path.read_bytes() != content:
        write_atomically(path, content)
    return path
