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


def show_waits(model: ov.Model) -> None:
    started = time.perf_counter()
    request, waits = core().compile_model(model, "GPU", OURS).create_infer_request(), []
    print(f"{model.input().get_partial_shape()} compiled in {time.perf_counter() - started:.1f} s.", end=" ")
    for length in np.random.default_rng(1).integers(1, 513, 200).tolist():
        started = time.perf_counter()
        request.infer([tokens(1, length)])
        if (seconds := time.perf_counter() - started) > STALL:
            waits.append(f"{seconds:.1f} s at {length}")
    print("Waits in 200 random lengths:", ", ".join(waits) or "none")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, default=8, help="how many to compare; each needs a static build")
    count, (network, inputs) = parser.parse_args().lengths, bert_base()
    for vector in (p for p in network.parameters() if p.ndim == 1):
        vector.add_(torch.randn_like(vector) / 50)  # OpenVINO would drop biases of 0 and gains of 1
    model = ov.convert_model(network.eval(), example_input=inputs[0][:2, :9], input=[[-1, -1]])
    show_waits(model)
    show_waits(reshaped(model, 1, ov.Dimension(1, 512)))

    # One from each part of the range, in random order. No call repeats the length before it.
    rng = np.random.default_rng(0)
    lengths = [int(rng.choice(part)) for part in rng.permutation(np.array_split(np.arange(32, 512), count))]
    dynamic, network = PluginRun(model, [tokens(BATCH, 1)], OURS, [(BATCH, 1, WIDTH)]), network.cuda()
    feeds = {n: dynamic.tensors([tokens(BATCH, n)], [(BATCH, n, WIDTH)]) for n in lengths}
    times: dict[int, list[float]] = {n: [] for n in lengths}
    for length in lengths * ROUNDS:
        dynamic.use(feeds[length])
        times[length].append(dynamic.infer())
    rows = []
    for length in sorted(lengths):
        static = PluginRun(reshaped(model, BATCH, length), [tokens(BATCH, length)], OURS)
        rows.append((str(length), static.wall_time(), statistics.median(times[length])))
        dynamic.use(feeds[length])
        for run in (static, dynamic):
            check(run.result(), network(torch.from_numpy(tokens(BATCH, length)).cuda()), 1e-2)
    rows.append(("mean", *(statistics.mean(row[n] for row in rows) for n in (1, 2))))
    print_table(["length", "static", "dynamic"], [[n, f"{s:.2f}", f"{d:.2f} ({d / s:.2f}×)"] for n, s, d in rows])


if __name__ == "__main__":
    main()
