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
def _folder() -> Path:
    """Sources keep their paths from run to run, since those end up in what the driver's own cache hashes."""
    folder = platformdirs.user_cache_path("ov-mlir-ext") / "layers"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="ov-mlir-ext-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def store_by_content(content: bytes, suffix: str) -> Path:
    path = _folder() / (hashlib.sha256(content).hexdigest()[:32] + suffix)
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(content)
        os.replace(partial.name, path)
    return path
