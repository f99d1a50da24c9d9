"""What the default precision's watch on f16's range costs, against a hint of plain f16. Needs an NVIDIA card."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from harness import OURS, GpuRun, check, print_table
from language_model import JOBS, SHAPE, Decoder, Llama
from networks import NETWORKS, converted
from together import measure_in_turn

CONFIGS = [OURS | {"INFERENCE_PRECISION_HINT": "f16"}, OURS]
LLAMA = "Llama 1.2B"


def in_turns(name: str, sides: Sequence[Callable[[], float]], rounds: int) -> list[str]:
    """A table's row with each side's time.

    The sides take turns in random order, since the card's clock drifts by more than they differ.
    """
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for n in random.sample(range(len(sides)), len(sides)):
            times[n].append(sides[n]())
    plain, watched = map(statistics.median, times)
    return [name, f"{plain:.3f}", f"{watched:.3f}", f"{watched / plain - 1:+.1%}"]


def prepare(name: str) -> Callable[[], list[list[str]]]:
    torch.manual_seed(0)
    torch.set_num_threads(2)
    if name == LLAMA:
        llama = Llama(SHAPE)
        decoders, jobs = [Decoder(llama, config) for config in CONFIGS], [j for j in JOBS[1:] if j.shape == SHAPE]
        return lambda: [in_turns(job.name, [partial(x.median, job, True) for x in decoders], 7) for job in jobs]
    network, inputs = NETWORKS[name]()
    model, expected = converted(network.eval(), inputs)
    runs = [GpuRun(model, [x.numpy() for x in inputs], config) for config in CONFIGS]

    def measure() -> list[list[str]]:
        row = in_turns(name, [partial(run.wall_time, 8) for run in runs], 25)
        for run in runs:
            check(run.result(), expected, 1e-2)
        return [row]

    return measure


if __name__ == "__main__":
    tables = measure_in_turn(prepare, [*NETWORKS, LLAMA])
    print_table(["model", "a hint of f16", "the default", "cost"], [row for rows in tables for row in rows])
