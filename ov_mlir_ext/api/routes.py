"""Compiles for a GPU on the resident route if that can have the model, and otherwise inside the GPU plugin."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import openvino as ov

from ov_mlir_ext.api.execution import Execution, RunningPartition, running
from ov_mlir_ext.api.fallback import Setbacks, can_fall_back
from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import gist
from ov_mlir_ext.engine import tuning_records
from ov_mlir_ext.engine.loaded import CompiledSpec
from ov_mlir_ext.engine.programs import step_options
from ov_mlir_ext.engine.self_check import likely_target
from ov_mlir_ext.gpu_plugin.config_file import types_in
from ov_mlir_ext.op import properties
from ov_mlir_ext.op.properties import Config
from ov_mlir_ext.patterns.spec import Pattern
from ov_mlir_ext.resident.compile import compile_resident, describe_as_configured
from ov_mlir_ext.resident.gpu import Gpu
from ov_mlir_ext.resident.model import ResidentModel
from ov_mlir_ext.rewrite.route import NotResidentError, choose_route
from ov_mlir_ext.rewrite.steps.whole import Whole

Compiled = tuple[ov.CompiledModel, Execution]


def on_either_route(
    core: ov.Core,
    model: ov.Model,
    patterns: list[Pattern],
    config: Config,
    open_gpu: Callable[[], Gpu],
    inside_plugin: Callable[[str], Compiled],
    setbacks: Setbacks,
) -> Compiled:
    try:
        outcome = _if_resident(core, model, patterns, config, open_gpu, setbacks)
        if not isinstance(outcome, str):
            return outcome
    except Exception as error:
        if not can_fall_back(error) or properties.route(config) == "resident":
            raise
        settings.log.debug("%s", error, exc_info=error)
        outcome = f"the resident route failed ({gist(error)})"
        setbacks.append(f"the model runs inside the GPU plugin, since {outcome}")
    inside, execution = inside_plugin(outcome)
    return inside, replace(execution, route_reason=outcome if execution else None)


def _if_resident(
    core: ov.Core,
    model: ov.Model,
    patterns: list[Pattern],
    config: Config,
    open_gpu: Callable[[], Gpu],
    setbacks: Setbacks,
) -> Compiled | str:
    """The compiled model, or the reason why it can't be resident."""
    wanted = properties.route(config)
    if reason := _why_only_the_plugin_can(model, config):
        if wanted == "resident":
            raise NotResidentError(reason)
        return reason
    route = choose_route(model, patterns, wanted)
    if route.whole is None:
        return route.reason
    (outline, description), gpu = describe_as_configured(model, route.whole, config), open_gpu()
    if wanted == "auto" and isinstance(route.whole, Whole) and route.whole.has_one_step:
        (spec,), target = description.specs, likely_target(gpu.device)
        verdict = tuning_records.verdict_on(gpu.device, "GPU", spec.step.stored, step_options(spec, target))
        if verdict is not None and verdict.prefers_the_other:
            return gpu.compile_natively(model), Execution(reason="tuning found what matches faster native")
    compiled = compile_resident(core, outline, description, gpu)
    setbacks += route.whole.failures() if isinstance(route.whole, Whole) else []
    return compiled, resident_execution(compiled, route.reason)


def _why_only_the_plugin_can(model: ov.Model, config: Config) -> str | None:
    if properties.count(config, "OFFLOAD_RATIO"):
        return "only the plugin can leave weights on the disk, as OFFLOAD_RATIO asks"
    layers = types_in(properties.text(config.get("CONFIG_FILE", "")))
    used = layers & {node.get_type_name() for node in model.get_ops() if layers}
    return f"only the plugin can run CONFIG_FILE's kernel for {min(used)}" if used else None


def resident_execution(model: ResidentModel, reason: str) -> Execution:
    def partition(compiled: CompiledSpec) -> RunningPartition:
        names = dict.fromkeys(name for function in compiled.spec.functions for name in function.stored.node_names)
        return running([*names], compiled.programs, compiled.device, "resident")

    return Execution(tuple(partition(part.compiled) for part in model.parts), route_reason=reason)
