"""What tuning found, by device and driver. Every later compilation reads it.

Records name kernels by the digest of their source, so after an upgrade they still hold for those that didn't change.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

from ov_mlir_ext.base import disk_cache, settings
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.program.program import Program
from ov_mlir_ext.runtime.device import Device

Key = tuple[object, ...]
Ratios = Mapping[int, float]  # each tried variant's time over the default's, infinite for one that was rejected
CHAINS = "chains"  # in place of a host, for the verdict on a function's chains
_LEAST_GAIN = 0.98  # less than this is noise
_unsaved: dict[Key, Any] = {}  # where the disk cache is off or full
_assumed: dict[Key, Verdict] = {}


@dataclass(frozen=True)
class Verdict:
    """A model's time as it is by default, and the other way. A `note` says why it can't take that.

    For a partition the other way is native. For `CHAINS` it is the opposite of what the cost model chose.
    """

    default_ms: float | None = None
    other_ms: float | None = None
    note: str = ""

    @property
    def prefers_the_other(self) -> bool:
        return not self.note and (self.other_ms or 0) < _LEAST_GAIN * (self.default_ms or 0)


def _load(*key: object) -> Any:
    return _unsaved[key] if key in _unsaved else disk_cache.load(disk_cache.TUNINGS, key)


def _store(value: object, *key: object) -> None:
    _unsaved.pop(key, None)
    if not disk_cache.store(disk_cache.TUNINGS, key, value):
        if not _unsaved:
            settings.log.warning("the cache can't be written, so what tuning finds lasts only for this process")
        _unsaved[key] = value


def ratios_of(device: Device, default: Kernel) -> Ratios:
    return _load(device.identity, default.digest, default.variants) or {}


def keep_ratios(device: Device, default: Kernel, ratios: Ratios) -> None:
    _store(dict(ratios), device.identity, default.digest, default.variants)


def winner(ratios: Ratios) -> int:
    return min((variant for variant in ratios if ratios[variant] < _LEAST_GAIN), key=ratios.__getitem__, default=0)


def tuned_program(device: Device, function: StoredFunction, options: Options) -> Program:
    """Compiles with the variants that tuning chose on this device, and the defaults for kernels that it hasn't seen."""
    program = function.compile_with(options)
    kernels = dict.fromkeys(launch.kernel for launch in program.launches)
    variants = tuple((kernel.digest, variant) for kernel in kernels if (variant := winner(ratios_of(device, kernel))))
    tuned = replace(options, variants=variants)
    verdict = verdict_on(device, CHAINS, function, options) if settings.chains() is None else None
    if verdict and verdict.prefers_the_other:
        tuned = replace(tuned, target=options.target.with_chains(not program.chains))
    return program if tuned == options else function.compile_with(tuned)


def partition_key(device: Device, host: str, function: StoredFunction) -> Key:
    """The key of a partition's verdict. `host` is the OpenVINO device, and "GPU" for any of the GPU plugin's."""
    return device.identity, host, function.text, function.precision, function.activation_scale


def _kernel_digests(function: StoredFunction, options: Options) -> list[str]:
    return [launch.kernel.digest for launch in function.compile_with(options).launches]


def verdict_on(device: Device, host: str, function: StoredFunction, options: Options) -> Verdict | None:
    """What tuning found for a partition, or None unless it timed the very kernels that these options give."""
    key = partition_key(device, host, function)
    if key in _assumed:
        return _assumed[key]
    fields, digests = _load(*key) or (None, None)
    return Verdict(*fields) if fields and digests == _kernel_digests(function, options) else None


def keep_verdict(device: Device, host: str, function: StoredFunction, options: Options, verdict: Verdict) -> None:
    _store((astuple(verdict), _kernel_digests(function, options)), *partition_key(device, host, function))


def assume(key: Key, is_the_other: bool) -> None:
    """Forces a verdict in this process alone, so that a comparison can compile the model both ways."""
    _assumed[key] = Verdict(1, 0 if is_the_other else 1)
