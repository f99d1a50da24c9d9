"""What the resident route takes from the GPU plugin: its context, its reading of the config, and its remote tensors."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.op import properties
from ov_mlir_ext.op.devices import default_context, device_of_context, handle_in
from ov_mlir_ext.op.properties import Config
from ov_mlir_ext.op.tensors import type_of
from ov_mlir_ext.program.tensor_type import Dims

_STOCK_COMPILE = ov.Core.compile_model
_PORT = "ov_mlir_ext_port"


class Cipher(NamedTuple):
    """The two functions of CACHE_ENCRYPTION_CALLBACKS."""

    encrypt: Callable[[bytes], bytes]
    decrypt: Callable[[bytes], bytes]


def _identity(shape: list[int], type_: ov.Type) -> ov.Model:
    parameter = ops.parameter(shape, type_)
    parameter.output(0).set_names({_PORT})
    return ov.Model([ops.result(parameter)], [parameter])


class Gpu:
    """The GPU that a resident model was compiled for.

    `stock` goes to the plugin, and `config` also has our keys and what `set_property` was given.
    """

    def __init__(self, core: ov.Core, device: Any, stock: Config, config: Config) -> None:
        is_context = isinstance(device, ov.RemoteContext)
        self.context = device if is_context else default_context(core, properties.chosen_name(device, config))
        self.device = device_of_context(self.context)
        self.cache_folder = properties.text(config.get("CACHE_DIR", ""))
        self.builds_in_background = settings.builds_in_background(config)
        # The plugin checks the config on a model with no work in it, and then answers for it.
        added = {"CACHE_DIR": "", "ALLOW_AUTO_BATCHING": False}
        self.configured = _STOCK_COMPILE(core, _identity([1], ov.Type.f32), device, stock | added)
        self._callbacks = config.get("CACHE_ENCRYPTION_CALLBACKS")
        is_weightless = self.configured.get_property("ENABLE_WEIGHTLESS")
        self.wants_weightless_blobs = is_weightless or properties.wants_weightless_blobs(config)
        is_profiling = properties.is_profiling(config)
        hints = [properties.text(self.configured.get_property(f"GPU_QUEUE_{x}")) for x in ("PRIORITY", "THROTTLE")]
        self.has_users_queue = bool(handle_in(self.context.get_params(), "OCL_QUEUE"))
        if (is_profiling or hints != ["MEDIUM"] * 2) and not self.has_users_queue:
            self.device = self.device.on_new_queue(is_profiling, *hints)
        self._core, self._lock, self._given = core, threading.Lock(), (device, stock)
        self._identities: dict[tuple[str, int], ov.CompiledModel] = {}

    @property
    def cipher(self) -> Cipher | None:
        """The user's cipher, if any.

        Raises if the plugin encrypts with callbacks that we never saw, since it won't hand them back.
        """
        if self._callbacks is not None:
            return Cipher(*self._callbacks)
        if _PORT.encode() not in self.configured.export_model().getvalue():
            raise ConfigError(
                "CACHE_ENCRYPTION_CALLBACKS were set before the Core got the extension, and can't be read back. "
                "Set them after `add_extension`, or pass them to `compile_model` and `import_model`"
            )
        return None

    def compile_natively(self, model: ov.Model) -> ov.CompiledModel:
        return _STOCK_COMPILE(self._core, model, *self._given)

    def get_property(self, name: str) -> Any:
        return self.cache_folder if name == "CACHE_DIR" else self.configured.get_property(name)

    def resize(self, tensor: ov.RemoteTensor, shape: Dims) -> None:
        """Gives a remote tensor another shape.

        Python's RemoteTensor can't change its shape, but a plugin's request hands it back as a Tensor that can.
        """
        key = name, rank = type_of(tensor), len(shape)
        with self._lock:
            if key not in self._identities:
                model = _identity([-1] * rank, getattr(ov.Type, name))
                self._identities[key] = _STOCK_COMPILE(self._core, model, self.context, {"CACHE_DIR": ""})
        request = self._identities[key].create_infer_request()
        request.set_tensor(_PORT, tensor)
        request.get_tensor(_PORT).shape = ov.Shape(shape)
