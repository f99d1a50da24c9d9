"""BERT-base with a dynamic length: its waits, and its speed beside static builds and PyTorch.

Needs an NVIDIA card.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import openvino as ov
import torch
from harness import OURS, GpuRun, check, core, print_table
from networks import bert_base
from peers import Peer, for_peer, over
from together import measure_in_turn

BATCH, WIDTH, ROUNDS = 8, 768, 20
STALL = 0.1  # seconds; a call that takes longer has waited for a build
Times = dict[int, tuple[float, float]]  # by length: on remote tensors, and with NumPy in and out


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


def our_timer(model: ov.Model, lengths: list[int], expected: dict[int, torch.Tensor]) -> Callable[[], Times]:
    """A timer of our calls at these lengths.

    The lengths take turns, so no call repeats the one before it unless there is only one.
    """
    run = GpuRun(model, [tokens(BATCH, lengths[0])], OURS, [(BATCH, lengths[0], WIDTH)])
    feeds = {n: run.tensors([tokens(BATCH, n)], [(BATCH, n, WIDTH)]) for n in lengths}

    def measure() -> Times:
        remote, with_numpy = ({n: list[float]() for n in lengths} for _ in range(2))
        for length in lengths * ROUNDS:
            run.use(feeds[length])
            remote[length].append(run.infer())
        for length in lengths:
            run.use(feeds[length])
            check(run.result(), expected[length], 1e-2)
        for length in lengths * ROUNDS:
            given, started = [tokens(BATCH, length)], time.perf_counter()
            result = run.with_numpy(given)
            with_numpy[length].append((time.perf_counter() - started) * 1e3)
            check(result, expected[length], 1e-2)
        return {n: (statistics.median(remote[n]), statistics.median(with_numpy[n])) for n in lengths}

    return measure


@torch.no_grad()
def prepare(case: tuple[str, list[int]]) -> Callable[[], Any]:
    side, lengths = case
    torch.manual_seed(0)
    torch.set_num_threads(4)
    network, inputs = bert_base()
    for vector in (p for p in network.parameters() if p.ndim == 1):
        vector.add_(torch.randn_like(vector) / 50)  # OpenVINO would drop biases of 0 and gains of 1
    network = network.eval().cuda()
    expected = {n: network(torch.from_numpy(tokens(BATCH, n)).cuda()) for n in lengths}
    if side == "peer":
        network = for_peer(network)
        peer = Peer(network, torch.compile(network), [tokens(BATCH, *lengths)])
        return lambda: {n: ((times := peer.times(expected[n], 1e-2)).best, times.with_numpy) for n in lengths}
    model = ov.convert_model(network.cpu(), example_input=inputs[0][:2, :9], input=[[-1, -1]])
    if side == "waits":
        return lambda: [waits_of(each) for each in (model, reshaped(model, 1, ov.Dimension(1, 512)))]
    shape = {"static": (BATCH, lengths[0]), "dynamic length": (BATCH, -1), "dynamic batch and length": (-1, -1)}[side]
    return our_timer(reshaped(model, *shape), lengths, expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, default=4, help="how many to compare; each needs static builds")
    rng, count = np.random.default_rng(0), parser.parse_args().lengths
    # One from each part of the range, in random order.
    lengths = [int(rng.choice(part)) for part in rng.permutation(np.array_split(np.arange(32, 512), count))]
    cases = [(side, [n]) for side in ("peer", "static") for n in lengths]
    cases += [("dynamic length", lengths), ("dynamic batch and length", lengths)]
    waits, *found = measure_in_turn(prepare, [("waits", []), *cases])
    columns: dict[str, Times] = defaultdict(dict)
    for (side, _), times in zip(cases, found, strict=True):
        columns[side] |= times
    table = {str(n): [column[n][0] for column in columns.values()] for n in sorted(lengths)}
    for way, title in enumerate(("mean", "mean, NumPy in and out")):
        table[title] = [statistics.mean(times[way] for times in column.values()) for column in columns.values()]
    rows = [[n, f"{peer:.2f}", *(over(time, peer) for time in ours)] for n, (peer, *ours) in table.items()]
    _, static, *dynamic = table["mean"]
    rows.append(["mean, over ours with static shapes", "", "", *(f"{time / static:.2f}×" for time in dynamic)])
    print_table(["length, remote tensors", "PyTorch, static", *(f"ours, {side}" for side in list(columns)[1:])], rows)
    print_table(["input shape", "compile, s", "waits in 200 random lengths"], waits)


if __name__ == "__main__":
    main()
