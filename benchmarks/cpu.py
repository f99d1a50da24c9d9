"""The `cpu` target against OpenVINO's CPU plugin, in f32, on OV_MLIR_DEVICE. MiniLM is a download."""

from __future__ import annotations

import statistics
import time

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from huggingface_hub import hf_hub_download

import ov_mlir_ext
from ov_mlir_ext.op.devices import default_device

F32 = {"INFERENCE_PRECISION_HINT": "f32"}
RNG = np.random.default_rng(0)
Job = tuple[ov.Model, list[np.ndarray]]


def attention() -> Job:
    parameters = [ops.parameter([1, 12, 512, 64], np.float32) for _ in range(3)]
    model = ov.Model([ops.scaled_dot_product_attention(*parameters)], parameters)
    return model, list(RNG.standard_normal((3, 1, 12, 512, 64), np.float32))


def matmul() -> Job:
    x = ops.parameter([512, 768], np.float32)
    model = ov.Model([ops.matmul(x, RNG.standard_normal((3072, 768), np.float32), False, True)], [x])
    return model, [RNG.standard_normal((512, 768), np.float32)]


def minilm() -> Job:
    model = ov.convert_model(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    model.reshape({port: [8, 128] for port in model.inputs})
    ids = RNG.integers(1000, 20000, (8, 128))
    return model, [ids, np.ones_like(ids), np.zeros_like(ids)]


def timed(compiled: ov.CompiledModel, inputs: list[np.ndarray]) -> tuple[float, np.ndarray]:
    request, times = compiled.create_infer_request(), []
    for _ in range(25):
        started = time.perf_counter()
        result = request.infer(inputs, share_inputs=True, share_outputs=True)[0]
        times.append((time.perf_counter() - started) * 1e3)
    return statistics.median(times[5:]), result.copy()


def main() -> None:
    core = ov_mlir_ext.Core()
    print(f"_{default_device().label}_\n\n| job | CPU plugin, ms | ours, ms | ratio |\n| --- | --- | --- | --- |")
    for name, job in {
        "attention [1,12,512,64]": attention,
        "MatMul 512×768×3072": matmul,
        "MiniLM, 8×128": minilm,
    }.items():
        model, inputs = job()
        peer, expected = timed(core.compile_model(model, "CPU", F32), inputs)
        ours, actual = timed(
            core.compile_model(model, "CPU", F32 | {"GPU_ENABLE_MLIR": True, "MLIR_PATTERNS": "*"}), inputs
        )
        if not np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected):
            raise SystemExit(f"wrong result for {name}")
        print(f"| {name} | {peer:.1f} | {ours:.1f} | {ours / peer:.2f}× |")


if __name__ == "__main__":
    main()
