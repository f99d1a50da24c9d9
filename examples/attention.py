"""One attention node through MLIR, checked against NumPy. It needs no download and no GPU."""

import sys

import numpy as np
import openvino as ov
import openvino.opset13 as ops

import ov_mlir_ext

parameters = [ops.parameter([1, 4, -1, 64], np.float32) for _ in range(3)]
model = ov.Model([ops.scaled_dot_product_attention(*parameters)], parameters)

core = ov.Core()
core.add_extension(ov_mlir_ext.MLIROp)
device = "GPU" if any(name.startswith("GPU") for name in core.available_devices) else "CPU"
compiled = core.compile_model(model, device, {"GPU_ENABLE_MLIR": True, "INFERENCE_PRECISION_HINT": "f32"})

query, key, value = np.random.default_rng(0).standard_normal((3, 1, 4, 100, 64), np.float32)
weights = np.exp(query @ key.swapaxes(-1, -2) / 8)
expected = weights / weights.sum(-1, keepdims=True) @ value
difference = abs(compiled([query, key, value])[0] - expected).max()

execution = ov_mlir_ext.what_runs(compiled)
print(execution)
print(f"largest difference from NumPy: {difference:.1e}")
sys.exit(0 if execution and difference < 1e-4 else 1)
