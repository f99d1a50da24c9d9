"""genai's language pipelines on a tiny Llama. In f32 they must give the tokens that its CPU plugin gives."""

import gc
import logging
import os
import shutil
import signal
import weakref
from functools import partial
from unittest import mock

import numpy as np
import openvino as ov
import pytest
from click.testing import CliRunner
from ml_dtypes import bfloat16

from ov_mlir_ext import ConfigError
from ov_mlir_ext.api.genai import pool_size, served
from ov_mlir_ext.cli import main
from ov_mlir_ext.converters.registry import REGISTRY
from ov_mlir_ext.engine.states import pools
from ov_mlir_ext.op import lifetime
from ov_mlir_ext.samples.llama import compressed, weight_sizes
from support import processes
from support.genai_models import EXACT, agree, prompt, save_llama
from support.language import TINY
from support.routes import builds, launches, slow

pytestmark = [pytest.mark.gpu, pytest.mark.cpu_plugin]
listed = pytest.mark.listed
both_back_ends = pytest.mark.parametrize("back_end", [{}, {"ATTENTION_BACKEND": "SDPA"}], ids=["paged", "SDPA"])
BLOCK_BYTES = 32 * TINY.layers * 2 * TINY.key_heads * TINY.head * 4


def generate(pipeline, tokens, count=12, **options):
    return pipeline.generate(ov.Tensor(tokens), max_new_tokens=count, ignore_eos=True, **options).tokens


def scheduler_with(genai, **options):
    scheduler = genai.SchedulerConfig()
    for name, value in options.items():
        setattr(scheduler, name, value)
    return scheduler


def batching(genai, folder, device, properties=None, **options):
    return genai.ContinuousBatchingPipeline(
        folder, scheduler_with(genai, **options), device, EXACT | (properties or {})
    )


def generate_all(genai, pipeline, prompts, count=40, **options):
    configs = [genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, **options)] * len(prompts)
    answers = [result.m_generation_ids for result in pipeline.generate([*map(ov.Tensor, prompts)], configs)]
    assert {len(answer[0]) for answer in answers} == {count}
    return answers


def warnings_in(caplog):
    return [
        x.getMessage() for x in caplog.records if x.levelno >= logging.WARNING and "far slower" not in x.getMessage()
    ]


@pytest.fixture
def calls(monkeypatch):
    """The past length and the number of tokens of each sequence, for each paged call."""
    seen, call = [], served.ServedPaged._call

    def spy(self, outputs, arrays):
        given = dict(zip((port.node_name for port in self._compiled.parts[0].spec.inputs), arrays, strict=False))
        seen.append([*zip(given["past_lens"].tolist(), np.diff(given["subsequence_begins"]).tolist(), strict=True)])
        call(self, outputs, arrays)

    monkeypatch.setattr(served.ServedPaged, "_call", spy)
    return seen


@listed("LLMPipeline", "greedy, sampling with a seed, beams and batches, on both attention back ends")
@both_back_ends
def test_each_way_to_generate(genai, llama, back_end, calls, caplog):
    is_token = np.arange(20) >= np.array([[0], [7], [19]])
    batch = genai.TokenizedInputs(ov.Tensor(prompt(60).reshape(3, 20) * is_token), ov.Tensor(is_token.astype(np.int64)))

    def program(device):
        pipeline = genai.LLMPipeline(llama, device, **EXACT, **back_end)
        return [
            generate(pipeline, prompt(45)),
            generate(pipeline, prompt(7, 1), do_sample=True, rng_seed=3, temperature=1.5),
            generate(pipeline, prompt(28, 2), num_beams=3, num_return_sequences=3),
            pipeline.generate(batch, max_new_tokens=12, ignore_eos=True).tokens,
        ]

    assert len(set(agree(program)[0][0])) > 3
    assert (bool(calls), warnings_in(caplog)) == (not back_end, [])


@listed("LLMPipeline", "a model in memory")
def test_a_model_in_memory(genai, llama):
    xml, weights = (llama / "openvino_model.xml").read_text(), np.fromfile(llama / "openvino_model.bin", np.uint8)
    config = genai.GenerationConfig(eos_token_id=1)
    make = partial(
        genai.LLMPipeline, xml, ov.Tensor(weights), genai.Tokenizer(llama), generation_config=config, **EXACT
    )
    agree(lambda device: generate(make(device=device), prompt(9)))


@listed("ContinuousBatchingPipeline", "requests that come and go, and long prompts in chunks")
def test_requests_that_come_and_go(genai, llama, calls, tmp_path):
    def program(device):
        pipeline, handles = batching(genai, llama, device, max_num_batched_tokens=48), []
        with builds(tmp_path) as built:
            for n, length in enumerate([5, 130, 1, 33, 64, 9]):
                config = genai.GenerationConfig(max_new_tokens=4 + 3 * n, ignore_eos=True)
                handles.append(pipeline.add_request(n, ov.Tensor(prompt(length, n)), config))
                pipeline.step(), pipeline.step()
            handles.pop(3).cancel()
            while pipeline.has_non_finished_requests():
                pipeline.step()
        assert not built
        return [handle.read_all()[0].generated_ids for handle in handles]

    agree(program)
    assert any({count > 8 for _, count in call} == {True, False} for call in calls), "a prompt beside a token"
    assert any(past and count > 8 for call in calls for past, count in call), "a later chunk"


@listed("ContinuousBatchingPipeline", "prefix caching")
def test_prefix_caching(genai, llama, calls):
    prompts = [np.concatenate([prompt(70)[:, :shared], prompt(3, shared)], 1) for shared in (70, 64, 40, 69)]

    def program(device):
        pipeline = batching(genai, llama, device, enable_prefix_caching=True)
        return [generate_all(genai, pipeline, some, 5) for some in (prompts[:1], prompts, prompts)]

    agree(program)
    assert [past >= 32 for past, _ in calls[5]] == [True] * 4


@listed("ContinuousBatchingPipeline", "preemption when the pool is full")
@pytest.mark.parametrize("beams", [1, 2])
def test_a_full_pool(genai, llama, beams, calls):
    prompts = [prompt(20 + 9 * n, n) for n in range(5)]
    agree(lambda device: generate_all(genai, batching(genai, llama, device, num_kv_blocks=9), prompts, num_beams=beams))
    assert sum(count for call in calls for _, count in call) > sum(x.size + 39 * beams for x in prompts), "recomputed"


def test_the_pool_grows_to_half_the_free_memory_and_no_further(genai, llama, monkeypatch):
    gc.collect()
    weights = (llama / "openvino_model.bin").stat().st_size
    monkeypatch.setattr(pool_size, "free_bytes", lambda _: weights + 2 * 130 * BLOCK_BYTES)
    monkeypatch.setattr(pools, "_FIRST_BYTES", 0)
    prompts, pipeline = [prompt(250, n) for n in range(20)], batching(genai, llama, "GPU")
    (own,) = pools._alive
    assert (own.blocks, own.most_blocks, own.block_bytes) == (1, 130, BLOCK_BYTES)
    assert generate_all(genai, pipeline, prompts) == generate_all(genai, batching(genai, llama, "CPU"), prompts)
    assert own.blocks == 130


def test_cache_size_is_the_pools_and_dropping_the_pipeline_frees_it(genai, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    gc.collect()
    pipeline = batching(genai, llama, "GPU", cache_size=1)
    generate_all(genai, pipeline, [prompt(5)], 2)
    (own,) = pools._alive
    buffers = [weakref.ref(states.values[n].buffer) for states, n in own._pools]
    device, ops = own.device, len(lifetime._unreleased)
    assert sum(buffer().size for buffer in buffers) == 2**30
    assert sum(path.lstat().st_size for path in tmp_path.rglob("*.bin")) < 1000, "a link, and no copy"
    generate_all(genai, pipeline, [prompt(5)], 30)
    assert len(lifetime._unreleased) == ops, "no step leaves an op behind"
    gc.disable()
    try:
        del pipeline, own
        assert not any(buffer() for buffer in buffers)
    finally:
        gc.enable()
    assert (device.allocated_bytes < 2**26, [*tmp_path.iterdir()]) == (True, [])


@listed("LLMPipeline", "prompt lookup")
def test_prompt_lookup(genai, llama, calls):
    def program(device):
        pipeline = genai.LLMPipeline(llama, device, prompt_lookup=True, **EXACT)
        return generate(pipeline, prompt(90), 30, num_assistant_tokens=3, max_ngram_size=2)

    agree(program)
    assert any(past and count > 1 for call in calls for past, count in call)


@listed("LLMPipeline", "speculative decoding, with the draft model on the same GPU or on the CPU")
@pytest.mark.parametrize("draft_device", [None, "", "CPU"])
def test_a_draft_model(genai, llama, draft_device, tmp_path, calls):
    save_llama(tmp_path, noise=0.02)

    def program(device):
        draft = genai.draft_model(tmp_path, device if draft_device is None else draft_device, **EXACT)
        pipeline = genai.LLMPipeline(llama, device, draft_model=draft, **EXACT)
        return generate(pipeline, prompt(40), 30, num_assistant_tokens=3)

    agree(program)
    assert sum(past == 0 for ((past, _),) in calls) == (1 if draft_device == "CPU" else 2)


def save_adapter(path, rank, seed, dtype):
    rng, tensors = np.random.default_rng(seed), {}
    for name, size in weight_sizes(TINY).items():
        if "q_proj" in name or "down_proj" in name:
            for side, shape in {"A": (rank, size[1]), "B": (size[0], rank)}.items():
                own = f"base_model.model.{name.removesuffix('.weight')}.lora_{side}.weight"
                tensors[own] = (0.3 * rng.standard_normal(shape)).astype(dtype)
    pytest.importorskip("safetensors.numpy").save_file(tensors, path)
    return path


@listed("LLMPipeline", "LoRA adapters that change between calls, over compressed weights")
@pytest.mark.parametrize(
    ("back_end", "dtype"),
    [
        ({}, np.float32),
        slow({}, bfloat16),
        slow({"ATTENTION_BACKEND": "SDPA"}, np.float16),
    ],
    ids=str,
)
def test_adapters(genai, tmp_path, back_end, dtype, monkeypatch):
    save_llama(tmp_path, partial(compressed, kind="u4", group=32))
    ranks = (4, 4, 8)
    a, b, c = (genai.Adapter(save_adapter(tmp_path / f"{n}.safetensors", x, n, dtype)) for n, x in enumerate(ranks))
    choices = [([a], 1.0), ([b], 1.0), ([b], 0.3), ([a, c], 0.5), ([], 0), ([a], 1.0)]
    held, hold = [], served.Served.hold
    monkeypatch.setattr(served.Served, "hold", lambda self, values: (held.append(self), hold(self, values)))

    def program(device):
        pipeline = genai.LLMPipeline(tmp_path, device, adapters=genai.AdapterConfig(a), **EXACT, **back_end)
        configs = (genai.AdapterConfig([(x, alpha) for x in some]) for some, alpha in choices)
        return [generate(pipeline, prompt(5), 8, adapters=config)[0] for config in configs]

    assert len({*map(tuple, agree(program))}) == len(choices) - 1
    assert len(held) == len(choices), "uploaded once for each change"
    elements = sum(np.prod(size) for size in weight_sizes(TINY).values())
    assert sum(held[0]._compiled.parts[0].runners[0].weights.sizes.values()) < elements


@listed("LLMPipeline", "LoRA adapters in the static and fused modes")
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["MODE_STATIC", "MODE_STATIC_RANK", "MODE_FUSE"])
def test_the_other_modes_of_adapters(genai, llama, tmp_path, mode):
    adapter = genai.Adapter(save_adapter(tmp_path / "a.safetensors", 4, 0, np.float32))
    config = genai.AdapterConfig(adapter, getattr(genai.AdapterConfig.Mode, mode))
    found = agree(lambda device: generate(genai.LLMPipeline(llama, device, adapters=config, **EXACT), prompt(5)))
    assert found != generate(genai.LLMPipeline(llama, "CPU", **EXACT), prompt(5))


@pytest.fixture
def stock_calls(genai, monkeypatch):
    """The calls that reach genai as the user made them. On the stand-in GPU, stock's kernels take minutes to build."""
    from ov_mlir_ext.api.genai.arguments import Arguments

    seen, call = [], Arguments.call

    def on_the_cpu(self, function):
        if "GPU" in self.devices.values():
            seen.append(self.values)
            self = Arguments(self.values | dict.fromkeys(self.devices, "CPU"), self.holder)
        return call(self, function)

    monkeypatch.setattr(Arguments, "call", on_the_cpu)
    return seen


@listed("ContinuousBatchingPipeline", "cache eviction and sparse attention", "as in stock, with a warning")
@pytest.mark.parametrize("option", ["use_cache_eviction", "use_sparse_attention"])
def test_what_we_cannot_serve_goes_to_stock(genai, llama, option, stock_calls, caplog):
    scheduler = scheduler_with(genai, **{option: True})
    with launches() as seen:
        pipeline = genai.ContinuousBatchingPipeline(llama, scheduler, "GPU", {"MLIR_PATTERNS": "*"})
        generate_all(genai, pipeline, [prompt(5)], 2)
    assert (seen, stock_calls, scheduler.num_kv_blocks) == ([], [{0: llama, 1: scheduler, 2: "GPU", 3: {}}], 0)
    (warning,) = warnings_in(caplog)
    assert "as in stock openvino-genai, with no MLIR kernel, since its scheduler evicts or skips" in warning


@listed(
    "any",
    "`MLIR_PATTERNS` or `MLIR_ROUTE` that keep a language model off the resident route",
    "as in stock, with a warning",
)
@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"MLIR_PATTERNS": "a=Relu"}, "no pattern asks for it"),
        ({"MLIR_ROUTE": "plugin"}, "MLIR_ROUTE asks for another"),
    ],
    ids=str,
)
def test_our_keys_are_properties(genai, llama, config, reason, stock_calls, caplog):
    genai.LLMPipeline(llama, "GPU", config)
    (warning,) = warnings_in(caplog)
    assert (reason in warning, stock_calls) == (True, [{0: llama, 1: "GPU", 2: {}}])


def test_the_switch(genai, llama, stock_calls, caplog, monkeypatch):
    genai.LLMPipeline(llama, "GPU", GPU_ENABLE_MLIR=False)
    monkeypatch.setenv("OV_GPU_ENABLE_MLIR", "0")
    genai.LLMPipeline(llama, "GPU")
    assert (stock_calls, warnings_in(caplog)) == ([{0: llama, 1: "GPU"}] * 2, [])
    agree(lambda device: generate(genai.LLMPipeline(llama, device, GPU_ENABLE_MLIR="yes", **EXACT), prompt(3)))


def test_a_failure_of_ours_leaves_the_pipeline_to_stock(genai, llama, stock_calls, caplog, monkeypatch):
    monkeypatch.setattr(served.ServedResident, "__init__", lambda *_: {}["a bug"])
    assert generate(genai.LLMPipeline(llama, "GPU"), prompt(3))
    (warning,) = warnings_in(caplog)
    assert ("KeyError: 'a bug'" in warning, len(stock_calls)) == (True, 1)
    monkeypatch.setenv("OV_MLIR_STRICT", "1")
    with pytest.raises(KeyError):
        genai.LLMPipeline(llama, "GPU")


def test_ctrl_c_arrives_after_the_call_as_in_stock(genai, llama):
    pipeline, call = genai.LLMPipeline(llama, "GPU", **EXACT), served.ServedResident._call
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupted = mock.patch.object(
        served.ServedResident, "_call", lambda *x: (signal.raise_signal(signal.SIGINT), call(*x))
    )
    with interrupted, pytest.raises(KeyboardInterrupt):
        generate(pipeline, prompt(70))
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert generate(pipeline, prompt(70)) == generate(genai.LLMPipeline(llama, "CPU", **EXACT), prompt(70))


def test_after_a_failed_step_no_request_reads_its_blocks(genai, llama):
    pipeline = genai.LLMPipeline(llama, "GPU", **EXACT)
    failing = mock.patch.object(served.ServedResident, "_call", side_effect=MemoryError)
    with failing, pytest.raises(RuntimeError, match="MemoryError"):
        generate(pipeline, prompt(70))
    with pytest.raises(RuntimeError, match="Make a new pipeline"):
        generate(pipeline, prompt(70))


@listed("Text2SpeechPipeline, Text2VideoPipeline and OmniPipeline", "any", "as in stock, with a warning")
def test_other_kinds_of_pipeline(genai, llama, stock_calls):
    for kind in ("Text2SpeechPipeline", "Text2VideoPipeline", "OmniPipeline"):
        with pytest.raises(RuntimeError):  # stock's, since this is no such model
            getattr(genai, kind)(llama, "GPU")
    assert stock_calls == [{0: llama, 1: "GPU"}] * 3


@listed("LLMPipeline", "a model from `ov-mlir convert`")
@pytest.mark.slow
def test_a_converted_model(genai, llama, tmp_path):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    flags = ["--patterns", "*", "--precision", "f32", "-o", str(tmp_path / "openvino_model.xml")]
    assert CliRunner().invoke(main, ["convert", str(llama / "openvino_model.xml"), *flags]).exit_code == 0
    agree(
        lambda device: generate(genai.LLMPipeline(tmp_path if device == "GPU" else llama, device, **EXACT), prompt(9))
    )


def test_bad_arguments(genai, llama, tmp_path, caplog):
    with pytest.raises(ConfigError, match="MLIR_ROUTE is 'sideways'"):
        genai.LLMPipeline(llama, "GPU", MLIR_ROUTE="sideways")
    with pytest.raises(RuntimeError, match="Could not find a model"):
        genai.LLMPipeline(tmp_path, "GPU")
    with pytest.raises(RuntimeError, match="NO_SUCH_KEY"):
        genai.LLMPipeline(llama, "GPU", NO_SUCH_KEY=1)
    with pytest.raises(ConfigError, match=r"asks for a KV cache of 9000\.0 GiB"):
        batching(genai, llama, "GPU", cache_size=9000)
    assert not warnings_in(caplog)


@pytest.mark.slow
@both_back_ends
@pytest.mark.parametrize("config", [{}, {"KV_CACHE_PRECISION": "u8"}], ids=str)
def test_the_default_precision(genai, llama, back_end, config):
    def scores(device, **properties):
        pipeline = genai.LLMPipeline(llama, device, **properties, **back_end)
        return pipeline.generate(ov.Tensor(prompt(50)), max_new_tokens=3, num_beams=2, ignore_eos=True).scores[0]

    assert scores("GPU", **config) == pytest.approx(scores("CPU", **EXACT), rel=0.1)


def test_an_unmodified_program_under_ov_mlir_run(genai, llama, tmp_path):
    shutil.copytree(llama, tmp_path / "GPU")
    program = """
import numpy, openvino, openvino_genai
pipeline = openvino_genai.LLMPipeline("GPU", "GPU", INFERENCE_PRECISION_HINT="f32")
print(pipeline.generate(openvino.Tensor(numpy.array([[5, 6]])), max_new_tokens=12, ignore_eos=True).tokens)
"""
    (tmp_path / "chat.py").write_text(program)
    process = processes.start(
        "os.chdir(sys.argv[1]); from ov_mlir_ext.cli import main; main(['run', 'chat.py'])", tmp_path
    )
    output, errors = process.communicate(timeout=600)
    assert (process.returncode, output) == (
        0,
        f"{generate(genai.LLMPipeline(llama, 'CPU', **EXACT), np.array([[5, 6]]))}\n",
    )
    assert f"GPU{os.sep}openvino_model.xml' on GPU: " in errors
    assert "resident" in errors.splitlines()[-1]


@pytest.mark.slow
@both_back_ends
def test_a_model_with_a_native_op_in_each_layer(genai, llama, back_end, monkeypatch, caplog):
    monkeypatch.delitem(REGISTRY, "Swish")

    def program(device):
        pipeline = genai.LLMPipeline(llama, device, **EXACT, **back_end)
        return [generate(pipeline, prompt(40), num_beams=beams) for beams in (1, 2)]

    agree(program)
    assert not warnings_in(caplog)
