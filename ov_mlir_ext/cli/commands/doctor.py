"""`ov-mlir doctor`."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict, dataclass
from typing import TextIO

import click
import numpy as np
import openvino as ov
import pyopencl as cl

from ov_mlir_ext.api.compile_mlir import compile_mlir
from ov_mlir_ext.base.errors import ConfigError, MLIRError
from ov_mlir_ext.cli import options
from ov_mlir_ext.engine.self_check import target_for
from ov_mlir_ext.op.devices import device_of_context
from ov_mlir_ext.runtime import discovery
from ov_mlir_ext.runtime.device import Device
from ov_mlir_ext.runtime.intel_cpu import HOW_TO_INSTALL

_TEST_FUNCTION = """
!m = tensor<40x40xf32>
func.func @doctor(%x: !m) -> !m {
  %zeros = arith.constant dense<0.0> : !m
  %y = linalg.matmul ins(%x, %x : !m, !m) outs(%zeros : !m) -> !m
  return %y : !m
}"""
_DRIVERS = "intel-opencl-icd for Intel, the proprietary driver for NVIDIA (in a container, also its nvidia.icd)"


@dataclass(frozen=True)
class _Finding:
    number: str
    name: str
    is_gpu: bool
    openvino_name: str | None
    target: str | None
    failure: str | None

    def __str__(self) -> str:
        plugin = f"the GPU plugin's {self.openvino_name}" if self.openvino_name else "not seen by the GPU plugin"
        test = f"the test kernel failed: {self.failure}" if self.failure else "the test kernel is right"
        return f"{self.number} {self.name}\n    {plugin}; target {self.target or 'none'}; {test}"


@click.command(epilog=options.examples("doctor", "doctor --json -"))
@options.json_option
def doctor(json_file: TextIO | None) -> None:
    """List the OpenCL devices, test each, and say what is missing.

    The exit status is 1 unless some device runs the test kernel.
    """
    names = _openvino_names()
    found = [_examine(number, device, names.get(device.int_ptr)) for number, device in discovery.all_devices().items()]
    advice = _advice(found)
    if json_file:
        json.dump({"openvino": ov.__version__, "devices": [*map(asdict, found)], "advice": advice}, json_file, indent=1)
    else:
        click.echo("\n".join([f"OpenVINO {ov.__version__}", *map(str, found), *advice]))
    sys.exit(0 if any(finding.failure is None for finding in found) else 1)


def _openvino_names() -> dict[int, str]:
    core = ov.Core()
    gpus = (name for name in core.available_devices if name.startswith("GPU"))
    return {device_of_context(core.get_default_context(name)).queue.device.int_ptr: name for name in gpus}


def _examine(number: str, device: cl.Device, openvino_name: str | None) -> _Finding:
    target, x = None, np.arange(1600, dtype=np.float32).reshape(40, 40) % 7
    try:
        context = cl.Context([device])
        opened = Device.of(cl.CommandQueue(context))
        target = target_for(opened).name
        failure = None if np.array_equal(compile_mlir(_TEST_FUNCTION, opened.queue)(x), x @ x) else "wrong result"
    except ConfigError:
        raise
    except (MLIRError, cl.Error) as error:
        failure = str(error)
    return _Finding(number, discovery.label(device), not discovery.is_cpu(device), openvino_name, target, failure)


def _advice(found: list[_Finding]) -> list[str]:
    gpus = [finding for finding in found if finding.is_gpu]
    advice = [] if gpus else [f"No GPU was found. Install its OpenCL driver: {_DRIVERS}."]
    if all(finding.failure for finding in found):
        advice.append(f"No device can run MLIR kernels, so models run as in stock. For the CPU, {HOW_TO_INSTALL}.")
    return advice + [
        f"The GPU plugin doesn't see {gpu.number}. It needs the system's OpenCL loader (ocl-icd-libopencl1). "
        f"Without the plugin, compile for CPU with GPU_ENABLE_MLIR and MLIR_DEVICE={gpu.number}."
        for gpu in gpus
        if not gpu.openvino_name
    ]
