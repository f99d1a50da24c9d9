"""Compile time for the GPU, beside the stock plugin's, and how it grows with depth. Needs an NVIDIA card."""

from __future__ import annotations

import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import openvino as ov

import ov_mlir_ext

DEPTHS = (4, 40)
TOLERANCE = 1e-2


def compile_once(path: str, side: str) -> None:
    """Prints the seconds until a model can run, and the megabytes by which that raised the peak of memory."""
    core = ov_mlir_ext.Core()
    model, data = core.read_model(path), np.load(Path(path).with_suffix(".npz"))
    inputs = [data[f"arr_{n}"] for n in range(len(model.inputs))]
    core.get_default_context("GPU")
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    if side == "evaluate":
        converted, results = ov_mlir_ext.transform(model, "*", "f16"), ov.TensorVector([ov.Tensor(ov.Type.f32, [0])])
        converted.evaluate(results, [*map(ov.Tensor, inputs)])
    else:
        compiled = core.compile_model(model, "GPU", {"GPU_ENABLE_MLIR": side == "ours", "MLIR_PATTERNS": "*"})
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = results[0].data if side == "evaluate" else compiled(inputs)[0]
    if not np.linalg.norm(result - data["output"]) <= TOLERANCE * np.linalg.norm(data["output"]):
        raise SystemExit(f"{side}: wrong result")
    print(json.dumps([seconds, (peak - before) / 1024]))


def save_bert(path: Path, layers: int) -> Path:
    import torch
    from networks import bert_base, converted

    network, inputs = bert_base(layers)
    model, expected = converted(network.eval(), inputs)
    ov.save_model(model, path, compress_to_fp16=False)
    np.savez(path.with_suffix(".npz"), inputs[0].numpy(), output=expected.to(torch.float).cpu().numpy())
    return path


def in_a_child(path: Path, side: str, caches: Path, driver_cache: bool = False) -> list[float]:
    """Runs `compile_once` in a new process. Our cache and the driver's are in `caches`, so its first use is cold."""
    folders = {"OV_MLIR_CACHE_DIR": str(caches), "CUDA_CACHE_PATH": str(caches / "driver")}
    folders["CUDA_CACHE_DISABLE"] = str(int(not driver_cache))
    command = [sys.executable, __file__, path, side]
    return json.loads(subprocess.run(command, env=os.environ | folders, stdout=subprocess.PIPE, check=True).stdout)


def three_times(path: Path, side: str) -> list[float]:
    caches = path.parent / side
    return [in_a_child(path, side, *how)[0] for how in ((caches / "off", False), (caches, True), (caches, True))]


def main() -> None:
    from harness import print_table

    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        with multiprocessing.get_context("spawn").Pool(3) as pool:
            path, *others = pool.starmap(save_bert, [(folder / f"{n}.xml", n) for n in (12, *DEPTHS)])
        times = [three_times(path, side) for side in ("stock", "ours", "evaluate")]
        for state, stock, ours, direct in zip(("cold, driver cache off", "cold", "warm"), *times, strict=True):
            rows.append([state, f"{stock:.1f}", f"{ours:.1f} ({ours / stock:.2f}×)", f"{direct:.1f}"])
        print_table(["BERT-base, seconds", "stock plugin", "ours", "ours, to a first `evaluate`"], rows)
        few, many = (in_a_child(own, "ours", own.with_suffix("")) for own in others)
        rows = [
            [what, f"{a:.{digits}f}", f"{b:.{digits}f}", f"{b / a:.1f}×"]
            for what, digits, a, b in zip(("seconds", "peak memory, MB"), (1, 0), few, many, strict=True)
        ]
        print_table(["cold, driver cache off", *(f"{n} layers" for n in DEPTHS), "ratio"], rows)


if __name__ == "__main__":
    compile_once(*sys.argv[1:]) if sys.argv[1:] else main()
