"""Compiles a model that converts whole, or imports one."""

from __future__ import annotations

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import openvino as ov

from ov_mlir_ext.engine.launching.weights import WeightOutOfRangeError
from ov_mlir_ext.engine.loaded import CompiledSpec, Constants, warn_of_bf16
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.engine.spec import ModelSpec
from ov_mlir_ext.op import properties
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.op.properties import Config
from ov_mlir_ext.program.f16_range import F16Range
from ov_mlir_ext.resident import blob
from ov_mlir_ext.resident.base_model import compile_for_host
from ov_mlir_ext.resident.describe import describe
from ov_mlir_ext.resident.gpu import Gpu
from ov_mlir_ext.resident.model import ResidentModel
from ov_mlir_ext.rewrite.route import Whole
from ov_mlir_ext.rewrite.tail import HeadAndTail


def describe_as_configured(model: ov.Model, whole: Whole | MLIROp, config: Config) -> tuple[ModelSpec, list[Constants]]:
    scale = properties.activation_scale(model, config)
    spec, weights = describe(model, whole, properties.precision(config, on_gpu=True), scale)
    is_watched = isinstance(whole, Whole) and properties.is_f16_our_choice(config)
    cache_precision = properties.text(config.get("KV_CACHE_PRECISION", "")).lower()
    f16_range = F16Range.WATCHED if is_watched else F16Range.TRUSTED
    return replace(spec, cache_precision=cache_precision, f16_range=f16_range), weights


def compile_resident(
    core: ov.Core, spec: ModelSpec, constants: Sequence[Constants], gpu: Gpu, split: HeadAndTail | None
) -> ResidentModel:
    compiled, folder = CompiledSpec(spec, gpu.device, target_for(gpu.device)), gpu.cache_folder
    is_from_cache = bool(folder) and compiled.build(
        partial(blob.build_through_cache, folder, gpu.device, cipher=gpu.cipher)
    )
    tail = compile_for_host(core, split.tail) if split else None
    with suppress(WeightOutOfRangeError):
        return ResidentModel(core, compiled.load(constants), tail, gpu, is_from_cache)
    warn_of_bf16(spec, "one of its weights")
    return compile_resident(core, spec.in_bf16(), constants, gpu, split)


def import_resident(core: ov.Core, stream: io.BytesIO, gpu: Gpu) -> ResidentModel:
    return ResidentModel(core, *blob.read(core, stream, gpu.device, gpu.cipher), gpu)
