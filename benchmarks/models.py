"""Whole models inside the GPU plugin, against PyTorch f16 eager and the stock plugin. Needs an NVIDIA card."""

from __future__ import annotations

import argparse
import json
from collections import Counter
from pathlib import Path

import openvino as ov
import torch
from harness import OURS, PluginRun, check, print_table, torch_time
from networks import NETWORKS

WITH_STOCK = ("BERT", "Whisper")  # the stock plugin's attention faults the device on the larger ones


def first(result: torch.Tensor | tuple[torch.Tensor, ...]) -> torch.Tensor:
    return result[0] if isinstance(result, tuple) else result


def measure(name: str, show_profile: bool) -> dict[str, float]:
    torch.manual_seed(0)
    network, inputs = NETWORKS[name]()
    network, inputs = network.eval().cuda(), [x.cuda() for x in inputs]
    with torch.no_grad():
        for vector in (p for p in network.parameters() if p.ndim == 1):
            vector.add_(torch.randn_like(vector) / 50)  # OpenVINO would drop biases of 0 and gains of 1
        expected = first(network(*inputs)).clone()
        model = ov.convert_model(
            network.cpu(), example_input=tuple(x.cpu() for x in inputs), input=[list(x.shape) for x in inputs]
        )
    arrays = [x.cpu().numpy() for x in inputs]
    ours = PluginRun(model, arrays, OURS)
    times = {"ours": ours.wall_time(), "compile": ours.compile_seconds, "error": check(ours.result(), expected, 1e-2)}
    if show_profile:
        by_kernel: Counter[str] = Counter()
        profile = PluginRun(model, arrays, OURS | {"PERF_COUNT": True}).profile()
        for _, kernel, time in profile:
            by_kernel[kernel] += time
        print(name, f"{len(profile)} kernels:", ", ".join(f"{k} {t:.3f}" for k, t in by_kernel.most_common()))
    if name.startswith(WITH_STOCK):
        stock = PluginRun(model, arrays, {})
        times |= {"stock": stock.wall_time(repeats=1), "stock compile": stock.compile_seconds}
        check(stock.result(), expected, 1e-2)
    network, halves = network.cuda().half(), [x.half() if x.is_floating_point() else x for x in inputs]
    return times | {"eager": torch_time(lambda: network(*halves))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of a model's name")
    parser.add_argument("--profile", action="store_true", help="also print the time in each kind of kernel")
    parser.add_argument("--json", type=Path, help="write the figures here, for plot.py")
    arguments = parser.parse_args()
    results = {name: measure(name, arguments.profile) for name in NETWORKS if arguments.only.lower() in name.lower()}
    rows = [
        [
            name,
            f"{t['eager']:.2f}",
            f"{t['ours']:.2f} ({t['ours'] / t['eager']:.2f}×)",
            f"{t['stock']:.0f}" if "stock" in t else "",
            f"{t['error']:.0e}",
            f"{t['compile']:.1f}" + (f" (stock {t['stock compile']:.1f})" if "stock" in t else ""),
        ]
        for name, t in results.items()
    ]
    print_table(["model", "PyTorch eager", "ours", "stock plugin", "our error", "compile, s"], rows)
    if arguments.json:
        arguments.json.write_text(json.dumps({"device": torch.cuda.get_device_name(), "models": results}))


if __name__ == "__main__":
    main()
