"""Finds the device, the models and the properties among a genai constructor's arguments, whatever the overload."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import openvino as ov

from ov_mlir_ext.api.genai.model_files import HookedFiles
from ov_mlir_ext.op import properties
from ov_mlir_ext.op.properties import Config

_DEVICE = re.compile(r"(CPU|GPU|NPU|AUTO|HETERO|MULTI|BATCH)([.:].*)?")
_FOR_GENAI = ("ATTENTION_BACKEND", "ENABLE_MMAP")  # its other keys are in lower case
_PROPERTIES = ("config", "properties")  # as a dict that is passed by name
# With no streams, the plugin calls our ops on the caller's thread. Else some constructors deadlock on the GIL.
HOST_CONFIG = {"NUM_STREAMS": "0", "INFERENCE_PRECISION_HINT": "f32"}
Key = int | str


@dataclass(frozen=True)
class Arguments:
    """One call's arguments, by position or by name. Properties lie among the named ones, or in the dict at `holder`."""

    values: dict[Key, Any]
    holder: Key | None

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any], needs_a_dict: bool = False) -> Arguments:
        values = dict[Key, Any]([*enumerate(args), *kwargs.items()])
        candidates = (key for key in values if isinstance(key, int) or key in _PROPERTIES)
        holder = next((key for key in candidates if isinstance(x := values[key], Mapping) and not _are_models(x)), None)
        return Arguments(values, "properties" if holder is None and needs_a_dict else holder)

    def call(self, function: Callable[..., Any]) -> Any:
        args = (value for key, value in self.values.items() if isinstance(key, int))
        return function(*args, **{key: value for key, value in self.values.items() if isinstance(key, str)})

    @property
    def devices(self) -> dict[Key, str]:
        """The arguments that name a device. A folder may be called GPU too, but is never the last such argument."""
        named = {key: x for key, x in self.values.items() if isinstance(key, str) and key.endswith("device")}
        unnamed = {key: x for key, x in self.values.items() if isinstance(key, int) and isinstance(x, str)}
        found = {key: x for key, x in unnamed.items() if _DEVICE.fullmatch(x)}
        return {key: x for key, x in found.items() if not (os.path.isdir(x) and (named or key < max(found)))} | named

    @property
    def properties(self) -> Config:
        named = {key: value for key, value in self.values.items() if isinstance(key, str) and key != self.holder}
        return properties.plain(self.values.get(self.holder or 0) if self.holder in self.values else {}) | named

    @property
    def for_the_device(self) -> Config:
        return {key: value for key, value in self.properties.items() if key.isupper() and key not in _FOR_GENAI}

    def with_properties(self, added: Config, dropped: Mapping[str, Any]) -> Arguments:
        values = {key: value for key, value in self.values.items() if key not in dropped and key not in added}
        if self.holder is None:
            return replace(self, values=values | added)
        kept = {k: v for k, v in properties.plain(values.get(self.holder)).items() if k not in dropped}
        return replace(self, values=values | {self.holder: kept | added})

    def without_our_keys(self) -> Arguments:
        given = self.for_the_device
        stock = properties.for_stock(given)
        if roles := given.get("MODEL_PROPERTIES"):
            stock["MODEL_PROPERTIES"] = {role: properties.for_stock(properties.plain(x)) for role, x in roles.items()}
        return self.with_properties(stock, given) if given else self

    def for_the_host(self) -> Arguments:
        """The call for the CPU plugin, which only has to call our ops."""
        changed = replace(self, values=self.values | dict.fromkeys(self.devices, "CPU"))
        return changed.with_properties(HOST_CONFIG, self.for_the_device)

    def hooked(self, files: HookedFiles, with_siblings: bool = False) -> Arguments:
        """The call with a hook in each of its models."""
        devices, tensors = self.devices, [x for x in self.values.values() if isinstance(x, ov.Tensor)]

        def hooked_text(xml: str, label: str, weights: ov.Tensor | None) -> str:
            return files.text(xml.encode(), label, weights.byte_size if weights else 0).decode()

        def with_hooks(key: Key, value: Any) -> Any:
            if isinstance(value, Mapping) and _are_models(value):
                return {name: (hooked_text(xml, name, weights), weights) for name, (xml, weights) in value.items()}
            if key in devices or not isinstance(value, str | bytes | os.PathLike):
                return value
            if isinstance(value, str) and "<net" in value:
                return hooked_text(value, "a model in memory", next(iter(tensors), None))
            is_model = (
                isinstance(key, int) or key.endswith(("models_path", "root_dir", "coder_path"))
            ) and os.path.isdir(value)
            return files.folder(Path(os.fsdecode(value)), with_siblings) if is_model else value

        return replace(self, values={key: with_hooks(key, value) for key, value in self.values.items()})


def _are_models(value: Mapping[Any, Any]) -> bool:
    return bool(value) and all(isinstance(x, tuple) and isinstance(x[-1], ov.Tensor) for x in value.values())
