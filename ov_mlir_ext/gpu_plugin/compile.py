"""Compiles a model that holds MLIROps for the GPU plugin."""

from __future__ import annotations

import math
from typing import Any

import openvino as ov

from ov_mlir_ext import _properties as properties
from ov_mlir_ext._devices import device_of_context
from ov_mlir_ext._errors import DeviceError, MLIRError
from ov_mlir_ext._properties import Config
from ov_mlir_ext._settings import log
from ov_mlir_ext.gpu_plugin.config_file import write_config_file
from ov_mlir_ext.gpu_plugin.custom_op import is_dynamic_layer
from ov_mlir_ext.gpu_plugin.dynamic_model import DynamicModel
from ov_mlir_ext.gpu_plugin.lower import Lowering
from ov_mlir_ext.runtime.device import Device

_STOCK_COMPILE = ov.Core.compile_model


def plugins_device(core: ov.Core, device: Any, config: Config) -> tuple[Device, bool]:
    """And whether the plugin computes in f16 there."""
    name = properties.chosen_name(device, config)
    context = device if isinstance(device, ov.RemoteContext) else core.get_default_context(name)
    has_f16 = "FP16" in core.get_property(name, "OPTIMIZATION_CAPABILITIES")
    return device_of_context(context), has_f16 and properties.precision(config, True) == "f16"


def _check_static_buffers(lowering: Lowering) -> None:
    """The plugin clears these while it compiles. Other nodes' it may fuse away, so they are left to it."""
    model, device = lowering.model, lowering.device
    layers = [node for node in model.get_ops() if node.get_friendly_name() in lowering.origins]
    for node in (*model.get_parameters(), *layers, *model.get_results()):
        shape, name = node.get_output_partial_shape(0), node.get_friendly_name()
        size = math.prod(shape.to_shape()) * node.get_output_element_type(0).bitwidth // 8 if shape.is_static else 0
        if size > device.largest_fill:
            raise DeviceError(
                f"{lowering.origins.get(name, name)!r} needs a buffer of {size} bytes, which the GPU plugin would "
                f"clear, but the driver of {device.label} can clear at most {device.largest_fill}. "
                "Use a smaller batch, or an unbounded dynamic dimension, or MLIROp.evaluate"
            )


def compile_for_gpu(core: ov.Core, model: ov.Model, device: Any, stock: Config, config: Config) -> ov.CompiledModel:
    """Changes `model`. `stock` goes to the plugin, and `config` also has what `set_property` was given."""
    lowering = Lowering(model, *plugins_device(core, device, config))
    if properties.text(config.get("PERF_COUNT", "")).lower() in ("true", "yes", "1") and lowering.reorders_a_cache:
        log.warning("with PERF_COUNT, the GPU plugin may give wrong results when beams are reordered")
    try:
        layers = write_config_file(lowering.run(), properties.text(config.get("CONFIG_FILE", "")))
        _check_static_buffers(lowering)
        # Automatic batching would change shapes that our layers were made for.
        own: Config = {"CONFIG_FILE": str(layers), "ALLOW_AUTO_BATCHING": False}
        is_dynamic = any(map(is_dynamic_layer, model.get_ops()))
        if is_dynamic and config.get("CACHE_DIR"):
            log.info("CACHE_DIR is bypassed: the GPU plugin can't cache custom layers with dynamic shapes")
            own["CACHE_DIR"] = ""
        compiled = _STOCK_COMPILE(core, model, device, stock | own)
    except (MLIRError, RuntimeError):
        lowering.check_builds()  # the plugin's own message has neither the node nor the build log
        raise
    compiled = DynamicModel(compiled, lowering.sizes.failures) if is_dynamic else compiled
    compiled._origins = lowering.origins  # for `ov-mlir bench`
    return compiled
