"""An ov.Core whose compile_model can use MLIR."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import openvino as ov
from openvino._offline_transformations import apply_moc_transformations

from ov_mlir_ext import _report as report
from ov_mlir_ext import _settings as settings
from ov_mlir_ext._devices import device_named, device_of_context
from ov_mlir_ext._matching import as_model, read_patterns
from ov_mlir_ext._op import MLIROp
from ov_mlir_ext._transform import rewrite
from ov_mlir_ext.gpu_plugin.config_file import write_config_file
from ov_mlir_ext.gpu_plugin.custom_op import is_dynamic_layer
from ov_mlir_ext.gpu_plugin.lower import lower

_OUR_KEYS = ("GPU_ENABLE_MLIR", "MLIR_PATTERNS", "MLIR_DEVICE")
_WATCHED_KEYS = ("INFERENCE_PRECISION_HINT", "EXECUTION_MODE_HINT", "CONFIG_FILE", "CACHE_DIR", "PERF_COUNT")
Config = dict[str, Any]


def _plain(config: Mapping[Any, Any] | None) -> Config:
    """OpenVINO's property objects give their key when called."""
    return {(key if isinstance(key, str) else key()): value for key, value in (config or {}).items()}


def _text(value: object) -> str:
    """A property's value, which may be a string, a path, a type or an enum."""
    value = value.get() if isinstance(value, ov.OVAny) else value
    if isinstance(value, ov.Type):
        return str(value.get_type_name())
    return str(value if isinstance(value, os.PathLike) else getattr(value, "name", value))


def _is_gpu(device: object) -> bool:
    name = device.get_device_name() if isinstance(device, ov.RemoteContext) else device
    return isinstance(name, str) and re.fullmatch(r"GPU(\.\d+)*", name) is not None


class Core(ov.Core):  # type: ignore[misc]
    """An ov.Core that knows MLIROp, and reads GPU_ENABLE_MLIR, MLIR_PATTERNS and MLIR_DEVICE."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._set_up()

    def _set_up(self) -> None:
        self._given: dict[str, Config] = defaultdict(dict)
        self.add_extension(MLIROp)

    def set_property(self, *args: Any, **kwargs: Any) -> None:
        """As ov.Core's, and it also takes our keys."""
        arguments = [*args, *(kwargs[name] for name in ("device_name", "properties", "property") if name in kwargs)]
        if not arguments or len(arguments) != len(args) + len(kwargs) or not isinstance(arguments[-1], Mapping | tuple):
            super().set_property(*args, **kwargs)
            return
        *device, given = arguments
        properties = _plain(dict([given]) if isinstance(given, tuple) else given)
        if "GPU_ENABLE_MLIR" in properties:
            settings.parse_switch(properties["GPU_ENABLE_MLIR"], "GPU_ENABLE_MLIR")
        if stock := {key: value for key, value in properties.items() if key not in _OUR_KEYS}:
            super().set_property(*device, stock)
        self._given[device[0] if device else ""] |= {
            k: v for k, v in properties.items() if k in _OUR_KEYS + _WATCHED_KEYS
        }

    def compile_model(
        self,
        model: Any,
        device_name: Any = None,
        config: Mapping[Any, Any] | None = None,
        *,
        weights: bytes | None = None,
    ) -> ov.CompiledModel:
        if isinstance(device_name, Mapping) and config is None:
            device_name, config = None, device_name
        given = _plain(config)
        if report.is_on and "GPU_ENABLE_MLIR" not in given and settings.switch("OV_GPU_ENABLE_MLIR"):
            device_name, given = self._past_auto(device_name, given)
        name = device_name.get_device_name() if isinstance(device_name, ov.RemoteContext) else device_name or "AUTO"
        try:
            compiled, outcome = self._compile(model, device_name, name, given, weights)
        except Exception as error:  # torch.compile would hide it
            report.note(_name_of(model), name, f"compiling failed: {error}")
            raise
        report.note(_name_of(model), name, outcome)
        return compiled

    def _past_auto(self, device_name: Any, config: Config) -> tuple[Any, Config]:
        """The GPU that AUTO would pick, since AUTO can't be told of custom layers. `install` asks for this."""
        if not isinstance(device_name, str | None) or not (auto := re.fullmatch("AUTO(:.*)?", device_name or "AUTO")):
            return device_name, config
        wanted = (auto[1] or ":GPU")[1:].split(",")[0].strip()
        if not _is_gpu(wanted) or not any(map(_is_gpu, self.available_devices)):
            return device_name, config
        only_auto = self.get_property("AUTO", "SUPPORTED_PROPERTIES").keys() - self.get_property(
            wanted, "SUPPORTED_PROPERTIES"
        )
        return wanted, {key: value for key, value in config.items() if key not in only_auto}

    def _compile(
        self, model: Any, device_name: Any, name: str, given: Config, weights: bytes | None
    ) -> tuple[ov.CompiledModel, str]:
        """Also says what runs on MLIR."""
        is_gpu = _is_gpu(device_name)
        stock = {key: value for key, value in given.items() if key not in _OUR_KEYS}
        effective = self._given[""] | self._given[str(name).split(".")[0]] | self._given[name] | given
        if "GPU_ENABLE_MLIR" in effective:
            is_on = settings.parse_switch(effective["GPU_ENABLE_MLIR"], "GPU_ENABLE_MLIR")
        else:
            is_on = is_gpu and settings.switch("OV_GPU_ENABLE_MLIR")
        if not is_on and not (is_gpu and _holds_our_op(model)):
            reason = "the switch is off" if is_gpu or "GPU_ENABLE_MLIR" in effective else "the switch affects only GPUs"
            return super().compile_model(model, device_name, stock, weights=weights), f"no MLIR, since {reason}"

        patterns = read_patterns(effective.get("MLIR_PATTERNS")) if is_on else []
        precision = _precision(effective, is_gpu)
        device = device_named(_text(effective["MLIR_DEVICE"])) if effective.get("MLIR_DEVICE") and not is_gpu else None
        rewritten = rewrite(self._load(model, weights), patterns, precision, device)
        outcome = _outcome(rewritten)
        if is_gpu:
            stock |= self._lower(rewritten, device_name, name, effective)
        return super().compile_model(rewritten, device_name, stock), outcome

    def _load(self, model: Any, weights: bytes | None) -> ov.Model:
        if weights is not None:
            return self.read_model(model.encode() if isinstance(model, str) else model, weights)
        if not isinstance(model, str | bytes | os.PathLike):
            return as_model(model)
        return load_model(self, os.fsdecode(model))

    def _lower(self, model: ov.Model, device: Any, name: str, effective: Config) -> Config:
        """Turns the model's MLIROps into custom layers, and returns the config that those need."""
        if not _holds_our_op(model):
            return {}
        context = (
            device if isinstance(device, ov.RemoteContext) else self.get_default_context(_numbered(name, effective))
        )
        runs_in_f16 = _precision(effective, is_gpu=True) == "f16" and "FP16" in self.get_property(
            name, "OPTIMIZATION_CAPABILITIES"
        )
        if _text(effective.get("PERF_COUNT", "")).lower() in ("true", "yes", "1") and _reorders_a_cache(model):
            settings.log.warning("with PERF_COUNT, the GPU plugin may give wrong results when beams are reordered")
        layers = lower(model, device_of_context(context), runs_in_f16)
        config = {"CONFIG_FILE": str(write_config_file(layers, _text(effective.get("CONFIG_FILE", ""))))}
        if effective.get("CACHE_DIR") and any(is_dynamic_layer(node) for node in model.get_ops()):
            settings.log.info("CACHE_DIR is bypassed: the GPU plugin can't cache custom layers with dynamic shapes")
            config["CACHE_DIR"] = ""
        return config


def load_model(core: ov.Core, path: str) -> ov.Model:
    model = core.read_model(path)
    if not path.lower().endswith(".xml"):
        # As convert_model and ovc do. This is what fuses an ONNX file's attention into one node.
        apply_moc_transformations(model, cf=False, smart_reshape=True)
    return model


def _name_of(model: Any) -> str:
    if isinstance(model, ov.Model | ov._pyopenvino.Model):
        return str(model.get_friendly_name())
    return os.fspath(model) if isinstance(model, str | os.PathLike) and "<" not in str(model) else "a model in memory"


def _outcome(rewritten: ov.Model) -> str:
    stored = [node._stored for node in rewritten.get_ops() if isinstance(node, MLIROp)]
    if not stored:
        return "no MLIR, since nothing matches the patterns; OV_MLIR_PATTERNS=* takes every supported op"
    partitions = ", ".join(
        f"{count} × {name!r}" for name, count in Counter(own.interface.name for own in stored).items()
    )
    return f"{len({name for own in stored for name in own.node_names})} nodes on MLIR, as {partitions}"


def _reorders_a_cache(model: ov.Model) -> bool:
    gathers = (node for node in model.get_ops() if node.get_type_name() == "Gather")
    return any(node.input_value(0).get_node().get_type_name() == "ReadValue" for node in gathers)


def _numbered(name: str, config: Config) -> str:
    return f"{name}.{_text(config['DEVICE_ID'])}" if name == "GPU" and "DEVICE_ID" in config else name


def _precision(config: Config, is_gpu: bool) -> str | None:
    """The GPU plugin's default is f16, and we keep to that on cards where the plugin itself has none."""
    hint = _text(config.get("INFERENCE_PRECISION_HINT", "")).lower()
    if hint:
        return hint if hint in ("f16", "f32") else None
    return "f16" if is_gpu and _text(config.get("EXECUTION_MODE_HINT", "")).upper() != "ACCURACY" else None


def _holds_our_op(model: Any) -> bool:
    """For a file, this looks at the text alone, so that the switch being off costs no second reading of a model."""
    if isinstance(model, ov.Model | ov._pyopenvino.Model):
        return any(isinstance(node, MLIROp) for node in model.get_ops())
    text = os.fsencode(model) if isinstance(model, str | bytes | os.PathLike) else b""
    if text.lower().endswith(b".xml") and os.path.isfile(text):
        text = Path(os.fsdecode(text)).read_bytes()
    return re.search(rb"""version=["']ov_mlir_ext["']""", text) is not None
