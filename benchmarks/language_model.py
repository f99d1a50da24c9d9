"""A Llama of 1.2B parameters inside the GPU plugin, against PyTorch and the stock plugin. Needs an NVIDIA card."""

from __future__ import annotations

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import llama
import numpy as np
import openvino as ov
import torch
import transformers
from harness import OURS, PluginRun, check, print_table
from llama_peer import FixedCacheLlama
from peers import PEER_COLUMNS, Peer, PeerTimes, compared
from together import measure_in_turn

SHAPE = llama.Shape(layers=16, width=2048, heads=32, key_heads=8, hidden=8192, vocabulary=128256)
PROMPT, SHORT_PROMPT, PAST, TOKENS, ROUNDS = 2048, 16, 1000, 16, 7
TEXT = np.random.default_rng(0).integers(0, SHAPE.vocabulary, (1, PROMPT))
STALL = 150  # ms; a call that takes longer has waited for a build
TOLERANCE = 2e-2


def reference_model() -> transformers.LlamaForCausalLM:
    config = transformers.LlamaConfig(
        vocab_size=SHAPE.vocabulary,
        hidden_size=SHAPE.width,
        intermediate_size=SHAPE.hidden,
        num_hidden_layers=SHAPE.layers,
        num_attention_heads=SHAPE.heads,
        num_key_value_heads=SHAPE.key_heads,
        max_position_embeddings=4096,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.half).eval()


@torch.inference_mode()
def expected_logits(reference: transformers.LlamaForCausalLM, length: int) -> torch.Tensor:
    return reference(torch.from_numpy(TEXT[:, :length]).cuda(), logits_to_keep=1).logits[:, -1]


def inputs_for(start: int, end: int) -> list[np.ndarray]:
    return [TEXT[:, start:end].copy(), np.ones((1, end), np.int64), np.arange(start, end)[None], np.zeros(1, np.int32)]


class Decoder:
    """Reads parts of `TEXT`, on remote tensors or with NumPy in and out."""

    def __init__(self, model: ov.Model, config: dict[str, Any]) -> None:
        self.run = PluginRun(model, inputs_for(0, 1), config, [(1, 1, SHAPE.vocabulary)])
        self.is_remote, self._on_host = False, self.run.request.get_compiled_model().create_infer_request()

    def read(self, first: int, more: int = 0) -> tuple[list[float], np.ndarray]:
        """A prompt and then `more` tokens, one at a time. Gives each call's time, and the last logits."""
        spans = [(0, first), *((n, n + 1) for n in range(first, first + more))]
        feeds, times = [inputs_for(*span) for span in spans], []
        if self.is_remote:
            self.run.request.reset_state()
            for tensors in [self.run.tensors(feed, [(1, 1, SHAPE.vocabulary)]) for feed in feeds]:
                self.run.use(tensors)
                times.append(self.run.infer())
            return times, self.run.result()[:, -1]
        self._on_host.reset_state()
        for feed in feeds:
            started = time.perf_counter()
            logits = self._on_host.infer(feed, share_inputs=True, share_outputs=True)[0][:, -1]
            times.append((time.perf_counter() - started) * 1e3)
        return times, logits

    def medians(self, reference: transformers.LlamaForCausalLM) -> tuple[float, float]:
        """Of the prompt and of a token, after a round to warm up."""
        prompts = [self.read(PROMPT) for _ in range(1 + ROUNDS)][1:]
        check(prompts[-1][1], expected_logits(reference, PROMPT), TOLERANCE)
        tokens = [self.read(PAST, TOKENS) for _ in range(1 + ROUNDS)][1:]
        check(tokens[-1][1], expected_logits(reference, PAST + TOKENS), TOLERANCE)
        each_token = (one for times, _ in tokens for one in times[1:])
        return statistics.median(times[0] for times, _ in prompts), statistics.median(each_token)


def prepare_peer(reference: transformers.LlamaForCausalLM, is_prompt: bool) -> Callable[[], PeerTimes]:
    start, end = (0, PROMPT) if is_prompt else (PAST, PAST + 1)
    network = FixedCacheLlama(SHAPE, reference.state_dict(), -(-end // 64) * 64)
    with torch.inference_mode():
        network(torch.from_numpy(TEXT[:, :PAST]).cuda(), torch.arange(PAST).cuda())
    # With this option, the compiler writes tuned GEMV kernels in place of cuBLAS's.
    compiled = torch.compile(network, fullgraph=True, options={"coordinate_descent_tuning": not is_prompt})
    peer = Peer(network, compiled, [TEXT[:, start:end].copy(), np.arange(start, end)])
    return lambda: peer.times(expected_logits(reference, end), TOLERANCE)


def prepare(side: str) -> Callable[[], Any]:
    reference = reference_model()
    if side.startswith("peer"):
        return prepare_peer(reference, side == "peer's prompt")
    weights = {name: weight.cpu().numpy() for name, weight in reference.state_dict().items()}
    if side == "stock":  # on NVIDIA it can't read f16 weights
        in_f32 = llama.stateful_llama(SHAPE, weights, lambda w: ov.opset13.constant(w.astype(np.float32)), True)
        stock = Decoder(in_f32, {})
        check(stock.read(SHORT_PROMPT, 8)[1], expected_logits(reference, SHORT_PROMPT + 8), TOLERANCE)
        return lambda: statistics.median(stock.read(SHORT_PROMPT, 8)[0][1:])
    model = llama.stateful_llama(SHAPE, weights, last_only=True)
    if side == "profile":
        return lambda: show_profile(Decoder(model, OURS | {"PERF_COUNT": True}))

    def measure() -> tuple[list[list[str]], tuple[float, float], tuple[float, float]]:
        ours = Decoder(model, OURS)  # not before, since compiling is timed too
        times, _ = ours.read(SHORT_PROMPT, PAST)
        stalls = (f"{ms / 1e3:.1f} s at {SHORT_PROMPT + n}" for n, ms in enumerate(times) if ms > STALL)
        waits = [[f"a prompt of {SHORT_PROMPT} tokens and {PAST:,} more", ", ".join(stalls)]]
        waits.append([f"the first prompt of {PROMPT} tokens", f"{ours.read(PROMPT)[0][0] / 1e3:.1f} s"])
        with_numpy = ours.medians(reference)
        ours.is_remote = True
        return [["compiling", f"{ours.run.compile_seconds:.1f} s"], *waits], ours.medians(reference), with_numpy

    return measure


def show_profile(decoder: Decoder) -> None:
    decoder.is_remote = True
    decoder.read(PROMPT)
    by_kernel: Counter[str] = Counter()
    for info in decoder.run.request.get_profiling_info():
        is_ours = info.exec_type.startswith("mlir_")
        by_kernel[info.node_name[:28] if is_ours else info.exec_type] += info.real_time.total_seconds() * 1e3
    print(f"The prompt, {by_kernel.total():.2f} ms:", ", ".join(f"{k} {t:.2f}" for k, t in by_kernel.most_common(20)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also print a prompt's time in each kernel")
    parser.add_argument("--no-stock", action="store_true", help="leave out the stock plugin, which is slow")
    arguments = parser.parse_args()
    sides = [
        "ours",
        "peer's prompt",
        "peer's token",
        *["stock"] * (not arguments.no_stock),
        *["profile"] * arguments.profile,
    ]
    found = dict(zip(sides, measure_in_turn(prepare, sides), strict=True))
    waits, remote, with_numpy = found["ours"]
    stock = "" if arguments.no_stock else f"{found['stock']:.0f}"
    rows = [
        [f"a prompt of {PROMPT} tokens", *compared(found["peer's prompt"], remote[0], with_numpy[0]), ""],
        [f"a token after {PAST:,}", *compared(found["peer's token"], remote[1], with_numpy[1]), stock],
    ]
    print_table(["", *PEER_COLUMNS, f"stock plugin, after {SHORT_PROMPT}"], rows)
    print_table(["step", "our waits"], waits)


if __name__ == "__main__":
    main()
