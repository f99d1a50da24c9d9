"""What tuning found, by device and driver. Every later compilation reads it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ov_mlir_ext import _cache
from ov_mlir_ext import _settings as settings
from ov_mlir_ext._program import Kernel, Program
from ov_mlir_ext._properties import is_gpu
from ov_mlir_ext._stored import StoredFunction
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.runtime.device import Device

Key = tuple[object, ...]
Ratios = Mapping[int, float]  # each tried variant's time over the default's, infinite for one that was rejected
_LEAST_GAIN = 0.98  # less than this is noise
_unsaved: dict[Key, Any] = {}  # where the disk cache is off or full


@dataclass(frozen=True)
class Verdict:
    """A model's time with a partition on MLIR, and with it native. A `note` says why it can't be native."""

    mlir_ms: float | None = None
    native_ms: float | None = None
    note: str = ""

    @property
    def is_native(self) -> bool:
        return not self.note and (self.native_ms or 0) < _LEAST_GAIN * (self.mlir_ms or 0)


def _load(*key: object) -> Any:
    return _unsaved[key] if key in _unsaved else _cache.load("tunings", key)


def _store(value: object, *key: object) -> None:
    _unsaved.pop(key, None)
    if not _cache.store("tunings", key, value):
        if not _unsaved:
            settings.log.warning("the cache can't be written, so what tuning finds lasts only for this process")
        _unsaved[key] = value


def ratios_of(device: Device, default: Kernel) -> Ratios:
    return _load(device.identity, default.digest) or {}


def keep_ratios(device: Device, default: Kernel, ratios: Ratios) -> None:
    _store(dict(ratios), device.identity, default.digest)


def winner(ratios: Ratios) -> int:
    return min((variant for variant in ratios if ratios[variant] < _LEAST_GAIN), key=ratios.__getitem__, default=0)


def tuned_program(device: Device, function: StoredFunction, options: Options) -> Program:
    program = function.compile_with(options)
    kernels = dict.fromkeys(launch.kernel for launch in program.launches)
    variants = tuple((kernel.digest, variant) for kernel in kernels if (variant := winner(ratios_of(device, kernel))))
    return function.compile_with(replace(options, variants=variants)) if variants else program


def partition_key(device: Device, host: str, function: StoredFunction) -> Key:
    return device.identity, "GPU" if is_gpu(host) else host, function.text, function.precision


def verdict_on(key: Key) -> Verdict | None:
    verdict: Verdict | None = _load(*key)
    return verdict


def keep_verdict(key: Key, verdict: Verdict) -> None:
    _store(verdict, *key)


def assume(key: Key, is_native: bool) -> None:
    """In this process alone."""
    _unsaved[key] = Verdict(1, 0 if is_native else 1)
