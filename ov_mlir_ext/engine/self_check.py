"""Gives a device its target, after checking once that the target's kernels build there and agree with NumPy."""

from __future__ import annotations

import threading

import numpy as np
import pyopencl as cl

from ov_mlir_ext.base import disk_cache, settings
from ov_mlir_ext.base.difference import relative_error
from ov_mlir_ext.base.errors import MLIRError, UnusableDeviceError, gist
from ov_mlir_ext.compiler.pipeline import compile_cached
from ov_mlir_ext.compiler.targets import Target, choose_target
from ov_mlir_ext.engine.probes import Probe, probes_for
from ov_mlir_ext.program.dtypes import numpy_type
from ov_mlir_ext.program.program import Program
from ov_mlir_ext.runtime import intel_cpu
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.executable import Executable

_PASSED = "passed"

_lock = threading.Lock()
_verdicts: dict[tuple[str, Target], str] = {}


def target_for(device: Device) -> Target:
    """The best target that passes. Raises `UnusableDeviceError` if even the plainest one fails."""
    target = choose_target(device.info, settings.variable("OV_MLIR_TARGET"))
    while (verdict := verdict_on(device, target)) != _PASSED:
        if target.fallback is None:
            cure = intel_cpu.HOW_TO_INSTALL if device.info.is_cpu else "update its OpenCL driver"
            raise UnusableDeviceError(f"{device.label} failed the self-check: {verdict}. To mend that, {cure}")
        target = choose_target(device.info, target.fallback)
    return target


def verdict_on(device: Device, target: Target) -> str:
    key = device.identity, target
    with _lock:
        if key not in _verdicts:
            if (verdict := disk_cache.load("verdicts", key)) is None:
                verdict = _check(device, target)
                # A full disk can fail a build, and that mustn't rule the whole device out for later processes.
                if verdict == _PASSED or target.fallback:
                    disk_cache.store("verdicts", key, verdict)
            _verdicts[key] = verdict
            if verdict != _PASSED and target.fallback:
                message = "the target %s failed its self-check on %s, so %s is used instead: %s"
                settings.log.warning(message, target.name, device.label, target.fallback, verdict)
        return _verdicts[key]


def _check(device: Device, target: Target) -> str:
    try:
        programs = [(probe, compile_cached(probe.text, probe.options)) for probe in probes_for(target)]
        device.build((launch.kernel for _, program in programs for launch in program.launches), wide_index=False)
    except MLIRError as error:
        settings.log.debug("the self-check of %s: %s", target.name, error)
        return f"a kernel failed to build ({gist(error)})"
    for probe, program in programs:
        try:
            results = _run(device, probe, program)
        except (MLIRError, cl.Error) as error:
            return f"a kernel failed to run ({gist(error)})"
        for (name, (expected, tolerance)), actual in zip(probe.expected.items(), results, strict=True):
            if not (difference := relative_error(actual.astype(np.float64), expected)) <= tolerance:
                return f"its {name} differs from NumPy's by {difference:.1e}"
    return _PASSED


def _run(device: Device, probe: Probe, program: Program) -> list[np.ndarray]:
    inputs = [array.reshape(-1).view(np.uint8) for array in probe.inputs]
    executable = Executable(program, device, {n: inputs[n] for n in probe.options.constants})
    plan, ports = executable.plan(probe.shapes), program.interface.outputs
    # Start from NaN. Scratch memory may hold an earlier probe's results, which would hide a kernel that writes nothing.
    results = [
        np.full(shape, np.nan, numpy_type(port.dtype)) for shape, port in zip(plan.output_shapes, ports, strict=True)
    ]
    views = [result.reshape(-1).view(np.uint8) for result in results]
    buffers = [*map(device.upload, views)]
    events = executable.run(plan, inputs, buffers)
    for view, buffer in zip(views, buffers, strict=True):
        cl.enqueue_copy(device.queue, view, buffer, wait_for=events[-1:])
    return results
