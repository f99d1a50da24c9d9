"""The disk cache. A missing, damaged or unwritable entry only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from ov_mlir_ext.base import checkout, settings
from ov_mlir_ext.base.folders import cache_root, write_atomically

T = TypeVar("T")
LAYERS = "layers"  # the folder that the GPU plugin reads sources from
TUNINGS = "tunings"  # these entries outlive an upgrade, so they must hold only built-in types

_IN_USE_SECONDS = 600  # another process may be about to read a layer's source, or to rename a partial file
_SLACK = 16  # a trim frees this fraction of the cap, so that few writes need one
_room_left = Counter[Path]()


@cache
def _release() -> bytes:
    """A hash of the whole package and of MLIR's version. Our version number doesn't change in a checkout."""
    digest, root = hashlib.sha256(metadata.version("iree-base-compiler").encode()), checkout.PACKAGE.parent
    walks = (os.walk(top, followlinks=True) for top in (checkout.PACKAGE, *checkout.UNLINKED))
    files = (Path(folder, name).relative_to(root) for walk in walks for folder, _, names in walk for name in names)
    for path in sorted(path for path in files if "__pycache__" not in path.parts):
        digest.update(path.as_posix().encode() + hashlib.sha256((root / path).read_bytes()).digest())
    return digest.digest()


def _path(kind: str, key: Iterable[object]) -> Path | None:
    root = cache_root() if settings.cache_size() else None
    release = b"" if kind == TUNINGS else _release()
    return root and root / kind / hashlib.sha256(release + repr(tuple(key)).encode()).hexdigest()


def _seal(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def load(kind: str, key: Iterable[object]) -> Any | None:
    """The cached value, or None. The parts of a key count by their `repr`."""
    if (path := _path(kind, key)) is None:
        return None
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    if stored[:32] != _seal(path, stored[32:]):
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return pickle.loads(stored[32:])  # only the user can write the folder


def store(kind: str, key: Iterable[object], value: object) -> bool:
    if (path := _path(kind, key)) is None:
        return False
    try:
        content = pickle.dumps(value)
        write_atomically(path, _seal(path, content) + content)
    except (OSError, RecursionError) as error:
        settings.log.debug("an entry for %s isn't cached: %s", kind, error)
        return False
    account_for(path.parents[1], 32 + len(content))
    return True


def cached(kind: str, key: tuple[object, ...], make: Callable[[], T]) -> T:
    value: T | None = load(kind, key)
    if value is None:
        store(kind, key, value := make())
    return value


def account_for(root: Path, written: int) -> None:
    """Keeps the cache under its cap, by removing what was used longest ago."""
    _room_left[root] -= written
    if _room_left[root] >= 0:
        return
    _room_left[root] = settings.cache_size() // _SLACK
    entries = []
    for path in root.glob("*/*"):
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    excess = sum(size for _, size, _ in entries) + _room_left[root] - settings.cache_size()
    for used, size, path in sorted(entries):
        is_in_use = (path.parent.name == LAYERS or path.suffix == ".partial") and used > time.time() - _IN_USE_SECONDS
        if excess > 0 and not is_in_use:
            with contextlib.suppress(OSError):
                path.unlink()
                excess -= size
