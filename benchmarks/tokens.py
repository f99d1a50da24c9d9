"""A token of real exports, launched singly and in chains, against transformers and reading. Needs an NVIDIA card."""

from __future__ import annotations

import argparse
import operator
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import openvino as ov
import skeleton
import torch
from export_peer import StaticDecoder
from harness import OURS, check_route, core, print_table
from peers import Peer, over
from reading import reading_time
from skeleton import with_last_logits
from together import measure_in_turn

from ov_mlir_ext.base.difference import relative_error

CALLS = {1: 1000, 8: 100}  # rows, and the tokens before those that are timed
NEW, ROUNDS, TOLERANCE = 64, 3, 1e-2
SWAPS_TOLERANCE = 0.25  # for a few tokens of a mixture, where rounding has swapped the last two experts
PEERS_TOLERANCE = 2e-2  # its sums and its residual stream are f16 too
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


class Times(NamedTuple):
    """In ms. `enqueue` is the time until `start_async` returns."""

    token: float
    enqueue: float
    launches: int
    error: float


def inputs_of(request: ov.InferRequest, text: np.ndarray, first: int, end: int) -> dict[str, np.ndarray]:
    given = {
        "input_ids": text[:, first:end].copy(),
        "attention_mask": np.ones((len(text), end), np.int64),
        "position_ids": np.tile(np.arange(first, end), (len(text), 1)),
        "beam_idx": np.arange(len(text), dtype=np.int32),
    }
    return {port.any_name: given[port.any_name] for port in request.model_inputs}


def timed(request: ov.InferRequest, text: np.ndarray, expected: np.ndarray, is_mixture: bool) -> Times:
    """Calls the request as optimum-intel does, and checks each token's logits."""
    past, times = text.shape[1] - NEW, []
    for _ in range(ROUNDS):
        request.reset_state()
        request.infer(inputs_of(request, text, 0, past))
        logits = []
        for end in range(past + 1, past + NEW + 1):
            given, start = inputs_of(request, text, end - 1, end), time.perf_counter()
            request.start_async(given, share_inputs=True)
            enqueued = time.perf_counter()
            request.wait()
            result = request.get_tensor("logits").data
            times.append((time.perf_counter() - start, enqueued - start))
            logits.append(result[:, 0].copy())
        errors = [*map(relative_error, logits, expected.swapaxes(0, 1))]
        if not (np.median(errors) <= TOLERANCE and np.max(errors) <= (SWAPS_TOLERANCE if is_mixture else TOLERANCE)):
            raise RuntimeError(f"wrong logits: the relative errors go up to {np.max(errors):.1e}")
    token, enqueue = (statistics.median(own) * 1e3 for own in zip(*times, strict=True))
    return Times(token, enqueue, len(request._instance._loaded.runners[0].chosen.launches), np.max(errors))


def prepare_ours(name: str) -> Callable[[], tuple[list[list[Times]], float]]:
    """The times for each way and each number of rows, and the time to read a token's weights."""
    model, rng, requests, texts = skeleton.model_of(name), np.random.default_rng(0), [], []
    for chains in "01":
        os.environ["OV_MLIR_CHAINS"] = chains
        check_route(compiled := core().compile_model(with_last_logits(model, 1), "GPU", OURS))
        requests.append(compiled.create_infer_request())
    stock = ov.Core().compile_model(with_last_logits(model, NEW), "CPU", EXACT).create_infer_request()
    for rows, past in CALLS.items():
        text, copies = rng.integers(100, 30000, (min(rows, 2), past + NEW)), np.arange(rows) % 2
        stock.reset_state()
        texts.append((text[copies], stock.infer(inputs_of(stock, text, 0, past + NEW))[0][copies]))

    size, is_mixture = skeleton.bytes_a_token(name, model), "num_experts_per_tok" in skeleton.config_of(name)
    return lambda: ([[timed(request, *text, is_mixture) for text in texts] for request in requests], reading_time(size))


@torch.inference_mode()
def prepare_peer(name: str) -> Callable[[], float]:
    past = CALLS[1]
    torch.manual_seed(0)
    with torch.device("cuda"):
        network, text = StaticDecoder(name, -(-(past + 1) // 64) * 64), torch.randint(100, 30000, (1, past + 1))
        network(text[:, :past], torch.arange(past))
    expected = network.without_cache(text)
    # With this option, the compiler writes tuned GEMV kernels in place of cuBLAS's.
    compiled = torch.compile(network, fullgraph=True, options={"coordinate_descent_tuning": True})
    peer = Peer(network, compiled, [text[:, past:].cpu().numpy(), np.array([past])])
    return lambda: peer.times(expected, PEERS_TOLERANCE).with_numpy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=skeleton.NAMES, help="of files in benchmarks/skeletons")
    names = parser.parse_args().names
    in_f16 = [name for name in names if not name.endswith("int4") and not skeleton.is_hybrid(name)]
    cases = [*(partial(prepare_ours, name) for name in names), *(partial(prepare_peer, name) for name in in_f16)]
    found, rows = measure_in_turn(operator.call, cases), []
    peers = dict(zip(in_f16, found[len(names) :], strict=True))
    for name, (ways, reading) in zip(names, found, strict=False):
        for how, (one, few) in zip(("singly", "in chains"), ways, strict=True):
            token = over(one.token, peers[name]) if name in peers else f"{one.token:.2f}"
            others = [f"{peers[name]:.2f}" if name in peers else "", f"{one.token / reading:.2f}×"]
            own = [str(one.launches), token, f"{one.enqueue:.2f}", over(few.token, one.token)]
            rows.append([name, how, *own, *others, f"{max(one.error, few.error):.0e}"])
    header = ["model", "kernels", "launches", "a token after 1,000", "enqueuing it", "8 rows after 100"]
    print_table([*header, "transformers", "ours, over reading the weights", "our largest error"], rows)


if __name__ == "__main__":
    main()
