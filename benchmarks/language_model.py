"""Llamas of two shapes, against PyTorch and the stock plugin. Needs an NVIDIA card."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
import torch
import transformers
from ceilings import copy_bandwidth
from harness import OURS, GpuRun, check, core, print_table, used_memory
from llama_peer import FixedCacheLlama
from peers import PEER_COLUMNS, Peer, PeerTimes, compared, over
from together import measure_in_turn

from ov_mlir_ext.samples import llama

SHAPE = llama.Sizes(layers=16, width=2048, heads=32, key_heads=8, hidden=8192, vocabulary=128256)
OTHER_SHAPE = llama.Sizes(layers=28, width=1536, heads=12, key_heads=2, hidden=8960, vocabulary=151936)
SHORT_PROMPT, PAST, TOKENS, LONG_TALK, ROUNDS = 16, 1000, 16, 4000, 7
TEXT = np.random.default_rng(0).integers(0, SHAPE.vocabulary, (1, SHORT_PROMPT + LONG_TALK))
TOLERANCE = 2e-2


@dataclass(frozen=True)
class Job:
    """A call that reads the positions from `start` to `end`: a prompt, or one token."""

    name: str
    shape: llama.Sizes
    start: int
    end: int


JOBS = [
    Job("Llama 1.2B, a prompt of 1,000 tokens", SHAPE, 0, 1000),
    Job("Llama 1.2B, a prompt of 2,048 tokens", SHAPE, 0, 2048),
    TOKEN := Job(f"Llama 1.2B, a token after {PAST:,}", SHAPE, PAST, PAST + 1),
    Job(f"Llama 1.5B, a token after {PAST:,}", OTHER_SHAPE, PAST, PAST + 1),
]


def reference_model(shape: llama.Sizes) -> transformers.LlamaForCausalLM:
    config = transformers.LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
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


class Llama:
    """One set of random weights, in transformers and in OpenVINO."""

    def __init__(self, shape: llama.Sizes, store: llama.Store = llama.in_f16) -> None:
        self.shape, self.reference = shape, reference_model(shape)
        weights = {name: weight.cpu().numpy() for name, weight in self.reference.state_dict().items()}
        self.model = llama.stateful_llama(shape, weights, store, last_only=True)
        self.weight_bytes = sum(weight.nbytes for weight in self.reference.parameters())

    def check(self, logits: np.ndarray, length: int) -> None:
        check(logits, expected_logits(self.reference, length), TOLERANCE)


class Decoder:
    """Reads parts of `TEXT`, on remote tensors or with NumPy in and out."""

    def __init__(self, network: Llama, config: dict[str, Any]) -> None:
        self._network, self._logits = network, [(1, 1, network.shape.vocabulary)]
        self.run = GpuRun(network.model, llama.inputs_for(TEXT, 0, 1), config, self._logits)
        self._on_host = self.run.request.get_compiled_model().create_infer_request()

    def read(self, first: int, more: int = 0, is_remote: bool = False) -> tuple[list[float], np.ndarray]:
        """Reads a prompt and then `more` tokens, one at a time. Gives each call's time, and the last logits."""
        spans = [(0, first), *((n, n + 1) for n in range(first, first + more))]
        feeds, times = [llama.inputs_for(TEXT, *span) for span in spans], []
        if is_remote:
            self.run.request.reset_state()
            for tensors in [self.run.tensors(feed, self._logits) for feed in feeds]:
                self.run.use(tensors)
                times.append(self.run.infer())
            return times, self.run.result()[:, -1]
        self._on_host.reset_state()
        for feed in feeds:
            started = time.perf_counter()
            logits = self._on_host.infer(feed, share_inputs=True, share_outputs=True)[0][:, -1]
            times.append((time.perf_counter() - started) * 1e3)
        return times, logits

    def median(self, job: Job, is_remote: bool) -> float:
        """The job's median time, after a round to warm up."""
        first, more = (job.start, TOKENS) if job.start else (job.end, 0)
        rounds = [self.read(first, more, is_remote) for _ in range(1 + ROUNDS)][1:]
        self._network.check(rounds[-1][1], first + more)
        return statistics.median(one for times, _ in rounds for one in times[bool(more) :])


def prepare_peer(job: Job) -> Callable[[], PeerTimes]:
    reference = reference_model(job.shape)
    network = FixedCacheLlama(job.shape, reference.state_dict(), -(-job.end // 64) * 64)
    with torch.inference_mode():
        network(torch.from_numpy(TEXT[:, :PAST]).cuda(), torch.arange(PAST).cuda())
    # With this option, the compiler writes tuned GEMV kernels in place of cuBLAS's.
    compiled = torch.compile(network, fullgraph=True, options={"coordinate_descent_tuning": bool(job.start)})
    peer = Peer(network, compiled, [TEXT[:, job.start : job.end].copy(), np.arange(job.start, job.end)])
    return lambda: peer.times(expected_logits(reference, job.end), TOLERANCE)


def prepare_ours(shape: llama.Sizes) -> Callable[[], dict[Job, tuple[float, float, float]]]:
    """For each job, the times on remote tensors, with NumPy, and of reading the weights once."""
    ours = Decoder(network := Llama(shape), OURS)
    return lambda: {
        job: (ours.median(job, True), ours.median(job, False), network.weight_bytes / copy_bandwidth())
        for job in JOBS
        if job.shape == shape
    }


def prepare_stock(shape: llama.Sizes) -> Callable[[], float]:
    network = Llama(shape, lambda w: ov.opset13.constant(w.astype(np.float32)))  # on NVIDIA it can't read f16 weights
    stock = Decoder(network, {})
    network.check(stock.read(SHORT_PROMPT, 8)[1], SHORT_PROMPT + 8)
    return lambda: statistics.median(stock.read(SHORT_PROMPT, 8)[0][1:])


def prepare_start(case: tuple[str, str]) -> Callable[[], list[list[str]]]:
    """Prepares the timing of a cold or a warm start.

    The warm start finds the caches, ours and the driver's, that the cold one left in the folder.
    """
    state, folder = case
    os.environ |= {"OV_MLIR_CACHE_DIR": folder, "CUDA_CACHE_PATH": folder}
    network = Llama(SHAPE)
    core().get_default_context("GPU")

    def rows() -> Iterator[list[str]]:
        time.sleep(3 * (state == "warm"))  # until the cold start's build helpers have given their memory back
        before, started = used_memory(), time.perf_counter()
        ours = Decoder(network, OURS)
        ours.read(SHORT_PROMPT)
        yield [f"from `compile_model` to the first token, {state}", f"{time.perf_counter() - started:.1f} s"]
        loaded = used_memory()
        times, logits = ours.read(SHORT_PROMPT, LONG_TALK if state == "warm" else 0)
        grown = used_memory() - loaded
        network.check(logits, SHORT_PROMPT + len(times) - 1)
        if state == "warm":
            held = 2 * 2 * SHAPE.layers * SHAPE.key_heads * SHAPE.head * TEXT.size  # keys and values, in f16
            yield [f"the longest wait in {LONG_TALK:,} more tokens", f"{max(times[1:]):.1f} ms"]
            yield [
                "device memory at the first token, over the weights",
                f"{(loaded - before) / network.weight_bytes:.2f}×",
            ]
            yield ["what those tokens add, over what the caches hold", f"{grown / held:.2f}×"]

    return lambda: list(rows())


def prepare_profile(shape: llama.Sizes) -> Callable[[], None]:
    ours = Decoder(Llama(shape), OURS | {"PERF_COUNT": True})

    def show() -> None:
        for job in (job for job in JOBS if job.shape == shape):
            ours.read(job.start or job.end, TOKENS * bool(job.start), is_remote=True)
            kernels = defaultdict(list)
            for info in ours.run.request.get_profiling_info():
                kernels[info.exec_type].append(info.real_time.total_seconds() * 1e3)
            print(f"{job.name}, {sum(map(sum, kernels.values())):.2f} ms:")
            for kernel, times in kernels.items():
                print(f"  {len(times):3} × {statistics.mean(times) * 1e3:7.1f} µs  {kernel}")

    return show


def prepare(case: tuple[Callable[[Any], Callable[[], Any]], Any]) -> Callable[[], Any]:
    prepare_side, argument = case
    return prepare_side(argument)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also print each job's time in each kernel")
    parser.add_argument("--no-stock", action="store_true", help="leave out the stock plugin, which is slow")
    arguments, shapes = parser.parse_args(), [SHAPE, OTHER_SHAPE]
    with tempfile.TemporaryDirectory() as folder:
        starts = [(prepare_start, (state, folder)) for state in ("cold", "warm")]
        cases = [*starts, *((prepare_ours, shape) for shape in shapes), *((prepare_peer, job) for job in JOBS)]
        cases += [(prepare_stock, SHAPE)] * (not arguments.no_stock)
        cases += [(prepare_profile, shape) for shape in shapes if arguments.profile]
        found = dict(zip(cases, measure_in_turn(prepare, cases), strict=True))
    rows, stock = [], found.get((prepare_stock, SHAPE))
    for job in JOBS:
        remote, with_numpy, reading = found[prepare_ours, job.shape][job]
        others = [f"{stock:.0f}" if stock and job is TOKEN else "", over(with_numpy, reading) if job.start else ""]
        rows.append([job.name, *compared(found[prepare_peer, job], remote, with_numpy), *others])
    print_table(["", *PEER_COLUMNS, f"stock plugin, after {SHORT_PROMPT}", "ours, over reading the weights"], rows)
    print_table(["", "ours"], [row for start in starts for row in found[start]])


if __name__ == "__main__":
    main()
