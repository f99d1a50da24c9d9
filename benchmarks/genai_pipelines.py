"""openvino-genai's pipelines on our kernels, beside a resident request of the same model. Needs an NVIDIA card.

Each model is a folder from optimum-intel. All decoding is greedy, and the prompts are random tokens.
"""

from __future__ import annotations

import argparse
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import openvino_genai as genai
from harness import OURS, core, print_table
from openvino._offline_transformations import paged_attention_transformation

import ov_mlir_ext
from ov_mlir_ext.engine.instance import Instance
from ov_mlir_ext.engine.states.pools import Pools
from ov_mlir_ext.program.states import BLOCK_SIZE
from ov_mlir_ext.rewrite.pools import with_pools

PROMPT, NEW, ROUNDS = 1000, 200, 7
SHARED, LONG = 4000, 32000
TOKENS_A_STEP, CACHE_GIB = 2048, 20
MOST_SHORTFALL = 0.05  # of a chosen token's logit below the best, in standard deviations of the logits
Tokens = np.ndarray
rng = np.random.default_rng(0)


def tokens(count: int) -> Tokens:
    return rng.integers(100, 30000, count)


def greedy(count: int) -> Any:
    return genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)


def with_chosen_logits(model: ov.Model, axis: int) -> ov.Model:
    """The model, with logits only for the positions that one more input names."""
    head, chosen = model.get_results()[0].input_value(0).get_node(), ops.parameter([-1], np.int64, name="chosen")
    chosen.output(0).set_names({"chosen"})
    head.input(0).replace_source_output(ops.gather(head.input_value(0), chosen, axis).output(0))
    model.add_parameters([chosen])
    model.validate_nodes_and_infer_types()
    return model


class Direct:
    """A request of the stateful model, with NumPy in and out."""

    def __init__(self, folder: Path, device: str, config: dict[str, Any]) -> None:
        model = with_chosen_logits(core().read_model(folder / "openvino_model.xml"), axis=1)
        self.compiled = core().compile_model(model, device, config)
        self.request, self.length = self.compiled.create_infer_request(), 0

    def inputs(self, new: Tokens, logits: int = 1) -> dict[str, np.ndarray]:
        places, self.length = np.arange(self.length, self.length + len(new)), self.length + len(new)
        ids = {"input_ids": new[None], "attention_mask": np.ones((1, self.length), np.int64)}
        return ids | {"position_ids": places[None], "beam_idx": np.zeros(1, np.int32), "chosen": np.arange(-logits, 0)}

    def reset(self) -> None:
        self.request.reset_state()
        self.length = 0

    def timed(self, new: Tokens) -> tuple[float, Tokens]:
        given, start = self.inputs(new), time.perf_counter()
        logits = self.request.infer(given, share_inputs=True, share_outputs=True)[0]
        return (time.perf_counter() - start) * 1e3, logits[0].argmax(-1)

    def times(self) -> tuple[float, float]:
        """The median time of a prompt, and of a token behind it."""
        prompts, steps = [], []
        for _ in range(ROUNDS):
            self.reset()
            taken, token = self.timed(tokens(PROMPT))
            prompts.append(taken)
            for _ in range(32):
                taken, token = self.timed(token)
                steps.append(taken)
        return statistics.median(prompts), statistics.median(steps)

    def check(self, prompt: Tokens, answer: Sequence[int]) -> None:
        """Each token must have the best logit, or nearly, given all before it."""
        self.reset()
        whole = np.append(prompt, answer[:-1]).astype(np.int64)
        for part in np.split(whole, range(4096, len(whole) - len(answer), 4096)):
            logits = self.request.infer(self.inputs(part, len(answer)), share_outputs=True)[0][0]
        shortfall = (logits.max(-1) - logits[np.arange(len(answer)), answer]) / logits[:, :4096].std(-1)
        assert shortfall.max() <= MOST_SHORTFALL, f"a token's logit is {shortfall.max():.2f} deviations below the best"


def one_user(folder: Path, direct: Direct, stock: Direct) -> dict[str, str]:
    pipeline, answers = genai.LLMPipeline(folder, "GPU"), []

    def metrics(prompt: Tokens, count: int) -> Any:
        result = pipeline.generate(ov.Tensor(prompt[None]), greedy(count))
        answers.append((prompt, result.tokens[0]))
        return result.perf_metrics

    metrics(tokens(LONG), 2)  # this also grows the pool
    scratch = sum(buffer.size for buffer in direct.compiled.parts[0].device.scratch._buffers.values())
    runs = [metrics(tokens(PROMPT), 33) for _ in range(ROUNDS)]
    first, each = (statistics.median(getattr(run, name)().mean for run in runs) for name in ("get_ttft", "get_tpot"))
    prompt, token = direct.times()
    pairs = [
        [metrics(np.append(x, tokens(20)), 2).get_ttft().mean for _ in range(2)] for x in map(tokens, [SHARED] * 5)
    ]
    cold, warm = map(statistics.median, zip(*pairs, strict=True))
    long = metrics(tokens(LONG), 2).get_ttft().mean
    stock.check(*answers[1])
    for answer in answers:
        direct.check(*answer)
    return {
        f"a token after {PROMPT:,}, ms (direct)": f"{each:.2f} ({token:.2f})",
        f"the first token of a prompt of {PROMPT:,}, ms (direct)": f"{first:.2f} ({prompt:.2f})",
        f"a second prompt that shares {SHARED:,} tokens, ms (the first)": f"{warm:.1f} ({cold:.1f})",
        f"a prompt of {LONG:,}, ms (scratch, MB)": f"{long:.0f} ({scratch / 1e6:.0f})",
    }


def many_users(folder: Path, direct: Direct) -> dict[str, str]:
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens, scheduler.cache_size = TOKENS_A_STEP, CACHE_GIB
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "GPU")

    def served(users: int, is_checked: bool = True) -> tuple[float, float]:
        """New tokens a second, prompts included, and the longest step."""
        prompts = [tokens(count) for count in (rng.integers(100, 1001, users) if users > 1 else [550])]
        times = [time.perf_counter()]
        handles = [pipeline.add_request(n, ov.Tensor(x[None]), greedy(NEW)) for n, x in enumerate(prompts)]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            times.append(time.perf_counter())
        for prompt, handle in zip(prompts, handles, strict=True) if is_checked else ():
            direct.check(prompt, handle.read_all()[0].generated_ids)
        return users * NEW / (times[-1] - times[0]), max(b - a for a, b in pairwise(times)) * 1e3

    served(128, is_checked=False)
    (alone, _), (some, wait), (most, _) = map(served, (1, 32, 128))
    return {
        "1 user, tokens a second": f"{alone:,.0f}",
        "32 users": f"{some:,.0f} ({some / alone:.1f}×)",
        "128 users": f"{most:,.0f} ({most / alone:.1f}×)",
        "the longest step with 32 users, ms": f"{wait:.1f}",
    }


def attention_time(instance: Instance, inputs: Callable[[], dict[str, np.ndarray]]) -> tuple[float, np.ndarray]:
    """The median µs of one layer's attention, with the kernel that adds up its parts, and the last logits."""
    times = []
    for _ in range(ROUNDS):
        given = inputs()
        for slot in instance.inputs:
            slot.give(given[slot.port.names[0]], is_shared=False)
        (logits,) = instance.run(is_shared=False)
        launches = instance.timed[-1][1]
        own = {launch.origins for launch, _ in launches if launch.kernel.kind == "attention"}
        times.append(sum(e.profile.end - e.profile.start for x, e in launches if x.origins in own) / len(own) / 1e3)
    return statistics.median(times), logits.ravel()


def kernels(folder: Path) -> dict[str, str]:
    config, text = OURS | {"PERF_COUNT": True}, tokens(PROMPT + 1)
    paged_attention_transformation(model := core().read_model(folder / "openvino_model.xml"))
    model.validate_nodes_and_infer_types()
    paged = core().compile_model(with_pools(with_chosen_logits(model, axis=0)), "GPU", config).new_instance()
    blocks = rng.permutation(PROMPT // BLOCK_SIZE + 1)
    Pools([paged.states], len(blocks)).make_room(len(blocks))
    direct = Direct(folder, "GPU", config)
    contiguous, rows = direct.request._instance, {}
    for name, (first, end) in {"prompt": (0, PROMPT), "token": (PROMPT, PROMPT + 1)}.items():

        def tables(first: int = first, end: int = end) -> dict[str, np.ndarray]:
            given = {"input_ids": text[first:end], "position_ids": range(first, end), "chosen": [-1]}
            given |= {"past_lens": [first], "subsequence_begins": [0, end - first]}
            given |= {"block_indices": blocks, "block_indices_begins": [0, len(blocks)]}
            return {key: np.array(value) for key, value in given.items()}

        def after_the_past(first: int = first, end: int = end) -> dict[str, np.ndarray]:
            direct.reset()
            if first:
                direct.timed(text[:first])
            return direct.inputs(text[first:end])

        (ours, logits), (theirs, expected) = attention_time(paged, tables), attention_time(contiguous, after_the_past)
        assert np.linalg.norm(logits - expected) < 0.01 * np.linalg.norm(expected)
        rows[f"a layer's paged attention for a {name}, µs (contiguous)"] = f"{ours:.1f} ({theirs:.1f})"
    return rows


def measured(folder: Path) -> dict[str, str]:
    direct = Direct(folder, "GPU", OURS)
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    rows = one_user(folder, direct, Direct(folder, "CPU", exact))
    gc.collect()
    return rows | many_users(folder, direct) | kernels(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="the default is all under benchmarks/exports")
    folders = parser.parse_args().folders or sorted(Path(__file__).with_name("exports").iterdir())
    ov_mlir_ext.install()
    columns = [*map(measured, folders)]
    print_table(["", *(x.name for x in folders)], [[row, *(x[row] for x in columns)] for row in columns[0]])


if __name__ == "__main__":
    main()
