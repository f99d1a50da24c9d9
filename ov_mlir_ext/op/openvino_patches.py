"""Everything that we change in OpenVINO, and why. `install()` and `api/genai/` aside, other code leaves it alone.

On import:
- `Core.add_extension` and `OpExtension` notice our op. OpenVINO offers an extension no hook into `compile_model`.
- `RemoteTensor` remembers which tensors are parts of others. Such a part reports its owner's handle and no offset,
  so a kernel would silently read the wrong place.

Once one of our ops exists, because OpenVINO's threads then call into Python:
- `Core.compile_model` keeps AUTO from compiling such a model in the background.
- The plugins stay loaded, and requests in flight are awaited at exit.

Once a model takes the resident route, or has dynamic layers inside the plugin:
- An `AsyncInferQueue` for such a model becomes one of ours. The stock one makes its requests in C++, where remote
  tensors and states wouldn't reach us, and our errors wouldn't reach the user.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import weakref
from collections.abc import Callable, Mapping
from functools import cache, wraps
from pathlib import Path
from typing import Any

import openvino as ov

_CORES = (ov.Core,)  # in a tuple, since `install` replaces each global that holds the stock class
partial_remote_tensors: weakref.WeakSet[ov.RemoteTensor] = weakref.WeakSet()


def wraps_method(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator that patches a method.

    The decorated function takes the method's place, and gets the old method as its first argument.
    """

    def replace(wrapper: Callable[..., Any]) -> None:
        stock = getattr(owner, name)
        setattr(owner, name, wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs)))

    return replace


def extend(instance: object, ours: type) -> None:
    """Gives an object our methods. A user's subclass keeps its own, and their `super()` calls reach ours."""
    users: type = type(instance)
    instance.__class__ = _extended(users, ours)


@cache
def _extended(users: type, ours: type) -> type:
    if issubclass(ours, users):
        return ours
    return type(users)(users.__name__, (users, ours), {"__module__": users.__module__})


def patch_on_import(op: type, adopt: Callable[[ov.Core], None], on_extension: Callable[[], None]) -> None:
    """Patches OpenVINO to notice our op.

    `adopt` is called with each Core that is given `op`, and `on_extension` when an `OpExtension` is made of it.
    """
    extensions: weakref.WeakSet[ov.OpExtension] = weakref.WeakSet()

    def is_op(value: object) -> bool:
        return isinstance(value, type) and issubclass(value, op)

    @wraps_method(ov.OpExtension, "__init__")
    def remember_extension(stock: Any, self: ov.OpExtension, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if any(map(is_op, (*args, *kwargs.values()))):
            extensions.add(self)
            on_extension()

    @wraps_method(*_CORES, "add_extension")
    def add_extension(stock: Any, self: ov.Core, *args: Any, **kwargs: Any) -> None:
        values = (*args, *kwargs.values())
        given = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
        if not any(is_op(item) or (isinstance(item, ov.OpExtension) and item in extensions) for item in given):
            stock(self, *args, **kwargs)
            return
        for item in given:
            stock(self, item)
        adopt(self)

    @wraps_method(ov.RemoteTensor, "__init__")
    def remember_part(stock: Any, self: ov.RemoteTensor, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)  # whole tensors come from a context, and don't pass through here
        partial_remote_tensors.add(self)


@cache
def patch_for_python_ops(op: type) -> None:
    @wraps_method(*_CORES, "compile_model")
    def compile_model(
        stock: Any, self: ov.Core, model: Any, device_name: Any = None, config: Any = None, **kwargs: Any
    ) -> ov.CompiledModel:
        """Keeps AUTO from compiling a model with our ops in the background.

        AUTO's background compilation needs the GIL, and dropping the model waits for it with the GIL held.
        """
        device, given = (None, device_name) if isinstance(device_name, Mapping) else (device_name, config)
        is_auto = device is None or (isinstance(device, str) and device.partition(":")[0] == "AUTO")
        is_model = isinstance(model, ov.Model | ov._pyopenvino.Model)
        if is_auto and is_model and any(isinstance(node, op) for node in model.get_ops()):
            device_name, config = device or "AUTO", {**(given or {}), "ENABLE_STARTUP_FALLBACK": False}
        return stock(self, model, device_name, config, **kwargs)

    atexit.register(_finish_requests)


@cache
def patch_infer_queue(
    our_model: type, our_queue: type, open_: Callable[[Any, Any, int], None], has_own_requests: bool = False
) -> None:
    @wraps_method(ov.AsyncInferQueue, "__init__")
    def make_queue(stock: Any, self: ov.AsyncInferQueue, model: ov.CompiledModel, jobs: int = 0) -> None:
        stock(self, model, min(jobs, 1) if has_own_requests and isinstance(model, our_model) else jobs)
        if isinstance(model, our_model):
            extend(self, our_queue)
            open_(self, model, jobs)


def _finish_requests() -> None:
    """Waits for all requests in flight.

    The process aborts if one of OpenVINO's threads calls a Python op while the interpreter closes.
    """
    for found in gc.get_objects():
        if issubclass(type(found), ov.InferRequest):
            _finish(found)
        elif issubclass(type(found), ov.AsyncInferQueue):
            # Not `wait_all`, which aborts the process if it has raised a callback's error before.
            for request in found:
                _finish(request)


def _finish(request: ov.InferRequest) -> None:
    with contextlib.suppress(Exception):  # its failure is no longer anyone's concern
        request.wait()


@cache
def keep_plugins_loaded() -> bool:
    """Loads the plugins for good.

    The nodes before an op may outlive its Core, and freeing them runs a plugin's code. False outside a wheel.
    """
    folder = Path(ov.__file__).with_name("libs")
    for library in folder.glob("*openvino_intel_[cg]pu_plugin.*"):
        with contextlib.suppress(OSError):  # then no Core can load it either
            ctypes.CDLL(str(library))
    return folder.is_dir()
