"""Compiles a model that converts whole, or imports one."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import replace

import openvino as ov

from ov_mlir_ext.op import properties
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.op.properties import Config
from ov_mlir_ext.resident import blob
from ov_mlir_ext.resident.arenas import kernels_of
from ov_mlir_ext.resident.base_model import compile_for_host
from ov_mlir_ext.resident.describe import Constants, describe
from ov_mlir_ext.resident.description import Description
from ov_mlir_ext.resident.gpu import Gpu
from ov_mlir_ext.resident.loaded import layouts_of, load
from ov_mlir_ext.resident.model import ResidentModel
from ov_mlir_ext.rewrite.route import Whole
from ov_mlir_ext.rewrite.tail import Split


def describe_as_configured(
    model: ov.Model, whole: Whole | MLIROp, config: Config
) -> tuple[Description, list[Constants]]:
    scale = properties.activation_scale(model, config)
    description, weights = describe(model, whole, properties.precision(config, on_gpu=True), scale)
    return replace(description, cache_precision=properties.text(config.get("KV_CACHE_PRECISION", "")).lower()), weights


def compile_resident(
    core: ov.Core, description: Description, constants: Sequence[Constants], gpu: Gpu, split: Split | None
) -> ResidentModel:
    device, layouts = gpu.device, layouts_of(description, gpu.device)
    is_from_cache = bool(gpu.cache_folder) and blob.build_through_cache(gpu.cache_folder, device, kernels_of(layouts))
    tail = compile_for_host(core, split.tail) if split else None
    return ResidentModel(core, load(description, layouts, constants, tail), gpu, is_from_cache)


def import_resident(core: ov.Core, stream: io.BytesIO, gpu: Gpu) -> ResidentModel:
    return ResidentModel(core, blob.read(core, stream, gpu.device), gpu)
