"""Compiles a resident model, or imports one."""

from __future__ import annotations

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import openvino as ov

from ov_mlir_ext.engine.launching.weights import WeightOutOfRangeError
from ov_mlir_ext.engine.loaded import CompiledSpec, Constants, LoadedModel, build_together, warn_of_bf16
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.engine.steps.outline import Outline
from ov_mlir_ext.op import properties
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.op.properties import Config
from ov_mlir_ext.program.f16_range import F16Range
from ov_mlir_ext.resident import blob
from ov_mlir_ext.resident.base_model import compile_for_host
from ov_mlir_ext.resident.describe import Description, describe
from ov_mlir_ext.resident.gpu import Gpu
from ov_mlir_ext.resident.model import ResidentModel
from ov_mlir_ext.rewrite.steps.whole import Whole


def describe_as_configured(model: ov.Model, whole: Whole | MLIROp, config: Config) -> tuple[Outline, Description]:
    scale = properties.activation_scale(model, config)
    outline, description = describe(model, whole, properties.precision(config, on_gpu=True), scale)
    is_watched = isinstance(whole, Whole) and properties.is_f16_our_choice(config)
    cache_precision = properties.text(config.get("KV_CACHE_PRECISION", "")).lower()
    f16_range = F16Range.WATCHED if is_watched else F16Range.TRUSTED
    specs = [replace(spec, cache_precision=cache_precision, f16_range=f16_range) for spec in description.specs]
    return outline, replace(description, specs=specs)


def compile_resident(core: ov.Core, outline: Outline, description: Description, gpu: Gpu) -> ResidentModel:
    native, target = [compile_for_host(core, model) for model in description.native], target_for(gpu.device)
    compiled = [CompiledSpec(spec, gpu.device, target) for spec in description.specs]
    is_from_cache = _build(compiled, gpu)
    parts = [_loaded(*pair, gpu) for pair in zip(compiled, description.weights, strict=True)]
    return ResidentModel(core, outline, parts, native, gpu, is_from_cache)


def _build(compiled: Sequence[CompiledSpec], gpu: Gpu) -> bool:
    """Builds the kernels of all parts side by side, and returns whether CACHE_DIR had them."""
    if not gpu.cache_folder:
        return build_together(compiled)
    return build_together(compiled, partial(blob.build_through_cache, gpu.cache_folder, gpu.device, cipher=gpu.cipher))


def _loaded(compiled: CompiledSpec, constants: Sequence[Constants], gpu: Gpu) -> LoadedModel:
    with suppress(WeightOutOfRangeError):
        return compiled.load(constants)
    warn_of_bf16(compiled.spec, "one of its weights")
    _build([wide := CompiledSpec(compiled.spec.in_bf16(), gpu.device, compiled.target)], gpu)
    return wide.load(constants)


def import_resident(core: ov.Core, stream: io.BytesIO, gpu: Gpu) -> ResidentModel:
    return ResidentModel(core, *blob.read(core, stream, gpu.device, gpu.cipher), gpu)
