"""Whole models by both routes, against PyTorch f16 and the stock plugin. Needs an NVIDIA card."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Callable

import torch
from harness import OURS, DirectRun, PluginRun, check, print_table, torch_time
from networks import NETWORKS, converted
from together import measure_in_turn

WITH_STOCK = ("BERT", "Whisper")  # the stock plugin's attention faults the device on the larger ones


def prepare(case: tuple[str, bool]) -> Callable[[], list[list[str]]]:
    name, shows_profile = case
    torch.manual_seed(0)
    torch.set_num_threads(4)
    network, inputs = NETWORKS[name]()
    (model, expected), arrays = converted(network.eval(), inputs), [x.numpy() for x in inputs]
    inside, direct = PluginRun(model, arrays, OURS), DirectRun(model, arrays)
    profiled = PluginRun(model, arrays, OURS | {"PERF_COUNT": True}) if shows_profile else None
    stock = PluginRun(model, arrays, {}) if name.startswith(WITH_STOCK) else None
    network, halves = network.cuda().half(), [x.cuda().half() if x.is_floating_point() else x.cuda() for x in inputs]
    compiled = torch.compile(network)
    with torch.inference_mode():
        compiled(*halves)

    def measure() -> list[list[str]]:
        eager, peer = torch_time(lambda: network(*halves)), torch_time(lambda: compiled(*halves))
        ours, evaluate, stocks = inside.wall_time(), direct.wall_time(), stock and stock.wall_time(repeats=1)
        errors = [f"{check(run.result(), expected, 1e-2):.0e}" for run in (inside, direct, stock) if run]
        if profiled:
            by_kernel: Counter[str] = Counter()
            for _, kernel, time in profiled.profile():
                by_kernel[kernel] += time
            print(name, ", ".join(f"{kernel} {time:.3f}" for kernel, time in by_kernel.most_common()))
        host = [f"{time:.1f}" for time in direct.host_microseconds_a_kernel()]
        return [
            [name, f"{eager:.2f}", f"{ours:.2f} ({ours / eager:.2f}×)", f"{stocks:.0f}" if stocks else "", errors[0]],
            [name, f"{peer:.2f}", f"{evaluate:.2f} ({evaluate / peer:.2f}×)", *host, errors[1]],
        ]

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of a model's name")
    parser.add_argument("--profile", action="store_true", help="also print the plugin's time in each kind of kernel")
    arguments = parser.parse_args()
    cases = [(name, arguments.profile) for name in NETWORKS if arguments.only.lower() in name.lower()]
    inside, direct = zip(*measure_in_turn(prepare, cases), strict=True)
    print_table(["model", "PyTorch eager", "ours in the plugin", "stock plugin", "our error"], inside)
    header = ["model", "torch.compile", "ours through `evaluate`", "host µs a kernel", "the launch alone", "our error"]
    print_table(header, direct)


if __name__ == "__main__":
    main()
