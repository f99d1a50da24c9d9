"""Starts a model on a draft of its programs, and brings in the full ones once a child process has built them.

A draft has no chains, and one tiling for each dynamic GEMM. It serves every shape, so no call waits. The child only
fills the disk cache: compiling in this process would hold the GIL against the user's calls.
"""

from __future__ import annotations

import atexit
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pyopencl as cl

from ov_mlir_ext.base import disk_cache, settings
from ov_mlir_ext.base.child import Child
from ov_mlir_ext.base.collector import collector_paused
from ov_mlir_ext.base.errors import gist
from ov_mlir_ext.base.worker import Workers
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.engine import self_check
from ov_mlir_ext.engine.loaded import CompiledSpec, LoadedModel, ThroughCache, Vouch, build_together
from ov_mlir_ext.engine.spec import ModelSpec
from ov_mlir_ext.runtime import discovery
from ov_mlir_ext.runtime.builders import threads_limited_to
from ov_mlir_ext.runtime.device import Device

_SECONDS_WITH_THE_GIL = 1e-4
_one_at_a_time: list[Workers] = []
_in_the_driver = threading.Lock()
atexit.register(_in_the_driver.acquire, timeout=30)  # a driver that is unloaded during a build may crash


def may_draft(specs: Sequence[ModelSpec], device: Device, target: Target) -> bool:
    """Whether a child can hand over the full programs, and hasn't done so before."""
    is_built = disk_cache.load("built", _key(specs, device, target))
    return is_built is None and not settings.dump_folder() and disk_cache.store("built", ["any"], True)


def complete_later(models: Sequence[LoadedModel], through_cache: ThroughCache | None) -> Future[None]:
    """Starts to replace the drafts. The result is there when that has ended, also if the models had to keep them."""
    if not _one_at_a_time:
        _one_at_a_time.append(Workers(1, "ov_mlir_ext drafts"))
    specs, device = [model.spec for model in models], models[0].device
    return _one_at_a_time[0].submit(partial(_complete, [*map(weakref.ref, models)], specs, device, through_cache))


def _key(specs: Sequence[ModelSpec], device: Device, target: Target) -> tuple[object, ...]:
    return device.identity, target, *(spec.cache_key for spec in specs)


def _complete(
    models: Sequence[Callable[[], LoadedModel | None]],
    specs: list[ModelSpec],
    device: Device,
    cache: ThroughCache | None,
) -> None:
    child = Child()
    try:
        if any(model() for model in models):
            child.call(_build_into_the_cache, [replace(x, inputs=(), outputs=()) for x in specs], device.label)
            child.stop()
        with _in_the_driver, threads_limited_to(1), collector_paused(), _yielding_the_gil():
            full = self_check.with_best_target(device, partial(_built, specs, device, cache)) if models[0]() else []
            for model, compiled in zip((model() for model in models), full, strict=False):
                if model is not None:
                    model.complete(compiled)
    except Exception as error:
        settings.log.warning("%r keeps its first, slower kernels, since %s", specs[0].name, gist(error))
    finally:
        child.stop()


@contextmanager
def _yielding_the_gil() -> Iterator[None]:
    """A call lets go of the GIL a dozen times, and would wait Python's usual 5 ms each time to get it back."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SECONDS_WITH_THE_GIL))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def _built(
    specs: Sequence[ModelSpec], device: Device, through_cache: ThroughCache | None, target: Target, vouch: Vouch
) -> list[CompiledSpec]:
    build_together(compiled := [CompiledSpec(spec, device, target, vouch=vouch) for spec in specs], through_cache)
    disk_cache.store("built", _key(specs, device, target), True)
    return compiled


def _build_into_the_cache(specs: Sequence[ModelSpec], label: str) -> None:
    """Runs in the child, which finishes this even if its parent ends."""
    found = next(own for own in discovery.all_devices().values() if discovery.label(own) == label)
    context = cl.Context([found])
    device = Device.of(cl.CommandQueue(context))
    with threads_limited_to(1):  # on NVIDIA each helper would take memory on a card that now holds the model
        self_check.with_best_target(device, partial(_built, specs, device, None))
