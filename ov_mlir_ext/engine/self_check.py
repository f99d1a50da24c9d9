"""Gives a device its target, after checking once that the target's kernels build there and agree with NumPy."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyopencl as cl

from ov_mlir_ext.base import disk_cache, settings
from ov_mlir_ext.base.difference import relative_error
from ov_mlir_ext.base.errors import DeviceError, MLIRError, UnusableDeviceError, gist
from ov_mlir_ext.compiler.targets import Target, choose_target
from ov_mlir_ext.engine.loaded import CompiledSpec
from ov_mlir_ext.engine.probes import Probe, chain_probes, probes_for
from ov_mlir_ext.engine.spec import spec_of_function
from ov_mlir_ext.engine.stateless import StatelessModel
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.engine.tensors import DeviceArray, HostArray
from ov_mlir_ext.runtime import intel_cpu
from ov_mlir_ext.runtime.device import Device

_PASSED = "passed"

_lock = threading.Lock()
_verdicts: dict[tuple[object, ...], str] = {}


def target_for(device: Device) -> Target:
    """The best target that passes. Raises `UnusableDeviceError` if even the plainest one fails."""
    target = choose_target(device.info, settings.variable("OV_MLIR_TARGET"))
    while (verdict := verdict_on(device, target)) != _PASSED:
        if target.fallback is None:
            cure = intel_cpu.HOW_TO_INSTALL if device.info.is_cpu else "update its OpenCL driver"
            raise UnusableDeviceError(f"{device.label} failed the self-check: {verdict}. To mend that, {cure}")
        target = choose_target(device.info, target.fallback)
    if (wanted := settings.chains()) is not None:
        target = target.with_chains(wanted)
    return target.with_chains(False) if target.uses_chains and not runs_chains(device, target) else target


def runs_chains(device: Device, target: Target) -> bool:
    """Whether chains pass their own check. A device on which they fail loses nothing else."""
    key = device.identity, (chained := target.with_chains(True)), "chains"
    with _lock:
        if key not in _verdicts:
            _verdicts[key] = disk_cache.cached("verdicts", key, lambda: _check(device, chain_probes(chained)))
            if _verdicts[key] != _PASSED:
                message = "chains of kernels failed their self-check on %s, so each is launched singly: %s"
                settings.log.warning(message, device.label, _verdicts[key])
        return _verdicts[key] == _PASSED


def verdict_on(device: Device, target: Target) -> str:
    key = device.identity, target
    with _lock:
        if key not in _verdicts:
            if (verdict := disk_cache.load("verdicts", key)) is None:
                verdict = _check(device, probes_for(target.with_chains(False)))
                # A full disk can fail a build, and that mustn't rule the whole device out for later processes.
                if verdict == _PASSED or target.fallback:
                    disk_cache.store("verdicts", key, verdict)
            _verdicts[key] = verdict
            if verdict != _PASSED and target.fallback:
                message = "the target %s failed its self-check on %s, so %s is used instead: %s"
                settings.log.warning(message, target.name, device.label, target.fallback, verdict)
        return _verdicts[key]


def _check(device: Device, probes: Sequence[Probe]) -> str:
    try:
        checks = [(probe, _compiled(device, probe)) for probe in probes]
        device.build((kernel for _, compiled in checks for kernel in compiled.kernels), wide_index=False)
    except MLIRError as error:
        settings.log.debug("the self-check of %s: %s", probes[0].options.target.name, error)
        return f"a kernel failed to build ({gist(error)})"
    for probe, compiled in checks:
        try:
            results = _run(probe, compiled)
        except (MLIRError, cl.Error) as error:
            return f"a kernel failed to run ({gist(error)})"
        for (name, (expected, tolerance)), actual in zip(probe.expected.items(), results, strict=True):
            if not (difference := relative_error(actual.astype(np.float64), expected)) <= tolerance:
                return f"its {name} differs from NumPy's by {difference:.1e}"
    return _PASSED


def _compiled(device: Device, probe: Probe) -> CompiledSpec:
    options = probe.options
    spec = spec_of_function(StoredFunction(probe.text, options.precision), options.constants)
    return CompiledSpec(replace(spec, f16_range=options.f16_range), device, options.target, [probe.program])


def _run(probe: Probe, compiled: CompiledSpec) -> list[np.ndarray]:
    weights = {n: probe.inputs[n].reshape(-1).view(np.uint8) for n in probe.options.constants}
    spec = compiled.spec
    inputs = [HostArray(probe.inputs[n].view(spec.inputs[own].type.numpy_type)) for n, own in spec.step.inputs]
    # Start from NaN. Scratch memory may hold an earlier probe's results, which would hide a kernel that writes nothing.
    outputs = [
        DeviceArray.of(compiled.device, np.full(expected.shape, np.nan, port.type.numpy_type))
        for (expected, _), port in zip(probe.expected.values(), spec.outputs, strict=True)
    ]
    StatelessModel(loaded := compiled.load([weights])).run(inputs, outputs)
    if probe.options.target.uses_chains and loaded.runners[0].chosen.table is None:
        raise DeviceError("its chain gave up, or has no schedule")
    return [output.read() for output in outputs]
