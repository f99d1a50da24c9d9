"""A Llama of 1.2B parameters inside the GPU plugin, against transformers and the stock plugin. Needs an NVIDIA card."""

from __future__ import annotations

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import llama
import numpy as np
import openvino as ov
import torch
import transformers
from harness import OURS, check, core, print_table

SHAPE = llama.Shape(layers=16, width=2048, heads=32, key_heads=8, hidden=8192, vocabulary=128256)
LONG_PROMPT, SHORT_PROMPT, TOKENS, ROUNDS = 2048, 16, 64, 7
STALL = 0.15  # seconds; a call that takes longer has waited for a build


def peer_model() -> transformers.LlamaForCausalLM:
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


class Decoder:
    """Inputs come from the host and logits go there, as in optimum-intel."""

    def __init__(self, model: ov.Model, config: dict[str, Any]) -> None:
        started = time.perf_counter()
        self.request = core().compile_model(model, "GPU", config).create_infer_request()
        self.compile_seconds, self.length, self.times = time.perf_counter() - started, 0, list[float]()

    def step(self, tokens: np.ndarray) -> np.ndarray:
        started, end = time.perf_counter(), self.length + tokens.shape[1]
        inputs = [tokens, np.ones((1, end), np.int64), np.arange(self.length, end)[None], np.zeros(1, np.int32)]
        logits = self.request.infer(inputs, share_outputs=True)[0][:, -1]
        self.length = end
        self.times.append(time.perf_counter() - started)
        return logits

    def read(self, prompt: np.ndarray) -> np.ndarray:
        self.request.reset_state()
        self.length, self.times = 0, []
        return self.step(prompt)

    def generate(self, prompt: np.ndarray, count: int) -> tuple[float, np.ndarray, np.ndarray]:
        """Tokens a second after the prompt, all the tokens that went in, and the last logits."""
        logits, tokens = self.read(prompt), [prompt]
        started = time.perf_counter()
        for _ in range(count):
            tokens.append(logits.argmax(-1)[None])
            logits = self.step(tokens[-1])
        return count / (time.perf_counter() - started), np.concatenate(tokens, 1), logits

    def show_profile(self) -> None:
        by_kernel: Counter[str] = Counter()
        for info in self.request.get_profiling_info():
            is_ours = info.exec_type.startswith("mlir_")
            by_kernel[info.node_name[:28] if is_ours else info.exec_type] += info.real_time.total_seconds() * 1e3
        print(
            f"The prompt, {by_kernel.total():.2f} ms:", ", ".join(f"{k} {t:.2f}" for k, t in by_kernel.most_common(20))
        )


def seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def in_turns(*measures: Callable[[], float]) -> list[str]:
    """The median of each, after a round to warm up. Both are bound by the host, whose speed drifts."""
    rounds = [[measure() for measure in measures] for _ in range(1 + ROUNDS)][1:]
    return [f"{statistics.median(own):.1f}" for own in zip(*rounds, strict=True)]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also print a prompt's time in each kernel")
    parser.add_argument("--no-stock", action="store_true", help="leave out the stock plugin, which is slow")
    arguments, peer = parser.parse_args(), peer_model()
    weights = {name: weight.cpu().numpy() for name, weight in peer.state_dict().items()}
    model = llama.stateful_llama(SHAPE, weights, last_only=True)
    ours = Decoder(model, OURS)
    long = np.random.default_rng(0).integers(0, SHAPE.vocabulary, (1, LONG_PROMPT))
    short = long[:, :SHORT_PROMPT]

    def peer_logits(tokens: np.ndarray) -> torch.Tensor:
        return peer(torch.from_numpy(tokens).cuda(), logits_to_keep=1).logits[:, -1].cpu()

    def peer_rate(prompt: np.ndarray) -> float:
        def generate(count: int) -> float:
            given = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
            return seconds(lambda: peer.generate(torch.from_numpy(prompt).cuda(), **given))

        return TOKENS / (generate(TOKENS + 1) - generate(1))

    def rate(decoder: Decoder, prompt: np.ndarray, count: int = TOKENS) -> float:
        speed, tokens, logits = decoder.generate(prompt, count)
        check(logits, peer_logits(tokens), 2e-2)
        return speed

    ours.generate(short, 1000)
    waits = [f"{t:.1f} s at {SHORT_PROMPT + n}" for n, t in enumerate(ours.times) if t > STALL]
    check(ours.read(long), peer_logits(long), 2e-2)
    stalls = [
        ["compiling", f"{ours.compile_seconds:.1f} s"],
        [f"a prompt of {SHORT_PROMPT} tokens and 1,000 more", ", ".join(waits)],
        [f"the first prompt of {LONG_PROMPT} tokens", f"{ours.times[0]:.1f} s"],
    ]
    reading = in_turns(lambda: seconds(lambda: peer_logits(long)) * 1e3, lambda: seconds(lambda: ours.read(long)) * 1e3)
    rows = [[f"a prompt of {LONG_PROMPT} tokens, ms", *reading, ""]]
    for prompt in (short, long):
        rates = in_turns(partial(peer_rate, prompt), partial(rate, ours, prompt))
        rows.append([f"tokens a second after {prompt.shape[1]}", *rates, ""])
    if not arguments.no_stock:
        # On NVIDIA it can't read f16 weights.
        in_f32 = llama.stateful_llama(SHAPE, weights, lambda w: ov.opset13.constant(w.astype(np.float32)), True)
        stock = Decoder(in_f32, {})
        rows[1][3] = f"{max(rate(stock, short, 8) for _ in range(3)):.1f}"
    print_table(["", "transformers, eager", "ours", "stock plugin"], rows)
    print_table(["step", "our waits"], stalls)
    if arguments.profile:
        profiled = Decoder(model, OURS | {"PERF_COUNT": True})
        profiled.read(long)
        profiled.show_profile()


if __name__ == "__main__":
    main()
