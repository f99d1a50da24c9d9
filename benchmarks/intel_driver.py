"""Runs Python on Intel's real GPU driver, as one of seven products, on a machine that has no such GPU.

In its null mode the driver checks queries, builds, allocations, arguments and launches, and OpenVINO takes its Intel
path. No command runs, so results are garbage. `tests/support/get-intel-driver .venv/intel` fetches it.
"""

from __future__ import annotations

import importlib
import os
import shlex
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import numpy as np

import ov_mlir_ext
from ov_mlir_ext.base.child import Child
from ov_mlir_ext.engine import self_check
from ov_mlir_ext.engine.launching.single import SingleLaunch
from ov_mlir_ext.engine.launching.watch import Watch
from ov_mlir_ext.program.program import DeviceInfo
from ov_mlir_ext.runtime.discovery import candidates, describe_device

T = TypeVar("T")
FOLDER = Path(__file__).parents[1] / ".venv" / "intel"
OCLOC = FOLDER / "ocloc"
_SECONDS = 1800


@dataclass(frozen=True)
class Product:
    """`device` is the driver's name for it, and `layout` its slices × cores × vector engines."""

    name: str
    device: str
    pci_id: int
    layout: str

    def __str__(self) -> str:
        return self.name.lower().replace(" ", "-")


PRODUCTS = {
    str(product): product
    for product in (
        Product("Arc B", "bmg-g21", 0xE20B, "5x4x8"),
        Product("Lunar Lake", "lnl-m", 0x64A0, "2x4x8"),
        Product("Panther Lake", "ptl-h", 0xB080, "2x6x8"),
        Product("Arc A", "dg2-g10", 0x56A0, "8x4x16"),
        Product("Arrow Lake-H", "arl-h", 0x7D51, "2x4x16"),
        Product("Meteor Lake", "mtl-h", 0x7D55, "2x4x16"),
        Product("Tiger Lake", "tgllp", 0x9A49, "1x6x16"),
    )
}


def call(product: Product, function: Callable[..., T], *arguments: Any, variables: Mapping[str, str] = {}) -> T:
    """Calls the function in a new process on that product, with empty caches unless `variables` name others.

    Any result passes the self-check and the watch on f16's range there, so the verdicts stay out of the user's cache.
    """
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(sys, "executable", _python()):
        Path(folder, "intel.icd").write_text(f"{FOLDER}/root/usr/lib/x86_64-linux-gnu/intel-opencl/libigdrcl.so\n")
        own = dict.fromkeys(["OCL_ICD_VENDORS", "OV_MLIR_CACHE_DIR", "NEO_CACHE_DIR"], folder)
        child = Child(own | _null_mode(product) | dict(variables))
        try:
            result, failure = child.call(_with_any_result_passing, function, arguments, seconds=_SECONDS)
        finally:
            child.stop()
    if failure:
        raise RuntimeError(f"on {product.name}:\n{failure}")
    return result


@cache
def device_info(product: Product) -> DeviceInfo:
    """The product as its driver describes it."""
    return call(product, _device_info)


def _device_info() -> DeviceInfo:
    return describe_device(*candidates("gpu"))


def _null_mode(product: Product) -> dict[str, str]:
    keys = {"NEOReadDebugKeys": 1, "SetCommandStreamReceiver": 5, "UseAubStream": 0}
    keys |= {"EnableTimestampWaitForQueues": 0, "EnableTimestampWaitForEvents": 0}  # only a GPU writes timestamps
    keys |= {"ProductFamilyOverride": product.device, "ForceDeviceId": hex(product.pci_id)}
    return {key: str(value) for key, value in (keys | {"HardwareInfoOverride": product.layout}).items()}


@cache
def _python() -> str:
    """This virtual environment's Python on the driver's C library. Our own child processes start through it too."""
    path, words = Path(sys.prefix, "bin", "python-on-sid"), [FOLDER / "on-sid", os.path.realpath(sys.executable)]
    loader, python = (shlex.quote(str(word)) for word in words)
    script = f'#!/bin/sh\nunset OPENCL_LAYERS LD_PRELOAD\nexec {loader} --argv0 "$0" {python} "$@"\n'
    (fresh := path.with_suffix(f".{os.getpid()}")).write_text(script)
    fresh.chmod(0o755)
    return str(fresh.replace(path))


def _with_any_result_passing(function: Callable[..., T], arguments: tuple[Any, ...]) -> tuple[Any, str]:
    importlib.reload(ov_mlir_ext)  # a `Child` skips the package's __init__
    self_check.relative_error = lambda *_: 0.0
    Watch.verdict = lambda *_: False
    SingleLaunch.notes = lambda _: np.zeros(0, np.uint8)
    try:
        return function(*arguments), ""
    except Exception:
        return None, traceback.format_exc()
