"""Public models, as optimum-intel exports and runs them. This needs the dependency group `optimum`."""

import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
from click.testing import CliRunner

import ov_mlir_ext
from ov_mlir_ext.cli import main
from support.exports import FORMATS, MODEL, exported, small_stable_diffusion
from support.genai_models import EXACT
from support.routes import RESIDENT, launches, layers_in

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"
ALL = {"MLIR_PATTERNS": "*"}
PROMPTS = ["The capital of France is", "Here is a short poem about the sea, written for a child:"]


@pytest.fixture(params=FORMATS)
def folder(request):
    return exported(request, request.param, MODEL, "text-generation-with-past", *FORMATS[request.param])


def device_memory(core, compiled):
    """The plugin's statistics don't count a resident model's weights."""
    runners = compiled.parts[0].runners if ov_mlir_ext.what_runs(compiled).partitions[0].route == "resident" else []
    ours = sum(size for runner in runners for size in runner.weights.sizes.values())
    return ours + sum(core.get_property("GPU", "GPU_MEMORY_STATISTICS").values())


def generate(folder, device, config):
    """The tokens of each way to generate, how many of our kernels ran, and the device memory that is constant."""
    import transformers
    from optimum.intel import OVModelForCausalLM
    from optimum.intel.openvino import modeling_base

    ov_mlir_ext.install()
    model = OVModelForCausalLM.from_pretrained(folder, device=device, ov_config=EXACT | config)
    compiled = model.request.get_compiled_model()
    memory = device_memory(modeling_base.core, compiled) if device == "GPU" else 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")

    def tokens(prompts, **options):
        inputs = tokenizer(prompts, return_tensors="pt", padding=True)
        return model.generate(**inputs, max_new_tokens=12, min_new_tokens=12, do_sample=False, **options).tolist()

    with launches() as seen:
        found = [tokens(PROMPTS[:1]), tokens(PROMPTS), tokens(PROMPTS[:1], num_beams=3)]
        model.request.reset_state()
        found.append(tokens(PROMPTS[:1]))
    assert {tuple(state.state.shape) for state in model.request.query_state()} == {(1, 3, len(found[0][0]) - 1, 64)}
    return found, len(seen or layers_in(compiled)), memory, routes_of(compiled)


def routes_of(*models):
    return {part.route for compiled in models for part in ov_mlir_ext.what_runs(compiled).partitions}


def in_a_child(function, *arguments):
    """with-cpu-as-gpu frees no program."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *arguments).result()


@cache
def stock_tokens(folder):
    return in_a_child(generate, folder, "CPU", {})[0]


@pytest.mark.parametrize(
    ("device", "config", "route"),
    [
        pytest.param("CPU", {}, "evaluate", id="CPU-default"),
        pytest.param("CPU", ALL, "evaluate", id="CPU-all"),
        pytest.param("GPU", {}, "plugin", id="GPU-default", marks=pytest.mark.gpu),
        pytest.param("GPU", ALL | {"MLIR_ROUTE": "plugin"}, "plugin", id="GPU-all", marks=pytest.mark.gpu),
        pytest.param("GPU", ALL, "resident", id="resident", marks=pytest.mark.gpu),
    ],
)
def test_the_tokens_are_those_of_stock_openvino(folder, device, config, route):
    found, kernels, memory, routes = in_a_child(generate, folder, device, {"GPU_ENABLE_MLIR": True} | config)
    assert routes == {route}
    assert kernels >= (300 if config else 30)
    assert found == stock_tokens(folder)
    assert found[0] == found[3]
    if config:
        assert memory <= 1.15 * (folder / "openvino_model.bin").stat().st_size


def transcribe(folder, device):
    """Greedy, a batch, and beams. The sounds are tones, since any tokens will do."""
    import transformers
    from optimum.intel import OVModelForSpeechSeq2Seq

    model = OVModelForSpeechSeq2Seq.from_pretrained(folder, device=device, ov_config=EXACT | ALL)
    sounds = [np.sin(np.arange(16000 * n) ** 1.2 / (30 * n)) for n in (1, 2)]
    extract = transformers.AutoFeatureExtractor.from_pretrained(folder)
    features = extract(sounds, sampling_rate=16000, return_tensors="pt").input_features
    options = {"language": "en", "max_new_tokens": 6, "min_new_tokens": 6}
    ways = [(features[:1], 1), (features, 1), (features[1:], 3)]
    found = [model.generate(given, num_beams=beams, **options).tolist() for given, beams in ways]
    return found, [model.encoder.request, model.decoder.request.get_compiled_model()]


def embed(folder, device):
    from sentence_transformers import SentenceTransformer

    settings = {"device": device, "ov_config": EXACT | ALL, "export": True}
    model = SentenceTransformer(str(folder), backend="openvino", model_kwargs=settings)
    return model.encode([*PROMPTS, "Yes."], batch_size=2), [model[0].auto_model.request]


def unmodified(program, folder, device):
    ov_mlir_ext.install()
    with launches() as seen:
        found, models = program(folder, device)
    return found, routes_of(*models), bool(seen)


def resident_and_stock(program, folder):
    ours, stocks = (in_a_child(unmodified, program, folder, device) for device in ("GPU", "CPU"))
    assert (ours[1:], stocks[1:]) == (({"resident"}, True), (set(), False))
    return ours[0], stocks[0]


@pytest.mark.gpu
def test_whisper_is_resident_and_gives_stocks_tokens(request):
    folder = exported(request, "whisper", "openai/whisper-tiny", "automatic-speech-recognition-with-past")
    ours, stocks = resident_and_stock(transcribe, folder)
    assert ours == stocks


@pytest.mark.gpu
def test_sentence_transformers_is_resident_and_gives_stocks_embeddings():
    pytest.importorskip("optimum.intel"), pytest.importorskip("sentence_transformers")
    RESIDENT.check(*resident_and_stock(embed, "sentence-transformers/all-MiniLM-L6-v2"))


@pytest.mark.gpu
def test_the_picture_example(tmp_path):
    pytest.importorskip("optimum.intel")
    from PIL import Image

    small_stable_diffusion(tmp_path / "model")
    example, pictures = EXAMPLES / "draw_picture.py", []
    for device, resident in (("GPU", 3), ("CPU", 0)):
        flags = ["--model", tmp_path / "model", "--device", device, "--steps", "3", "--output", tmp_path / "out.png"]
        result = subprocess.run([sys.executable, example, *flags], capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        assert result.stderr.count("resident, since") >= resident
        pictures.append(np.asarray(Image.open(tmp_path / "out.png"), float))
    assert abs(pictures[0] - pictures[1]).mean() < 1 < pictures[0].std()


def with_genai(folder):
    """Greedy, a batch, beams, and a chat that follows them."""
    import openvino_genai

    extensions = [ov.OpExtension(ov_mlir_ext.MLIROp)]
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", extensions=extensions, ATTENTION_BACKEND="SDPA", **EXACT)
    with launches() as seen:
        found = [pipeline.generate(prompts, max_new_tokens=8).texts for prompts in (PROMPTS[:1], PROMPTS)]
        found.append(pipeline.generate(PROMPTS[:1], max_new_tokens=8, num_beams=3).texts)
        pipeline.start_chat()
        for question, beams in (("My name is Ada.", 1), ("Name a fruit.", 2), ("What is my name?", 1)):
            found.append(pipeline.generate([question], max_new_tokens=8, num_beams=beams).texts)
    return found, bool(seen)


@pytest.mark.parametrize("flags", [[], ["--last-token"]], ids=["all logits", "the last"])
def test_genai_gives_stocks_tokens_with_the_caches_on_the_device(request, tmp_path, flags):
    pytest.importorskip("openvino_genai")
    stock = exported(request, "int4", MODEL, "text-generation-with-past", *FORMATS["int4"])
    ours = shutil.copytree(stock, tmp_path / "ours")
    convert = ["convert", stock / "openvino_model.xml", "--patterns", "*", "-o", ours / "openvino_model.xml", *flags]
    assert "KV caches on the device" in CliRunner().invoke(main, [*map(str, convert)]).output
    assert in_a_child(with_genai, ours) == (in_a_child(with_genai, stock)[0], True)


def test_genai_cannot_ignore_an_adapter(request, tmp_path):
    genai, safetensors = pytest.importorskip("openvino_genai"), pytest.importorskip("safetensors.numpy")
    stock, layer = exported(request, "int4", MODEL, "text-generation-with-past", *FORMATS["int4"]), "model.layers.0"
    ours = shutil.copytree(stock, tmp_path / "ours")
    convert = ["convert", stock / "openvino_model.xml", "--patterns", "*", "-o", ours / "openvino_model.xml"]
    assert CliRunner().invoke(main, [*map(str, convert)]).exit_code == 0
    sides = {"A": np.ones((4, 576), np.float32), "B": np.ones((576, 4), np.float32)}
    tensors = {f"base_model.model.{layer}.self_attn.q_proj.lora_{side}.weight": x for side, x in sides.items()}
    safetensors.save_file(tensors, tmp_path / "lora.safetensors")
    config = {
        "adapters": genai.AdapterConfig(genai.Adapter(tmp_path / "lora.safetensors")),
        "ATTENTION_BACKEND": "SDPA",
    }
    with pytest.raises(RuntimeError, match="LoRA adapter can't be applied"):
        genai.LLMPipeline(ours, "CPU", extensions=[ov.OpExtension(ov_mlir_ext.MLIROp)], **config)
    assert genai.LLMPipeline(stock, "CPU", **config).generate(PROMPTS[0], max_new_tokens=1)
