"""CPU seconds from `compile_model` to the first result on Intel's driver, beside the stock plugin's. Needs no GPU."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

import numpy as np
import openvino as ov
import psutil
from huggingface_hub import hf_hub_download
from intel_driver import PRODUCTS, call
from offline_models import language_inputs, language_model

import ov_mlir_ext

MINILM, QWEN = "MiniLM, dynamic", "Qwen3 0.6B in int4"
ROWS = [(MINILM, "arc-b"), (MINILM, "arc-a"), (MINILM, "meteor-lake"), (QWEN, "lunar-lake")]


def cpu_seconds() -> float:
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(psutil.Process().cpu_times()[2:4]) + sum(sum(x.cpu_times()[:2]) for x in children)


def first_result(path: Path, is_ours: bool) -> tuple[float, float]:
    """The seconds up to the first result, and those that the background takes after it."""
    core = ov_mlir_ext.Core()
    model, _ = core.read_model(path), core.get_default_context("GPU")
    inputs = language_inputs(0, 32) if model.get_sinks() else [np.ones((1, 32), np.int64)] * 3
    start = cpu_seconds()
    compiled = core.compile_model(model, "GPU", {"GPU_ENABLE_MLIR": is_ours, "MLIR_PATTERNS": "*"})
    compiled(inputs)
    first = cpu_seconds()
    if is_ours and [own.route for own in ov_mlir_ext.what_runs(compiled).partitions] != ["resident"]:
        raise RuntimeError(f"it isn't resident: {ov_mlir_ext.what_runs(compiled)}")
    if is_ours and compiled.completion:
        compiled.completion.result()
    return first - start, cpu_seconds() - first


def main() -> None:
    import intel_startup  # the child can't import `__main__`

    print("| model | product | stock | ours | ratio | later, in the background | stock, warm | ours, warm |")
    print("| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{n}.xml") for n, name in enumerate((MINILM, QWEN))}
        ov.save_model(ov.convert_model(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), paths[MINILM])
        ov.save_model(language_model("qwen3-0.6b-int4"), paths[QWEN], compress_to_fp16=False)
        for name, key in ROWS:
            times = []
            for is_ours in (False, True):
                caches = dict.fromkeys(["OV_MLIR_CACHE_DIR", "NEO_CACHE_DIR"], tempfile.mkdtemp(dir=folder))
                arguments = PRODUCTS[key], intel_startup.first_result, paths[name], is_ours
                times += [call(*arguments, variables=caches) for _ in range(2)]
            (stock, _), (warm_stock, _), (ours, later), (warm, _) = times
            cells = f"{stock:.1f} | {ours:.1f} | {ours / stock:.2f}× | {later:.1f} | {warm_stock:.1f} | {warm:.1f}"
            print(f"| {name} | {PRODUCTS[key].name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
