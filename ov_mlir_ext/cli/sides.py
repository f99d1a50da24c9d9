"""What `check`, `bench` and `report` share: one model, compiled by stock OpenVINO and by us, and its inputs."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass
from typing import Any

import click
import numpy as np
import openvino as ov

from ov_mlir_ext.api.core import Core
from ov_mlir_ext.base.errors import ConfigError
from ov_mlir_ext.op.devices import device_named
from ov_mlir_ext.op.properties import Config, is_gpu
from ov_mlir_ext.tuning.sample_inputs import sample_inputs, tensor_like

TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "bf16": 8e-2}  # for a whole model, in which errors add up

inputs_option = click.option(
    "--inputs",
    "inputs_file",
    type=click.Path(exists=True, dir_okay=False),
    help="An .npz with an array for each input's name.  [default: generated]",
)


@dataclass(frozen=True)
class Sides:
    """One model, compiled by stock OpenVINO and by us.

    `host` is the OpenVINO device. Unless that is a GPU, it calls our kernels on the OpenCL `device`.
    """

    core: Core
    host: str
    device: str | None
    patterns: str | None
    precision: str | None

    @staticmethod
    def on(device: str | None, patterns: str | None, precision: str | None) -> Sides:
        core = Core()
        gpus = [name for name in core.available_devices if is_gpu(name)]
        if device is None:
            return Sides(core, gpus[0] if gpus else "CPU", None, patterns, precision)
        if not is_gpu(device.upper()):
            device_named(device)
            return Sides(core, "CPU", device, patterns, precision)
        if device.upper() not in (*gpus, *("GPU", "GPU.0") * bool(gpus)):
            raise ConfigError(f"the GPU plugin has no device {device}; `ov-mlir doctor` says what is missing")
        return Sides(core, device.upper(), None, patterns, precision)

    def stock(self, model: ov.Model, **config: Any) -> ov.CompiledModel:
        precision = self._precision
        if is_gpu(self.host) and "FP16" not in self.core.get_property(self.host, "OPTIMIZATION_CAPABILITIES"):
            precision = {"INFERENCE_PRECISION_HINT": "f32"}
        return self.core.compile_model(model, self.host, precision | config | {"GPU_ENABLE_MLIR": False})

    def ours(self, model: ov.Model, **config: Any) -> ov.CompiledModel:
        keys = {"GPU_ENABLE_MLIR": True, "MLIR_PATTERNS": self.patterns, "MLIR_DEVICE": self.device}
        keys["MLIR_BACKGROUND"] = False  # what is checked and timed must be what runs for good
        return self.core.compile_model(model, self.host, self._precision | keys | config)

    def reference(self, model: ov.Model) -> ov.CompiledModel:
        if "CPU" not in self.core.available_devices:
            return self.stock(model, INFERENCE_PRECISION_HINT="f32")
        exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
        # On a CPU without VNNI, the plugin's int8 sums saturate.
        return self.core.compile_model(model, "CPU", exact | {"LP_TRANSFORMS_MODE": False})

    @property
    def _precision(self) -> Config:
        return {"INFERENCE_PRECISION_HINT": self.precision} if self.precision else {"EXECUTION_MODE_HINT": "ACCURACY"}


def tolerance_for(model: ov.Model, precision: str | None) -> float:
    types = {port.get_element_type().get_type_name() for node in model.get_ops() for port in node.outputs()}
    return TOLERANCES[precision or ("f32" if types.isdisjoint(("f16", "bf16")) else "f16")]


def read_inputs(model: ov.Model, path: str | None) -> list[ov.Tensor]:
    if path is None:
        return sample_inputs(model)
    try:
        with np.load(path) as file:
            arrays = dict(file)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ConfigError(f"--inputs: {path} is no .npz file of plain arrays: {error}") from None
    tensors = []
    for port in model.inputs:
        names = sorted({*port.get_names(), port.get_node().get_friendly_name()})
        if (array := next((arrays[name] for name in names if name in arrays), None)) is None:
            raise ConfigError(f"--inputs has nothing for the input {names[0]!r}; it has {sorted(arrays)}")
        if not port.get_partial_shape().compatible(ov.PartialShape(list(array.shape))):
            raise ConfigError(
                f"--inputs: {names[0]!r} must have the shape {port.get_partial_shape()}, not {array.shape}"
            )
        tensors.append(tensor_like(port, array))
    return tensors


def run_once(compiled: ov.CompiledModel, inputs: list[ov.Tensor]) -> ov.InferRequest:
    request = compiled.create_infer_request()
    request.infer(inputs)
    return request
