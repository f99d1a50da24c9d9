"""Compiles parts of OpenVINO models through MLIR into OpenCL kernels.

The names below are the whole public interface. Every submodule is private.
"""

from ov_mlir_ext.base import checkout as _checkout  # noqa: F401, I001  (it must come first)
from ov_mlir_ext.api.compile_mlir import compile_mlir
from ov_mlir_ext.api.core import Core
from ov_mlir_ext.api.core import adopt as _adopt
from ov_mlir_ext.api.execution import Execution, what_runs
from ov_mlir_ext.api.genai.converted import guard_genai as _guard_genai
from ov_mlir_ext.api.install import install
from ov_mlir_ext.base.errors import CompileError, ConfigError, DeviceError, InputError, MLIRError
from ov_mlir_ext.op.mlir_op import MLIROp
from ov_mlir_ext.op.openvino_patches import patch_on_import as _patch_on_import
from ov_mlir_ext.rewrite.explain import Explanation, explain
from ov_mlir_ext.rewrite.transform import transform

__version__ = "0.1.0"
__all__ = [
    "CompileError",
    "ConfigError",
    "Core",
    "DeviceError",
    "Execution",
    "Explanation",
    "InputError",
    "MLIRError",
    "MLIROp",
    "compile_mlir",
    "explain",
    "install",
    "transform",
    "what_runs",
]

_patch_on_import(MLIROp, _adopt, _guard_genai)
