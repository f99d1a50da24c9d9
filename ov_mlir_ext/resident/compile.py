"""Compiles a resident model, or imports one."""

from __future__ import annotations

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import openvino as ov

from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.engine import drafts
from ov_mlir_ext.engine.head_start import head_start
from ov_mlir_ext.engine.launching.weights import WeightOutOfRangeError
from ov_mlir_ext.engine.loaded import (
    CompiledSpec,
    Constants,
    LoadedModel,
    ThroughCache,
    Vouch,
    build_together,
    warn_of_bf16,
)
from ov_mlir_ext.engine.programs import tuned_programs
from ov_mlir_ext.engine.self_check import with_best_target
from ov_mlir_ext.engine.spec import ModelSpec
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
    native, specs, device = (
        [compile_for_host(core, model) for model in description.native],
        description.specs,
        gpu.device,
    )

    def load(target: Target, vouch: Vouch) -> tuple[list[LoadedModel], bool]:
        is_draft = gpu.builds_in_background and drafts.may_draft(specs, device, target)
        with head_start(specs, device, target):
            programs = [tuned_programs(spec, device, target, is_draft) for spec in specs]
            compiled = [CompiledSpec(x, device, target, own, vouch) for x, own in zip(specs, programs, strict=True)]
            is_from_cache = build_together(compiled, _cache_for(specs, gpu))
        return [_loaded(*pair, gpu) for pair in zip(compiled, description.weights, strict=True)], is_from_cache

    parts, is_from_cache = with_best_target(device, load)
    model = ResidentModel(core, outline, parts, native, gpu, is_from_cache)
    if any(part.compiled.is_draft for part in parts):
        model.completion = drafts.complete_later(parts, _cache_for(specs, gpu))
    return model


def _cache_for(specs: Sequence[ModelSpec], gpu: Gpu) -> ThroughCache | None:
    return (
        partial(blob.build_through_cache, gpu.cache_folder, specs, gpu.device, gpu.cipher) if gpu.cache_folder else None
    )


def _loaded(compiled: CompiledSpec, constants: Sequence[Constants], gpu: Gpu) -> LoadedModel:
    with suppress(WeightOutOfRangeError):
        return compiled.load(constants)
    warn_of_bf16(compiled.spec, "one of its weights")
    wide = compiled.in_another_range(compiled.spec.in_bf16())
    build_together([wide], _cache_for([wide.spec], gpu))
    return wide.load(constants)


def import_resident(core: ov.Core, stream: io.BytesIO, gpu: Gpu) -> ResidentModel:
    return ResidentModel(core, *blob.read(core, stream, gpu.device, gpu.cipher), gpu)
