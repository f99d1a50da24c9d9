"""Where generated files go: folders that only the user can write."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import platformdirs

from ov_mlir_ext.base import settings

_NAME = "ov-mlir-ext"
# For a full disk, or on Windows for a user whose name isn't ASCII.
_LAST_RESORT = os.path.expandvars(r"%SystemRoot%\Temp") if sys.platform == "win32" else "/dev/shm"
_PROBE_BYTES = 64 * 1024
_LONGEST_PATH = 32768


def cache_root() -> Path | None:
    """The cache's folder.

    It is a subfolder even of one that the user chose, since trimming the cache deletes what it finds.
    """
    parent = settings.variable("OV_MLIR_CACHE_DIR")
    return _if_private(Path(parent).expanduser().absolute() / _NAME if parent else platformdirs.user_cache_path(_NAME))


@cache
def _if_private(folder: Path) -> Path | None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if hasattr(os, "geteuid"):  # on Windows, a folder under the user's profile is private
            if folder.stat().st_uid != os.geteuid():
                raise PermissionError("it belongs to another user")
            if folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH | stat.S_IXGRP | stat.S_IXOTH):
                _close_to_others(folder)
    except OSError as error:
        settings.log.warning("nothing is cached in %s: %s", folder, error)
        return None
    return folder


def _close_to_others(folder: Path) -> None:
    """Makes the folder private, and empties it, since what others may have written there can't be trusted."""
    folder.chmod(0o700)
    for entry in folder.iterdir():
        shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()


def temporary_folders() -> Iterator[Path]:
    """Folders to use when the cache can't be written. They last until the process ends."""
    for parent in (None, _LAST_RESORT):
        with contextlib.suppress(OSError):
            yield _temporary_folder(parent)


@cache
def _temporary_folder(parent: str | None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"{_NAME}-", dir=parent))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def for_narrow_apis(path: Path) -> Path:
    """A spelling of an existing path that C's `fopen` takes as UTF-8. Windows reads it in the ANSI code page."""
    if sys.platform == "win32" and not str(path).isascii():
        short = ctypes.create_unicode_buffer(_LONGEST_PATH)
        if not (ctypes.windll.kernel32.GetShortPathNameW(str(path), short, _LONGEST_PATH) and short.value.isascii()):
            raise OSError(f"{path} has no name in ASCII")
        return Path(short.value)
    return path


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, partial = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    except OSError:
        Path(partial).unlink(missing_ok=True)
        raise


def _takes_writes(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_PROBE_BYTES))
    except OSError:
        return False
    return True


def redirect_other_caches() -> None:
    """Keeps pyopencl and PoCL from failing where the user's cache folder can't be written."""
    if not _takes_writes(platformdirs.user_cache_path()):
        os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
        if folder := next(filter(_takes_writes, temporary_folders()), None):
            os.environ.setdefault("POCL_CACHE_DIR", str(folder / "pocl"))
