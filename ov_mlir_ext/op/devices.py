"""Which OpenCL device runs an op: that of an OpenVINO remote context, or else the best one around."""

from __future__ import annotations

import logging
import re
import weakref
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache

import openvino as ov
import pyopencl as cl

from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import ConfigError, UnusableDeviceError
from ov_mlir_ext.engine.self_check import check_basics
from ov_mlir_ext.op.openvino_patches import keep_plugins_loaded
from ov_mlir_ext.runtime import discovery
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.signals import keeping_signal_handlers


def handle_in(parameters: dict[str, ov.OVAny], name: str) -> int:
    """A pointer among a remote object's parameters, which Python can get at only as text."""
    return _number_in(parameters[name].astype(str)) if name in parameters else 0


@lru_cache(maxsize=256)
def _number_in(text: str) -> int:
    return int(text, 16) if re.fullmatch(r"(0x)?[0-9a-fA-F]+", text) else 0


def device_of_context(context: ov.RemoteContext | cl.CommandQueue) -> Device:
    """A device on the context's queue. The plugin's default context has no queue, so it gets a new one."""
    if isinstance(context, cl.CommandQueue):
        return Device.of(context)
    parameters = context.get_params() if isinstance(context, ov.RemoteContext) else {}
    if not handle_in(parameters, "OCL_CONTEXT"):
        raise ConfigError(
            f"the context must be an OpenCL remote context of the GPU plugin or a pyopencl queue, not {context!r}"
        )
    if queue := handle_in(parameters, "OCL_QUEUE"):
        return Device.of(cl.CommandQueue.from_int_ptr(queue))
    return _device_in(handle_in(parameters, "OCL_CONTEXT"), context.get_device_name())


_adopted: weakref.WeakValueDictionary[tuple[int, str], Device] = weakref.WeakValueDictionary()


def _device_in(context: int, name: str) -> Device:
    """The device in an OpenCL context that has this OpenVINO name.

    OCL_CONTEXT_DEVICE_ID and TILE_ID can't be read back, but the plugin's name for the device follows from them.
    """
    if found := _adopted.get((context, name)):
        return found
    adopted = cl.Context.from_int_ptr(context)
    device = adopted.devices[0]
    if len(adopted.devices) > 1 or name.count(".") > 1:
        default = ov.Core().get_default_context(name)
        device = cl.Context.from_int_ptr(handle_in(default.get_params(), "OCL_CONTEXT")).devices[0]
    try:
        return _adopted.setdefault((context, name), Device.of(cl.CommandQueue(adopted, device)))
    except cl.Error as error:
        raise ConfigError(
            f"no queue can be made for {name} in this context, so give it an OCL_QUEUE: {error}"
        ) from None


def device_for(tensors: Iterable[ov.Tensor | ov.RemoteTensor]) -> Device:
    """The device for an op that isn't bound: that of the remote tensors' context, or else the default."""
    remote = next((tensor for tensor in tensors if isinstance(tensor, ov.RemoteTensor)), None)
    context = 0 if remote is None else handle_in(remote.get_params(), "OCL_CONTEXT")
    return _device_in(context, remote.get_device_name()) if remote is not None and context else default_device()


def default_device() -> Device:
    return device_named(settings.variable("OV_MLIR_DEVICE"))


def device_named(name: str | None) -> Device:
    """The first matching device that passes the self-check. "GPU" and "GPU.N" are OpenVINO's devices.

    `discovery.candidates` has the other spellings.
    """
    found = _first_usable(name)
    if isinstance(found, str):
        raise UnusableDeviceError(found)
    return found


@cache
def _first_usable(name: str | None) -> Device | str:
    """The first matching device that passes the self-check, or the reason why there is none."""
    failures: dict[int, UnusableDeviceError] = {}
    for device in _candidates(name):
        try:
            check_basics(device)
        except UnusableDeviceError as error:
            failures[device.queue.device.int_ptr] = error
            continue
        for failure in failures.values():
            settings.log.warning("%s is used, since %s", device.label, failure)
        if device.info.is_cpu:
            level = logging.INFO if name else logging.WARNING
            settings.log.log(level, "MLIR kernels run on a CPU, %s, which is far slower than a GPU", device.label)
        return device
    return "; ".join(map(str, failures.values()))


def _candidates(name: str | None) -> Iterator[Device]:
    if plugins := _plugin_device(name or "GPU"):
        yield plugins
        if name:
            return
    keep_plugins_loaded()  # so that they are bound to OpenVINO's TBB before Intel's CPU runtime brings another
    for found in discovery.candidates(name):
        with keeping_signal_handlers():
            context = cl.Context([found])  # on some drivers a queue doesn't keep its context alive
        yield Device.of(cl.CommandQueue(context))


@keeping_signal_handlers()
def default_context(core: ov.Core, name: str) -> ov.RemoteContext:
    """The plugin's default context.

    This may be the first call to load a driver, which may take over signal handlers.
    """
    return core.get_default_context(name)


@cache
def _lasting_context(name: str) -> tuple[ov.Core, ov.RemoteContext]:
    """A default context, with a Core that keeps it alive.

    Once no Core is left, the next would get a different one from ours.
    """
    core = ov.Core()
    return core, default_context(core, name)


def _plugin_device(name: str) -> Device | None:
    if not re.fullmatch(r"GPU(\.\d+)*", name.upper()):
        return None
    try:
        return device_of_context(_lasting_context(name.upper())[1])
    except RuntimeError as error:  # how OpenVINO says that the plugin, its driver or the device is missing
        settings.log.debug("the GPU plugin has no device %s: %s", name, error)
        return None
