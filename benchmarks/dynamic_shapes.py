"""BERT-base with a dynamic length inside the GPU plugin: its waits, and its speed beside static builds.

Needs an NVIDIA card.
"""

from __future__ import annotations

import argparse
import statistics
import time

import numpy as np
import openvino as ov
import torch
from harness import OURS, PluginRun, check, core, print_table
from networks import bert_base

BATCH, WIDTH, ROUNDS = 8, 768, 20
STALL = 0.1  # seconds; a call that takes longer has waited for a build


def tokens(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(1000, 30000, (batch, length))


def reshaped(model: ov.Model, *shape: int | ov.Dimension) -> ov.Model:
    result = model.clone()
    result.reshape(ov.PartialShape(list(shape)))
    return result


def waits_of(model: ov.Model) -> list[str]:
    started = time.perf_counter()
    request, waits = core().compile_model(model, "GPU", OURS).create_infer_request(), []
    row = [f"`{model.input().get_partial_shape()}`", f"{time.perf_counter() - started:.1f}"]
    for length in np.random.default_rng(1).integers(1, 513, 200).tolist():
        started = time.perf_counter()
        request.infer([tokens(1, length)])
        if (seconds := time.perf_counter() - started) > STALL:
            waits.append(f"{seconds:.1f} s at {length}")
    return [*row, ", ".join(waits) or "none"]


def static_time(model: ov.Model, length: int, expected: torch.Tensor) -> float:
    run = PluginRun(model, [tokens(BATCH, length)], OURS)
    milliseconds = run.wall_time()
    check(run.result(), expected, 1e-2)
    return milliseconds


def dynamic_times(model: ov.Model, lengths: list[int], expected: dict[int, torch.Tensor]) -> dict[int, float]:
    run = PluginRun(model, [tokens(BATCH, 1)], OURS, [(BATCH, 1, WIDTH)])
    feeds = {n: run.tensors([tokens(BATCH, n)], [(BATCH, n, WIDTH)]) for n in lengths}
    times: dict[int, list[float]] = {n: [] for n in lengths}
    for length in lengths * ROUNDS:
        run.use(feeds[length])
        times[length].append(run.infer())
    for length in lengths:
        run.use(feeds[length])
        check(run.result(), expected[length], 1e-2)
    return {n: statistics.median(own) for n, own in times.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, default=6, help="how many to compare; each needs a static build")
    count, (network, inputs) = parser.parse_args().lengths, bert_base()
    for vector in (p for p in network.parameters() if p.ndim == 1):
        vector.add_(torch.randn_like(vector) / 50)  # OpenVINO would drop biases of 0 and gains of 1
    model = ov.convert_model(network.eval(), example_input=inputs[0][:2, :9], input=[[-1, -1]])
    waits = [waits_of(own) for own in (model, reshaped(model, 1, ov.Dimension(1, 512)))]

    # One from each part of the range, in random order. No call repeats the length before it.
    rng = np.random.default_rng(0)
    lengths = [int(rng.choice(part)) for part in rng.permutation(np.array_split(np.arange(32, 512), count))]
    network = network.cuda()
    expected = {n: network(torch.from_numpy(tokens(BATCH, n)).cuda()) for n in lengths}
    columns = [
        {n: static_time(reshaped(model, BATCH, n), n, expected[n]) for n in lengths},
        *(dynamic_times(own, lengths, expected) for own in (reshaped(model, BATCH, -1), model)),
    ]
    table = {str(n): [column[n] for column in columns] for n in sorted(lengths)}
    table["mean"] = [statistics.mean(column.values()) for column in columns]
    rows = [[n, f"{s:.2f}", *(f"{t:.2f} ({t / s:.2f}×)" for t in others)] for n, (s, *others) in table.items()]
    print_table(["length", "static", "dynamic length", "dynamic batch and length"], rows)
    print_table(["input shape", "compile, s", "waits in 200 random lengths"], waits)


if __name__ == "__main__":
    main()
