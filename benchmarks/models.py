"""Whole models, compiled for the GPU and through `evaluate`, against PyTorch f16 and the stock plugin, on NVIDIA."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Callable

import torch
from harness import OURS, DirectRun, GpuRun, check, host_time, print_table
from networks import NETWORKS, converted
from peers import PEER_COLUMNS, Peer, compared, for_peer, over
from together import measure_in_turn

WITH_STOCK = ("BERT", "Whisper")  # the stock plugin's attention faults the device on the larger ones


def prepare(case: tuple[str, bool]) -> Callable[[], list[list[str]]]:
    name, shows_profile = case
    torch.manual_seed(0)
    torch.set_num_threads(4)
    network, inputs = NETWORKS[name]()
    (model, expected), arrays = converted(network.eval(), inputs), [x.numpy() for x in inputs]
    on_gpu, direct = GpuRun(model, arrays, OURS), DirectRun(model, arrays)
    profiled = GpuRun(model, arrays, OURS | {"PERF_COUNT": True}) if shows_profile else None
    stock = GpuRun(model, arrays, {}) if name.startswith(WITH_STOCK) else None
    network = for_peer(network)
    peer = Peer(network, torch.compile(network), arrays)

    def measure() -> list[list[str]]:
        peers, stocks = peer.times(expected, 1e-2), f"{stock.wall_time(repeats=1):.0f}" if stock else ""
        remote, with_numpy = on_gpu.wall_time(), host_time(lambda: on_gpu.with_numpy(arrays))
        copies = [f"{peers.copies:.2f}", over(with_numpy - remote, peers.copies)]
        evaluate = [over(direct.wall_time(), peers.best), over(host_time(direct.with_numpy), peers.with_numpy)]
        errors = [f"{check(run.result(), expected, 1e-2):.0e}" for run in (on_gpu, direct, stock) if run]
        check(on_gpu.with_numpy(arrays), expected, 1e-2), check(direct.with_numpy(), expected, 1e-2)
        if profiled:
            by_kernel: Counter[str] = Counter()
            for _, kernel, time in profiled.profile():
                by_kernel[kernel] += time
            print(name, ", ".join(f"{kernel} {time:.3f}" for kernel, time in by_kernel.most_common()))
        host = [f"{time:.1f}" for time in direct.host_microseconds_a_kernel()]
        return [
            [name, *compared(peers, remote, with_numpy), stocks, errors[0], *copies],
            [name, *evaluate, *host, errors[1]],
        ]

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of a model's name")
    parser.add_argument("--profile", action="store_true", help="also print our time in each kind of kernel")
    arguments = parser.parse_args()
    cases = [(name, arguments.profile) for name in NETWORKS if arguments.only.lower() in name.lower()]
    on_gpu, direct = zip(*measure_in_turn(prepare, cases), strict=True)
    print_table(
        ["model", *PEER_COLUMNS, "stock plugin", "our error", "PyTorch's copies", "what NumPy adds to ours"], on_gpu
    )
    header = ["through `evaluate`", "remote tensors", "NumPy", "host µs a kernel", "the launch alone", "our error"]
    print_table(header, direct)


if __name__ == "__main__":
    main()
