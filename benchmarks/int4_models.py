"""Language models in int4, with NumPy in and out, against reading their weights. Needs an NVIDIA card of 80 GB."""

from __future__ import annotations

import operator
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from harness import OURS, check, check_route, core, print_table, relative_error
from int4_networks import (
    LLAMA_8B,
    QWEN3_MOE,
    Int4,
    Int4Peer,
    MixtureReference,
    Reference,
    bytes_a_token,
    in_openvino,
    random_weights,
)
from peers import Peer, over
from reading import reading_time
from together import measure_in_turn

from ov_mlir_ext.samples import llama

PAST, LONG_PAST, PROMPT, TOKENS, CHECKED = 1000, 32000, 2048, 40, 3
TEXT = np.random.default_rng(0).integers(0, LLAMA_8B.vocabulary, (1, LONG_PAST + TOKENS))
TOLERANCE, BF16_TOLERANCE = 2e-2, 1.5e-1


@torch.inference_mode()
def expected_logits(shape: llama.Sizes, lengths: list[int]) -> dict[int, torch.Tensor]:
    network = (MixtureReference if shape is QWEN3_MOE else Reference)(shape, random_weights(shape), max(lengths))
    return {n: network(torch.from_numpy(TEXT[:, :n]).cuda(), torch.arange(n).cuda()) for n in lengths}


class Ours:
    def __init__(self, shape: llama.Sizes, store: llama.Store, pasts: list[int]) -> None:
        self._expected = expected_logits(shape, [PROMPT, *(past + n + 1 for past in pasts for n in range(CHECKED))])
        torch.cuda.empty_cache()
        weights, self._shape = random_weights(shape), shape
        self._weight_bytes, model = bytes_a_token(weights), in_openvino(shape, weights, store)
        del weights
        torch.cuda.empty_cache()
        check_route(compiled := core().compile_model(model, "GPU", OURS))
        self._request = compiled.create_infer_request()

    def read(self, start: int, end: int) -> tuple[float, np.ndarray]:
        feed, started = llama.inputs_for(TEXT, start, end), time.perf_counter()
        logits = self._request.infer(feed, share_inputs=True, share_outputs=True)[0][:, -1]
        return (time.perf_counter() - started) * 1e3, logits.copy()

    def prompt(self) -> float:
        rounds = [self._request.reset_state() or self.read(0, PROMPT) for _ in range(8)][1:]
        check(rounds[-1][1], self._expected[PROMPT], TOLERANCE)
        return statistics.median(own for own, _ in rounds)

    def token(self, past: int) -> tuple[float, float, float]:
        """A token's time, the time of reading its weights and caches, and its error.

        That is the median of a few tokens, since rounding may swap one token's last two experts.
        """
        self._request.reset_state()
        for start in range(0, past, PROMPT):
            self.read(start, min(start + PROMPT, past))
        times, logits = zip(*(self.read(n, n + 1) for n in range(past, past + TOKENS)), strict=True)
        error = statistics.median(relative_error(logits[n], self._expected[past + n + 1]) for n in range(CHECKED))
        if not error <= TOLERANCE:
            raise RuntimeError(f"wrong result: the relative error is {error:.1e}")
        shape = self._shape
        cached = 2 * 2 * shape.layers * shape.key_heads * shape.head * past if past == LONG_PAST else 0
        return statistics.median(times), reading_time(self._weight_bytes + cached), error


def prepare_int4() -> Callable[[], tuple[float, tuple[float, ...], tuple[float, ...]]]:
    ours = Ours(LLAMA_8B, Int4.as_int4, [PAST, LONG_PAST])
    return lambda: (ours.prompt(), ours.token(PAST), ours.token(LONG_PAST))


def prepare_f16() -> Callable[[], float]:
    return Ours(LLAMA_8B, Int4.as_f16, []).prompt


def prepare_mixture() -> Callable[[], tuple[float, ...]]:
    return partial(Ours(QWEN3_MOE, Int4.as_int4, [PAST]).token, PAST)


def prepare_peer() -> Callable[[], float]:
    expected, network = expected_logits(LLAMA_8B, [PAST + 1]), Int4Peer(LLAMA_8B, random_weights(LLAMA_8B), 1024)
    with torch.inference_mode():
        network(torch.from_numpy(TEXT[:, :PAST]).cuda(), torch.arange(PAST).cuda())
    torch.cuda.empty_cache()
    peer = Peer(network, torch.compile(network, fullgraph=True), [TEXT[:, [PAST]], np.array([PAST])])
    return lambda: peer.times(expected[PAST + 1], BF16_TOLERANCE).with_numpy


def main() -> None:
    cases = [prepare_int4, prepare_f16, prepare_mixture, prepare_peer]
    (prompt, token, late_token), f16_prompt, mixture, peer = measure_in_turn(operator.call, cases)
    tokens = {
        f"Llama 8B, after {PAST:,}": (*token, over(peer, token[1])),
        f"Llama 8B, after {LONG_PAST:,}": (*late_token, ""),
        f"Qwen3-30B-A3B, {QWEN3_MOE.layers} of its 48 layers, after {PAST:,}": (*mixture, ""),
    }
    rows = [[name, f"{read:.2f}", over(own, read), other, f"{e:.0e}"] for name, (own, read, e, other) in tokens.items()]
    print_table(["a token", "reading", "ours", "PyTorch's int4 kernel", "our error"], rows)
    row = [f"Llama 8B, {PROMPT:,} tokens", f"{f16_prompt:.2f}", over(prompt, f16_prompt)]
    print_table(["a prompt", "ours, f16", "ours, int4"], [row])


if __name__ == "__main__":
    main()
