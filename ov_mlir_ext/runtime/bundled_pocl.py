"""Keeps the PoCL from PyPI from crashing on AMD's Zen 4.

Its LLVM takes that CPU for a Zen 3, but it links built-in functions that need AVX-512, and the process aborts.
It finds those beside the path that it was loaded from. So we load it first, through links that have AVX2 there.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from importlib.util import find_spec
from pathlib import Path

from ov_mlir_ext.base.folders import temporary_folders

_DATA = Path("pocl_binary_distribution", ".libs")
_repairs: list[bool] = []  # whether each succeeded


def is_zen4(cpu_info: str) -> bool:
    return all(re.search(mark, cpu_info) for mark in ("AuthenticAMD", r"cpu family\s*: 25\b", r"\bavx512f\b"))


def is_affected(platform_version: str) -> bool:
    return bool(_repairs) and "PoCL 3.0" in platform_version and "LLVM 14" in platform_version


def would_crash(platform_version: str) -> bool:
    """Whether this is a PoCL that needs the repair, and was loaded before we could make it."""
    return is_affected(platform_version) and not all(_repairs)


def repair() -> None:
    try:
        with Path("/proc/cpuinfo").open(encoding="utf-8") as file:
            pyopencl = find_spec("pyopencl") if is_zen4(file.read(8192)) else None
    except OSError:
        return
    for library in Path(pyopencl.origin).parent.glob(".libs/libpocl*.so") if pyopencl and pyopencl.origin else ():
        _repairs.append(not _is_loaded(library) and _load_through_links(library))


def _load_through_links(library: Path) -> bool:
    for folder in temporary_folders():
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(_linked(library, folder)))
            # Its cache doesn't know which built-in functions a program got.
            os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-DAVX2_BUILT_INS")
            return True
    return False


def _is_loaded(library: Path) -> bool:
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL(str(library), os.RTLD_NOLOAD))
    return False


def _linked(library: Path, folder: Path) -> Path:
    site = library.parents[2]
    for file in (library, *(path for path in (site / _DATA).rglob("*") if path.is_file())):
        link = folder / file.relative_to(site)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file.with_name(file.name.replace("-avx512.", "-avx2.")))
    return folder / library.relative_to(site)
