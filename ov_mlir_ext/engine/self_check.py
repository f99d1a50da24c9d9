"""Gives a device its target. Before the first kernel uses a feature, its probes must agree with NumPy there."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import pyopencl as cl

from ov_mlir_ext.base import disk_cache, progress, settings
from ov_mlir_ext.base.difference import relative_error
from ov_mlir_ext.base.errors import DeviceError, MLIRError, UnusableDeviceError, gist
from ov_mlir_ext.compiler.targets import Target, choose_target
from ov_mlir_ext.engine.checks import checks_of
from ov_mlir_ext.engine.loaded import CompiledSpec, Vouch, build_together
from ov_mlir_ext.engine.probes import Probe
from ov_mlir_ext.engine.spec import ModelSpec, spec_of_function
from ov_mlir_ext.engine.stateless import StatelessModel
from ov_mlir_ext.engine.stored_function import StoredFunction
from ov_mlir_ext.engine.tensors import DeviceArray, HostArray
from ov_mlir_ext.program import features
from ov_mlir_ext.program.kernel import Kernel
from ov_mlir_ext.runtime import intel_cpu
from ov_mlir_ext.runtime.device import Device

T = TypeVar("T")
Verdicts = dict[str, str]  # by the feature: why it failed, or nothing if it passed
_CHAINS = features.CHAINS, features.CHAINS_OF_TILES
# Other programs may have filled the card, so a later process tries again.
_LACKED_MEMORY = re.compile("OUT_OF_HOST_MEMORY|MEM_OBJECT_ALLOCATION_FAILURE")

_verdicts: dict[tuple[str, Target], Verdicts] = {}
_reported: set[str] = set()


class _LostFeatureError(DeviceError):
    pass


def with_best_target(device: Device, make: Callable[[Target, Vouch], T]) -> T:
    """Calls `make` with a target, and with the function that must vouch for its kernels before they run.

    If a feature that they use fails then, it calls `make` again with a target that lacks it.
    """
    target = likely_target(device)
    while True:
        try:
            return make(target, partial(_vouch, device, target))
        except _LostFeatureError:
            if target == (target := likely_target(device)):
                raise


def built_for(spec: ModelSpec, device: Device, adapt: Callable[[Target], Target] = lambda own: own) -> CompiledSpec:
    def build(target: Target, vouch: Vouch) -> CompiledSpec:
        build_together([compiled := CompiledSpec(spec, device, adapt(target), vouch=vouch)])
        return compiled

    return with_best_target(device, build)


def target_for(device: Device) -> Target:
    """The best target whose features have all passed, for callers that don't know their kernels yet."""

    def checked(target: Target, _: Vouch) -> Target:
        require(device, target, [name for name in checks_of(target) if target.uses_chains or name not in _CHAINS])
        return target

    return with_best_target(device, checked)


def check_basics(device: Device) -> None:
    """Raises `UnusableDeviceError` if even the plainest target fails."""
    with_best_target(device, lambda target, _: require(device, target, [features.BASICS]))


def runs_chains(device: Device, target: Target) -> bool:
    try:
        require(device, target, _CHAINS)
    except _LostFeatureError:
        return False
    return True


def likely_target(device: Device) -> Target:
    """The best target, without the features that are known to fail."""
    target, setbacks = _after_failures(device)
    for setback in (x for x in setbacks if device.identity + x not in _reported):
        _reported.add(device.identity + setback)
        settings.log.warning("on %s, %s", device.label, setback)
    return target


def setbacks_of(device: Device) -> list[str]:
    return _after_failures(device)[1]


def _after_failures(device: Device) -> tuple[Target, list[str]]:
    def described(name: str | None) -> Target:
        own = choose_target(device.info, name)
        return own if (wanted := settings.chains()) is None else own.with_chains(wanted)

    target, setbacks = described(settings.variable("OV_MLIR_TARGET")), list[str]()
    while True:
        known, checks = _known(device, target), checks_of(target)
        failed = (name for name, check in checks.items() if known.get(name) and check.without != target)
        if (name := next(failed, None)) is None:
            return target, setbacks
        if rest := checks[name].without:
            setbacks.append(f"kernels do without {name}, which failed the self-check: {known[name]}")
        elif target.fallback:
            rest = described(target.fallback)
            setbacks.append(f"the target {target.name} failed its self-check, so {rest.name} is used: {known[name]}")
        else:
            cure = intel_cpu.HOW_TO_INSTALL if device.info.is_cpu else "update its OpenCL driver"
            raise UnusableDeviceError(f"{device.label} failed the self-check: {known[name]}. To mend that, {cure}")
        target = rest


def _known(device: Device, target: Target) -> Verdicts:
    if (key := (device.identity, target.with_chains(False))) not in _verdicts:
        _verdicts.setdefault(key, disk_cache.load("verdicts", key) or {})
    return _verdicts[key]


def _vouch(device: Device, target: Target, kernels: Collection[Kernel], builds_them: bool) -> None:
    used = {features.BASICS}.union(*(kernel.features for kernel in kernels))
    require(device, target, used, kernels if builds_them else ())


def unchecked(device: Device, target: Target, used: Collection[str]) -> list[str]:
    return [name for name in checks_of(target) if name in used and name not in _known(device, target)]


def require(device: Device, target: Target, used: Collection[str], others: Collection[Kernel] = ()) -> None:
    """Checks those of the features that have no verdict yet. The `others` are built beside their probes."""
    known, wanted = _known(device, target), [name for name in checks_of(target) if name in used]
    if unchecked(device, target, used):
        device.start_building(others)
        with device.lock:  # a lock of our own would be taken in the other order by a model that widens
            key = device.identity, target.with_chains(False)
            known |= (disk_cache.load("verdicts", key) or {}) | known  # another process may have found more
            known |= _check(device, target, unchecked(device, target, used), others)
            # A full disk can fail a build, and that mustn't rule the whole device out for later processes.
            if target.fallback or not known.get(features.BASICS):
                lasting = {name: why for name, why in known.items() if not _LACKED_MEMORY.search(why)}
                disk_cache.store("verdicts", key, lasting)
    for name in filter(known.get, wanted):
        raise _LostFeatureError(
            f"{name} failed the self-check on {device.label}: {known[name]}. Compile the model again"
        )


def _check(device: Device, target: Target, names: Sequence[str], others: Collection[Kernel]) -> Verdicts:
    progress.now("checking the device")
    verdicts, checks = Verdicts(), dict[str, list[tuple[Probe, CompiledSpec]]]()
    for name in names:
        try:
            probes = [make() for make in checks_of(target)[name].probes]
            checks[name] = [(probe, _compiled(device, probe)) for probe in probes]
            device.start_building(kernel for _, compiled in checks[name] for kernel in compiled.kernels)
        except MLIRError as error:
            verdicts[name] = f"a kernel failed to build ({gist(error)})"
    kernels = [kernel for own in checks.values() for _, compiled in own for kernel in compiled.kernels]
    device.try_to_build([*others, *kernels], wide_index=False)
    return verdicts | {name: next(filter(None, (_failure(*x) for x in own)), "") for name, own in checks.items()}


def _failure(probe: Probe, compiled: CompiledSpec) -> str:
    try:
        compiled.device.build(compiled.kernels, wide_index=False)
    except MLIRError as error:
        settings.log.debug("the self-check of %s: %s", compiled.target.name, error)
        return f"a kernel failed to build ({gist(error)})"
    try:
        results = _run(probe, compiled)
    except (MLIRError, cl.Error) as error:
        return f"a kernel failed to run ({gist(error)})"
    for (name, (expected, tolerance)), actual in zip(probe.expected.items(), results, strict=True):
        if not (difference := relative_error(actual.astype(np.float64), expected)) <= tolerance:
            return f"its {name} differs from NumPy's by {difference:.1e}"
    return ""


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
