"""Convolutional and diffusion models on remote tensors, against PyTorch in f16 and channels-last, on NVIDIA."""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import openvino as ov
import torch
from compile_time import in_a_child
from harness import OURS, GpuRun, check, core, print_table, used_memory
from image_networks import NETWORKS, SMALL_NETWORKS
from networks import converted
from peers import Replay, for_peer, over
from together import measure_in_turn

TOLERANCE = 2e-2
TRACED_SIDE = 32


def exported(name: str, folder: Path) -> tuple[torch.nn.Module, list[torch.Tensor], torch.Tensor]:
    """Saves the model with f16 weights. Gives the network, its inputs, and its result in f32."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    with torch.device("cuda"):  # the CPU takes a minute to draw the largest one's weights
        network, inputs = (NETWORKS | SMALL_NETWORKS)[name]()
    inputs = [x.cpu() for x in inputs]
    model, expected = converted(network.eval(), inputs, TRACED_SIDE)
    torch.cuda.empty_cache()
    ov.save_model(model, folder / "model.xml")
    np.savez(folder / "model.npz", *(x.numpy() for x in inputs), output=expected.cpu().numpy())
    return network, inputs, expected


def peers_of(network: torch.nn.Module, inputs: list[torch.Tensor]) -> tuple[list[Replay], int]:
    """The eager and the compiled network as CUDA graphs, and the least memory that either needs."""
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last_3d if inputs[0].ndim == 5 else torch.channels_last
    network = for_peer(network.half()).to(memory_format=layout)
    images = [x.contiguous(memory_format=layout) if x.ndim >= 4 else x for x in inputs]
    peers = [Replay(function, [x.numpy() for x in images]) for function in (network, torch.compile(network))]
    torch.cuda.empty_cache()
    return peers, sum(weight.nbytes for weight in network.parameters()) + min(peer.peak_bytes for peer in peers)


def prepare(root: str, name: str) -> Callable[[], tuple[list[str], list[str]]]:
    folder = Path(tempfile.mkdtemp(dir=root))
    os.environ["OV_MLIR_CACHE_DIR"] = str(folder / "caches")
    torch.set_num_threads(2)
    network, inputs, expected = exported(name, folder)
    peers, peers_bytes = peers_of(network, inputs)
    core().get_default_context("GPU")

    def measure() -> tuple[list[str], list[str]]:
        cold, warm = (in_a_child(folder / "model.xml", "ours", folder / "caches", True)[0] for _ in range(2))
        before = used_memory()
        ours = GpuRun(core().read_model(folder / "model.xml"), [x.numpy() for x in inputs], OURS)
        own, own_bytes = ours.wall_time(), used_memory() - before
        peer_errors = [check(peer.with_numpy()[0], expected, TOLERANCE) for peer in peers]
        times = [peer.device_time() for peer in peers]
        errors = [f"{error:.0e}" for error in (check(ours.result(), expected, TOLERANCE), max(peer_errors))]
        speed = [name, *(f"{time:.2f}" for time in times), over(own, min(times)), *errors]
        return speed, [
            name,
            f"{peers_bytes / 1e9:.2f}",
            over(own_bytes / 1e9, peers_bytes / 1e9),
            f"{cold:.1f}",
            f"{warm:.1f}",
        ]

    return measure


def main(names: Iterable[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the models' names")
    parts = parser.parse_args().only
    with tempfile.TemporaryDirectory() as root:
        rows = measure_in_turn(partial(prepare, root), [name for name in names if any(part in name for part in parts)])
    speeds, costs = zip(*rows, strict=True)
    print_table(["model", "PyTorch eager", "torch.compile", "ours", "our error", "PyTorch's error"], speeds)
    print_table(["model", "PyTorch's memory, GB", "ours", "compiling cold, s", "warm"], costs)


if __name__ == "__main__":
    main(NETWORKS)
