"""What the device names and properties that a program gives its Core mean for us."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import openvino as ov

from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.converters.states import has_kv_cache

Config = dict[str, Any]
OUR_KEYS = (
    "GPU_ENABLE_MLIR",
    *(f"MLIR_{x}" for x in ("PATTERNS", "ROUTE", "DEVICE", "TUNE", "TUNE_SECONDS", "BACKGROUND")),
)
_SCALE = "ACTIVATIONS_SCALE_FACTOR"
_READ_BY_US = (
    "INFERENCE_PRECISION_HINT",
    "EXECUTION_MODE_HINT",
    _SCALE,
    "CONFIG_FILE",
    "CACHE_DIR",
    "PERF_COUNT",
    "KV_CACHE_PRECISION",
    "DEVICE_ID",
    "CACHE_MODE",
    "COMPILATION_NUM_THREADS",
    "GPU_QUEUE_PRIORITY",
    "GPU_QUEUE_THROTTLE",
    "MODEL_PRIORITY",
    "OFFLOAD_RATIO",
)


def plain(config: Mapping[Any, Any] | None) -> Config:
    """The config with strings for keys. OpenVINO's property objects give their key when called."""
    return {(key if isinstance(key, str) else key()): value for key, value in (config or {}).items()}


def _unwrapped(value: object) -> Any:
    return value.get() if isinstance(value, ov.OVAny) else value


def text(value: object) -> str:
    """A property's value, which may be a string, a path, a type or an enum."""
    value = _unwrapped(value)
    if isinstance(value, ov.Type):
        return str(value.get_type_name())
    return str(value if isinstance(value, os.PathLike) else getattr(value, "name", value))


def name_of(device: object) -> str:
    return str(device.get_device_name() if isinstance(device, ov.RemoteContext) else device or "AUTO")


def is_gpu(device: object) -> bool:
    return re.fullmatch(r"GPU(\.\d+)*", name_of(device)) is not None


def candidates(name: str) -> list[str]:
    """The devices that one such as HETERO:GPU,CPU lists."""
    return [part.partition("(")[0].strip() for part in name.partition(":")[2].split(",") if part.strip()]


def for_stock(config: Config) -> Config:
    stock = {key: value for key, value in config.items() if key not in OUR_KEYS}
    if nested := _by_device(config):
        stock["DEVICE_PROPERTIES"] = {device: for_stock(properties) for device, properties in nested.items()}
    return stock


def _by_device(config: Config) -> dict[str, Config]:
    nested = _unwrapped(config.get("DEVICE_PROPERTIES"))
    if not isinstance(nested, Mapping) or not all(isinstance(_unwrapped(inner), Mapping) for inner in nested.values()):
        return {}
    return {device: plain(_unwrapped(inner)) for device, inner in nested.items()}


def flattened(config: Config, device: str) -> Config:
    """The config, with what DEVICE_PROPERTIES holds for this device moved to the top."""
    if not (nested := _by_device(config)):
        return config
    top = {key: value for key, value in config.items() if key != "DEVICE_PROPERTIES"}
    return top | nested.get(device.partition(".")[0], {}) | nested.get(device, {})


def precision(config: Config, on_gpu: bool) -> str | None:
    """The precision that the config asks for.

    The GPU plugin's default is f16, and we keep to that on cards where the plugin itself has none.
    """
    hint = text(config.get("INFERENCE_PRECISION_HINT", "")).lower()
    if hint:
        return hint if hint in settings.PRECISIONS else None
    return "f16" if on_gpu and text(config.get("EXECUTION_MODE_HINT", "")).upper() != "ACCURACY" else None


def is_f16_our_choice(config: Config) -> bool:
    """Whether a GPU gets f16 though the user asked for no precision. We then answer for its range."""
    return not text(config.get("INFERENCE_PRECISION_HINT", "")) and precision(config, on_gpu=True) == "f16"


def is_profiling(config: Config) -> bool:
    return _is_set(config, "PERF_COUNT")


def _is_set(config: Config, key: str) -> bool:
    return text(config.get(key, "")).lower() in ("true", "yes", "1")


def wants_weightless_blobs(config: Config) -> bool:
    if "ENABLE_WEIGHTLESS" in config:
        return _is_set(config, "ENABLE_WEIGHTLESS")
    return text(config.get("CACHE_MODE", "")).upper() == "OPTIMIZE_SIZE"


def count(config: Config, key: str) -> int | None:
    """A property's value if that is a positive number, and otherwise None.

    The plugin is the one to refuse other values.
    """
    given = text(config.get(key, "")).strip()
    return int(given) or None if re.fullmatch("[0-9]{1,9}", given) else None


def route(config: Config) -> str:
    return settings.route(None if config.get("MLIR_ROUTE") is None else text(config["MLIR_ROUTE"]))


def activation_scale(model: ov.Model, config: Config | None = None) -> float | None:
    """ACTIVATIONS_SCALE_FACTOR, for models whose activations overflow f16.

    The key beats the model's rt_info. As in the GPU plugin, rt_info doesn't count for a model with a KV cache.
    """
    place = ["runtime_options", _SCALE]
    if config and _SCALE in config:
        given = text(config[_SCALE])
    elif model.has_rt_info(place) and not has_kv_cache(model):
        given = model.get_rt_info(place).astype(str)
    else:
        return None
    try:
        scale = float(given)
    except ValueError:
        scale = math.nan
    if not math.isfinite(scale):
        raise ConfigError(f"{_SCALE} is {given!r}, but must be a number")
    return scale if scale > 0 else None


def set_before_adoption(core: ov.Core, name: str) -> Config:
    """What a stock Core was told before it got our extension: the properties in which it differs from a new one."""
    fresh, found = ov.Core(), {}
    for key in _READ_BY_US:
        with contextlib.suppress(RuntimeError):  # this device has no such property
            if (value := core.get_property(name, key)) != fresh.get_property(name, key):
                found[key] = value
    return found


class Remembered:
    """What `set_property` was given. The plugins can't tell a value that was set from their default."""

    def __init__(self) -> None:
        self._given: dict[str, Config] = defaultdict(dict)

    def add(self, device: str, properties: Config) -> None:
        if "GPU_ENABLE_MLIR" in properties:
            settings.parse_switch(properties["GPU_ENABLE_MLIR"], "GPU_ENABLE_MLIR")
        self._given[device] |= properties

    def effective(self, name: str, given: Config) -> Config:
        family = re.split("[.:]", name)[0]
        general = self._given[""] | self._given[family]
        specific = self._given[numbered(name, general | given)] if family == "GPU" else self._given[name]
        return general | specific | flattened(given, name)


def chosen_name(device: Any, config: Config) -> str:
    """The device's name, with the number that DEVICE_ID gives it, if any."""
    return numbered(name_of(device), config) if "DEVICE_ID" in config else name_of(device)


def numbered(gpu: str, config: Config) -> str:
    return f"GPU.{text(config.get('DEVICE_ID', '')) or 0}" if gpu == "GPU" else gpu
