"""Compiles for a GPU on the resident route if the model converts whole, and otherwise inside the GPU plugin."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import openvino as ov

from ov_mlir_ext.api.execution import Execution, RunningPartition, running
from ov_mlir_ext.base import settings
from ov_mlir_ext.base.errors import BuildError, CompileError, DeviceError, gist
from ov_mlir_ext.engine import tuning_records
from ov_mlir_ext.op import properties
from ov_mlir_ext.op.devices import default_device
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.op.properties import Config
from ov_mlir_ext.patterns.spec import Pattern
from ov_mlir_ext.resident.compile import compile_resident, describe_as_configured
from ov_mlir_ext.resident.describe import describe_kept
from ov_mlir_ext.resident.gpu import Gpu
from ov_mlir_ext.resident.model import ResidentModel
from ov_mlir_ext.resident.programs import compile_programs
from ov_mlir_ext.rewrite.route import Whole, choose_route

Compiled = tuple[ov.CompiledModel, Execution]


def on_either_route(
    core: ov.Core,
    model: ov.Model,
    patterns: list[Pattern],
    config: Config,
    open_gpu: Callable[[], Gpu],
    inside_plugin: Callable[[], Compiled],
) -> Compiled:
    wanted = properties.route(config)
    route = choose_route(model, patterns, wanted)
    reason, has_failed = route.reason, False
    if route.whole is not None:
        (description, weights), gpu = describe_as_configured(model, route.whole, config), open_gpu()
        try:
            verdict = tuning_records.verdict_on(gpu.device, "GPU", description.step.stored)
            if wanted == "auto" and isinstance(route.whole, Whole) and verdict is not None and verdict.is_native:
                return gpu.compile_natively(model), Execution(reason="tuning found what matches faster native")
            compiled = compile_resident(core, description, weights, gpu, route.split)
            return compiled, resident_execution(compiled, reason)
        except (RuntimeError, CompileError) as error:  # OpenVINO reports everything as a RuntimeError
            plugin_fails_too = isinstance(error, DeviceError) and not isinstance(error, BuildError)
            if plugin_fails_too or wanted == "resident" or settings.switch("OV_MLIR_STRICT"):
                raise
            reason, has_failed = f"the resident route failed ({gist(error)})", True
    del route
    inside, execution = inside_plugin()
    if execution and has_failed:  # otherwise the fallback has warned
        settings.log.warning("the model runs inside the GPU plugin, since %s", reason)
    return inside, replace(execution, route_reason=reason if execution else None)


def resident_execution(compiled: ResidentModel, reason: str) -> Execution:
    loaded = compiled._loaded
    names = dict.fromkeys(name for function in loaded.description.functions for name in function.stored.node_names)
    whole = running(
        replace(loaded.description.step.stored, node_names=(*names,)), loaded.programs, loaded.device, "resident"
    )
    return Execution((whole,), route_reason=reason)


def keeping_caches(op: MLIROp) -> RunningPartition:
    """What an op that keeps its KV caches will run, when the CPU plugin calls it."""
    device = op._device or default_device()
    return running(op._stored, compile_programs(describe_kept(op)[0], device), device, "evaluate")
