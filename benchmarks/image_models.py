"""Convolutional and diffusion models on remote tensors, against PyTorch in f16 and channels-last, on NVIDIA."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
from harness import OURS, GpuRun, check, print_table
from image_networks import NETWORKS
from networks import converted
from peers import Replay, for_peer, over
from together import measure_in_turn

TOLERANCE = 2e-2
TRACED_SIDE = 32


def prepare(name: str) -> Callable[[], list[str]]:
    torch.manual_seed(0)
    torch.set_num_threads(4)
    torch.backends.cudnn.benchmark = True
    network, inputs = NETWORKS[name]()
    (model, expected), arrays = converted(network.eval(), inputs, TRACED_SIDE), [x.numpy() for x in inputs]
    ours = GpuRun(model, arrays, OURS)
    network = for_peer(network).to(memory_format=torch.channels_last)
    images = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    peers = [Replay(function, [x.numpy() for x in images]) for function in (network, torch.compile(network))]

    def measure() -> list[str]:
        peer_errors = [check(peer.with_numpy()[0], expected, TOLERANCE) for peer in peers]
        times, own = [peer.device_time() for peer in peers], ours.wall_time()
        errors = [f"{error:.0e}" for error in (check(ours.result(), expected, TOLERANCE), max(peer_errors))]
        return [name, *(f"{time:.2f}" for time in times), over(own, min(times)), *errors]

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the models' names")
    parts = parser.parse_args().only
    rows = measure_in_turn(prepare, [name for name in NETWORKS if any(part in name for part in parts)])
    print_table(["model", "PyTorch eager", "torch.compile", "ours", "our error", "PyTorch's error"], rows)


if __name__ == "__main__":
    main()
