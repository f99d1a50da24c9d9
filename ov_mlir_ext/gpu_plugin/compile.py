"""Compiles a model that holds MLIROps for the GPU plugin."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import openvino as ov

from ov_mlir_ext.base.errors import HarmfulModelError
from ov_mlir_ext.base.settings import log, variable
from ov_mlir_ext.compiler.options import Options
from ov_mlir_ext.compiler.targets import choose_target
from ov_mlir_ext.engine.self_check import likely_target
from ov_mlir_ext.gpu_plugin.config_file import write_config_file
from ov_mlir_ext.gpu_plugin.custom_op import is_dynamic_layer
from ov_mlir_ext.gpu_plugin.dynamic_model import DynamicModel
from ov_mlir_ext.gpu_plugin.lower import Lowering
from ov_mlir_ext.gpu_plugin.options import plugin_options
from ov_mlir_ext.op import properties
from ov_mlir_ext.op.devices import default_context, device_of_context
from ov_mlir_ext.op.mlir_op import MLIROp, mlir_ops
from ov_mlir_ext.op.properties import Config
from ov_mlir_ext.program.dtypes import DType
from ov_mlir_ext.program.program import Program
from ov_mlir_ext.runtime.device import Device

_STOCK_COMPILE = ov.Core.compile_model


def plugins_device(core: ov.Core, device: Any, config: Config) -> tuple[Device, bool]:
    """The OpenCL device of the plugin's context, and whether the plugin computes in f16 there."""
    name = properties.chosen_name(device, config)
    context = device if isinstance(device, ov.RemoteContext) else default_context(core, name)
    has_f16 = "FP16" in core.get_property(name, "OPTIMIZATION_CAPABILITIES")
    return device_of_context(context), has_f16 and properties.precision(config, True) == "f16"


def has_sub_groups(device: Device) -> bool:
    return not device.info.extensions.isdisjoint(("cl_khr_subgroups", "cl_intel_subgroups"))


def precision_inside(config: Config, device: Device, runs_in_f16: bool, scale: float | None) -> str | None:
    """The precision of our layers. A call inside the plugin can't be repeated, so unless the user has chosen, they have
    the range of the plugin's own nodes from the start.
    """
    if runs_in_f16 or scale or not properties.is_f16_our_choice(config):
        return properties.precision(config, on_gpu=True)
    return "bf16" if DType.BF16 in choose_target(device.info, variable("OV_MLIR_TARGET")).matrix_types else None


def _check_static_buffers(lowering: Lowering) -> None:
    """Refuses a buffer that NVIDIA's driver would fault on when the plugin clears it.

    Native nodes' buffers aren't checked, since the plugin may fuse those away.
    """
    model, device = lowering.model, lowering.device
    layers = [node for node in model.get_ops() if node.get_friendly_name() in lowering.origins]
    for node in (*model.get_parameters(), *layers, *model.get_results()):
        shape, name = node.get_output_partial_shape(0), node.get_friendly_name()
        size = math.prod(shape.to_shape()) * node.get_output_element_type(0).bitwidth // 8 if shape.is_static else 0
        if size > device.largest_fill:
            raise HarmfulModelError(
                f"{lowering.origins.get(name, name)!r} needs a buffer of {size} bytes, which the GPU plugin would "
                f"clear, but the driver of {device.label} can clear at most {device.largest_fill}. "
                "Use a smaller batch, or an unbounded dynamic dimension, or MLIROp.evaluate"
            )


def needs_f32_edges(ops: Sequence[MLIROp], config: Config) -> bool:
    """Whether the plugin must compute in f32, because a tensor between its nodes and ours may not fit f16.

    The plugin's activation scaling can't see into our layers. That is harmless for attention, which it leaves
    unscaled anyway. Custom layers have no bf16 ports.
    """
    is_scaled = any(op.function.activation_scale and not op.interface.only_attends for op in ops)
    return is_scaled or "bf16" in (properties.precision(config, True), *(op.function.precision for op in ops))


def options_inside(model: ov.Model, device: Device, runs_in_f16: bool, config: Config) -> dict[int, Options]:
    """The options that `compile_for_gpu` would give each op, by its instance id."""
    return plugin_options(model, likely_target(device), runs_in_f16 and not needs_f32_edges(mlir_ops(model), config))


def compile_for_gpu(
    core: ov.Core, model: ov.Model, device: Any, stock: Config, config: Config
) -> tuple[ov.CompiledModel, list[tuple[MLIROp, Program]]]:
    """Compiles `model` inside the plugin, and changes it on the way.

    `stock` goes to the plugin, and `config` also has what `set_property` was given.
    """
    if needs_f32_edges(mlir_ops(model), config):
        log.info("native nodes compute in f32, so that large activations reach our kernels unharmed")
        stock, config = ({**given, "INFERENCE_PRECISION_HINT": "f32"} for given in (stock, config))
    lowering = Lowering(model, *plugins_device(core, device, config))
    if properties.is_profiling(config) and lowering.reorders_a_cache:
        log.warning("with PERF_COUNT, the GPU plugin may give wrong results when beams are reordered")
    try:
        layers = lowering.run()
        _check_static_buffers(lowering)
        # Automatic batching would change shapes that our layers were made for.
        added: Config = {"ALLOW_AUTO_BATCHING": False}
        if layers:  # there are none if every result is empty or constant, and the plugin refuses an empty file
            added["CONFIG_FILE"] = str(write_config_file(layers, properties.text(config.get("CONFIG_FILE", ""))))
        is_dynamic = any(map(is_dynamic_layer, model.get_ops()))
        if is_dynamic and config.get("CACHE_DIR"):
            log.info("CACHE_DIR is bypassed: the GPU plugin can't cache custom layers with dynamic shapes")
            added["CACHE_DIR"] = ""
        compiled = _STOCK_COMPILE(core, model, device, stock | added)
    except Exception:
        lowering.check_builds()  # the plugin's own message has neither the node nor the build log
        raise
    compiled = DynamicModel(compiled, lowering.sizes.failures) if is_dynamic else compiled
    compiled._origins = lowering.origins  # for `ov-mlir bench`
    return compiled, [(op.node, op.program) for op in lowering.ops.values()]
