"""Seconds from `compile_model` to the first result, and the calls that follow it. Needs an NVIDIA card and genai."""

from __future__ import annotations

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import openvino as ov
import psutil

import ov_mlir_ext

PROMPT, TOLERANCE, STOCKS_SECONDS = 32, 1e-2, 45
MOST_SHORTFALL = 0.05  # of the chosen token's logit below the best, in standard deviations of the logits
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
ROWS = [
    ("ResNet-50, batch 1", "resnet", "direct"),
    ("Llama 1.2B", "llama", "direct"),
    ("Llama 1.2B through genai", "llama", "genai"),
]
Call = Callable[[], bool]  # tells whether its result is right


def direct(folder: Path, is_ours: bool) -> Callable[[], Call]:
    core, inputs = ov_mlir_ext.Core(), dict(np.load(folder / "inputs.npz"))
    model, expected = core.read_model(folder / "openvino_model.xml"), np.load(folder / "expected.npy")
    core.get_default_context("GPU")

    def start() -> Call:
        compiled = core.compile_model(model, "GPU", {"GPU_ENABLE_MLIR": is_ours, "MLIR_PATTERNS": "*"})
        if is_ours and {own.route for own in ov_mlir_ext.what_runs(compiled).partitions} != {"resident"}:
            raise SystemExit(f"it isn't resident: {ov_mlir_ext.what_runs(compiled)}")
        request = compiled.create_infer_request()

        def call() -> bool:
            request.reset_state()
            found = request.infer(inputs, share_outputs=True)[0].reshape(-1, expected.size)[-1]
            return np.square(found - expected).sum() <= TOLERANCE**2 * np.square(expected).sum()

        return call

    return start


def through_genai(folder: Path, is_ours: bool) -> Callable[[], Call]:
    import openvino_genai as genai

    ids, expected = np.load(folder / "inputs.npz")["input_ids"], np.load(folder / "expected.npy")
    least = expected.max() - MOST_SHORTFALL * expected.std()
    if is_ours:
        os.environ["OV_GPU_ENABLE_MLIR"] = "1"
        ov_mlir_ext.install()

    def start() -> Call:
        pipeline, config = genai.LLMPipeline(folder, "GPU"), genai.GenerationConfig(max_new_tokens=1, ignore_eos=True)
        return lambda: expected[pipeline.generate(ov.Tensor(ids), config).tokens[0][0]] >= least

    return start


def measure(folder: str, way: str, side: str) -> None:
    """Prints the seconds to the first result, then the median and the longest ms of a call while children build."""

    def milliseconds() -> float:
        before = time.perf_counter()
        if not call():
            raise SystemExit(f"{side}: wrong result")
        return (time.perf_counter() - before) * 1e3

    start = (direct if way == "direct" else through_genai)(Path(folder), side == "ours")
    began = time.perf_counter()
    call = start()
    milliseconds()
    first, times = time.perf_counter() - began, []
    while psutil.Process().children() or not times:
        times.append(milliseconds())
    last = time.perf_counter()
    while len(times) > 1 and time.perf_counter() < last + 2:  # the swap follows the child's end
        times.append(milliseconds())
    print(json.dumps([first, last - began, statistics.median(times), max(times)]))


def in_a_child(folder: Path, way: str, side: str) -> list[float]:
    """Our cache and the driver's lie in one folder for each way and side, so its first use is cold."""
    (caches := folder / f"{way}-{side}").mkdir(exist_ok=True)
    variables = {"OV_MLIR_CACHE_DIR": str(caches), "CUDA_CACHE_PATH": str(caches / "driver"), "OV_MLIR_BACKGROUND": "1"}
    command = [sys.executable, __file__, folder, way, side]
    try:
        limit = STOCKS_SECONDS if side == "stock" else None
        done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True, timeout=limit)
    except subprocess.SubprocessError:
        if side == "ours":
            raise
        return [math.nan]
    return json.loads(done.stdout)


def save(folder: Path, model: ov.Model, inputs: dict[str, np.ndarray]) -> None:
    ov.save_model(model, folder / "openvino_model.xml", compress_to_fp16=False)
    np.savez(folder / "inputs.npz", **inputs)
    np.save(folder / "expected.npy", np.atleast_2d(ov.compile_model(model, "CPU", EXACT)(inputs)[0].squeeze())[-1])


def save_models(folder: Path) -> None:
    import skeleton
    from offline_models import language_inputs, traced

    resnet, image = traced("resnet_50", 1), np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    save(folder / "resnet", resnet, {resnet.input().any_name: image})
    save(folder / "llama", skeleton.model_of("llama-1b"), language_inputs(0, PROMPT))
    (folder / "llama" / "generation_config.json").write_text('{"eos_token_id": 1, "pad_token_id": 0}')


def main() -> None:
    from harness import print_table

    with tempfile.TemporaryDirectory() as name:
        save_models(folder := Path(name))
        rows = []
        for title, model, way in ROWS:
            run = partial(in_a_child, folder / model, way)
            (stock, *_), (first, built, usual, longest) = run("stock"), run("ours")
            times = [stock, first, stock if math.isnan(stock) else run("stock")[0], run("ours")[0]]
            starts = ["no result" if math.isnan(seconds) else f"{seconds:.1f}" for seconds in times]
            rows.append([title, *starts, f"{built:.0f}", f"{usual:.1f}", f"{longest:.0f}"])
    later = ["until our children end", "a call meanwhile, ms", "the longest"]
    print_table(["", "stock, cold", "ours", "stock, warm", "ours", *later], rows)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
