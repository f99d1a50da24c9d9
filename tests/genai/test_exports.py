"""genai's pipelines on models as optimum-intel exports them, beside its CPU plugin."""

import logging
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import openvino as ov
import pytest

from ov_mlir_ext.api.genai import served
from support import architectures
from support.exports import FORMATS, MODEL, exported, small_llava, small_stable_diffusion
from support.genai_models import EXACT, agree, ours_and_stocks, prompt
from support.routes import RESIDENT

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.filterwarnings("ignore:start_chat")]
listed = pytest.mark.listed
both_back_ends = pytest.mark.parametrize("back_end", [{}, {"ATTENTION_BACKEND": "SDPA"}], ids=["paged", "SDPA"])
EXAMPLES = Path(__file__).parents[2] / "examples"
TEXTS = ["The capital of France is Paris.", "Bread is baked.", "A river runs through the city, and out to the sea."]


@pytest.fixture
def ran(monkeypatch, caplog):
    """The kind of server for each model that ran, by its file. Nothing may warn meanwhile."""
    seen, evaluate = {}, served.Served.evaluate

    def spy(self, *arguments):
        name = Path(self._compiled.get_property("NETWORK_NAME"))
        seen[name.parent.name if name.stem == "openvino_model" else name.stem] = type(self).__name__
        evaluate(self, *arguments)

    monkeypatch.setattr(served.Served, "evaluate", spy)
    yield seen
    records = caplog.get_records("call")
    assert not [x for x in records if x.name == "ov_mlir_ext" and x.levelno >= logging.WARNING]


@pytest.fixture
def int4(request):
    return exported(request, "int4", MODEL, "text-generation-with-past", *FORMATS["int4"])


def made_and_exported(request, name, make, task):
    pytest.importorskip("optimum.intel")
    if not any((source := request.config.cache.mkdir("made") / name).glob("*.json")):
        make(source)
    return exported(request, name, source, task, "--weight-format", "fp32")


@listed("LLMPipeline", "chat and streaming, on both attention back ends")
@both_back_ends
def test_a_chat(genai, int4, back_end, ran):
    def program(device):
        pipeline, pieces = genai.LLMPipeline(int4, device, **EXACT, **back_end), []
        found = pipeline.generate(["The capital of France is", "Hi"], max_new_tokens=8).texts
        pipeline.start_chat()
        for question, beams in (("My name is Ada.", 1), ("Name a fruit.", 2), ("What is my name?", 1)):
            found.append(pipeline.generate(question, max_new_tokens=8, num_beams=beams))
        pipeline.finish_chat()
        history = genai.ChatHistory([{"role": "user", "content": "What is the capital of France?"}])
        return [*found, pipeline.generate(history, max_new_tokens=10, streamer=pieces.append).texts, "".join(pieces)]

    assert "Paris" in agree(program)[-1]
    assert ran == {"int4": "ServedStateful" if back_end else "ServedPaged"}


@listed("LLMPipeline", "36 architectures, among them mixtures, sliding windows, ALiBi and sinks")
@pytest.mark.parametrize("name", architectures.DECODERS)
def test_an_architecture(genai, request, name, ran):
    pytest.importorskip("optimum.intel")
    folder = architectures.exported(request, name)

    def program(device):
        pipeline = genai.LLMPipeline(folder, device, **EXACT)
        options = {"max_new_tokens": 10, "ignore_eos": True, "eos_token_id": 2}
        return [pipeline.generate(ov.Tensor(prompt(28)), num_beams=beams, **options).tokens for beams in (1, 2)]

    agree(program)
    # OpenVINO's transformation doesn't find XGLM's attention.
    assert ran == {name: "ServedStateful" if name == "xglm" else "ServedPaged"}


@listed("LLMPipeline", "hybrids with recurrent states, on the SDPA back end")
@pytest.mark.parametrize("name", sorted(architectures.HYBRIDS.keys() - {"zamba2"}))  # genai's masks don't fit Zamba2
def test_a_hybrid(genai, request, name, ran):
    pytest.importorskip("optimum.intel")
    folder = architectures.exported(request, name)

    def program(device):
        pipeline = genai.LLMPipeline(
            folder, device, **EXACT, **({"ATTENTION_BACKEND": "SDPA"} if device == "CPU" else {})
        )
        options = {"max_new_tokens": 10, "ignore_eos": True, "eos_token_id": 2}
        return [pipeline.generate(ov.Tensor(prompt(28)), num_beams=beams, **options).tokens for beams in (1, 2, 1)]

    agree(program)
    assert ran == {name: "ServedStateful"}


@listed("VLMPipeline", "LLaVA with its vision models, on both attention back ends")
@both_back_ends
def test_a_picture_and_a_question(genai, request, back_end, ran):
    folder = made_and_exported(request, "llava", small_llava, "image-text-to-text")
    pictures = np.random.default_rng(0).integers(0, 256, (2, 1, 40, 48, 3), np.uint8)

    def program(device):
        pipeline = genai.VLMPipeline(folder, device, **EXACT, **back_end)
        return [pipeline.generate("What is it?", image=ov.Tensor(x), max_new_tokens=8).texts for x in pictures]

    first, second = agree(program)
    assert first != second
    assert ran == {
        "openvino_vision_embeddings_model": "ServedResident",
        "openvino_text_embeddings_model": "ServedResident",
        "openvino_language_model": "ServedStateful" if back_end else "ServedPaged",
    }


@listed("WhisperPipeline and ASRPipeline", "greedy, beams, and timestamps of words")
@pytest.mark.parametrize(
    ("kind", "words"), [("WhisperPipeline", False), ("WhisperPipeline", True), ("ASRPipeline", False)]
)
def test_whisper(genai, request, kind, words, ran):
    folder = exported(request, "whisper", "openai/whisper-tiny", "automatic-speech-recognition-with-past")
    sounds = [np.sin(np.arange(16000 * n) ** 1.2 / (30 * n)).tolist() for n in (1, 2)]

    def program(device):
        pipeline = getattr(genai, kind)(folder, device, **EXACT, **{"word_timestamps": True} if words else {})
        ways = zip(sounds, (1, 1 if words else 3), strict=True)
        results = [pipeline.generate(sound, max_new_tokens=6, num_beams=beams) for sound, beams in ways]
        return [(x.texts, words and [(word.word, word.start_ts, word.end_ts) for word in x.words]) for x in results]

    agree(program)
    assert ran == {"openvino_encoder_model": "ServedResident", "openvino_decoder_model": "ServedStateful"}


@listed("TextEmbeddingPipeline and EmbeddingPipeline", "dynamic and fixed shapes, and asynchronous calls")
@pytest.mark.parametrize("options", [{}, {"batch_size": 3, "max_length": 16, "pad_to_max_length": True}, None], ids=str)
def test_embeddings(genai, request, options, ran):
    folder = exported(request, "minilm", "sentence-transformers/all-MiniLM-L6-v2", "feature-extraction")

    def program(device):
        if options is None:
            return genai.EmbeddingPipeline(folder, device, **EXACT).embed(TEXTS).embeddings.data.copy()
        pipeline = genai.TextEmbeddingPipeline(folder, device, genai.TextEmbeddingPipeline.Config(**options), **EXACT)
        pipeline.start_embed_documents_async(TEXTS[::-1])
        return np.array([pipeline.wait_embed_documents(), pipeline.embed_documents(TEXTS)])

    RESIDENT.check(*ours_and_stocks(program))
    assert ran == {"minilm": "ServedResident"}


@listed("TextRerankPipeline", "a cross-encoder")
@pytest.mark.parametrize("config", [{}, {"MLIR_PATTERNS": "a=ScaledDotProductAttention"}], ids=["resident", "plugin"])
def test_reranking(genai, request, config, ran):
    folder = exported(request, "reranker", "cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification")

    def scores(device, **properties):
        return np.array(genai.TextRerankPipeline(folder, device, **EXACT, **properties).rerank("France?", TEXTS))

    stocks = scores("GPU", GPU_ENABLE_MLIR=False) if config else scores("CPU")  # most nodes are then the plugin's
    np.testing.assert_allclose(scores("GPU", **config), stocks, rtol=1e-4)
    assert ran == {"reranker": "Served" if config else "ServedResident"}


@pytest.fixture
def diffusion(request):
    return made_and_exported(request, "diffusion", small_stable_diffusion, "text-to-image")


def draw(pipeline, *images, **options):
    return pipeline.generate("a cat", *images, num_inference_steps=3, rng_seed=1, **options).data.astype(float)


def check_pictures(program, ran, *more):
    ours, stocks = ours_and_stocks(program)
    assert abs(ours - stocks).max() <= 1 < stocks.std()
    assert ran == dict.fromkeys(["text_encoder", "unet", "vae_decoder", *more], "ServedResident")


@listed("Text2ImagePipeline", "Stable Diffusion, at once or after `reshape` and `compile`")
@pytest.mark.parametrize("is_reshaped", [False, True])
def test_text_to_image(genai, diffusion, is_reshaped, ran, tmp_path):
    def program(device):
        if not is_reshaped:
            return draw(genai.Text2ImagePipeline(diffusion, device, **EXACT))
        pipeline = genai.Text2ImagePipeline(diffusion)
        pipeline.reshape(1, 32, 32, 7.5)
        pipeline.compile(device, **EXACT)
        if device == "GPU":
            with pytest.raises(RuntimeError, match="genai can't export"):
                pipeline.export_model(tmp_path)
        return draw(pipeline)

    check_pictures(program, ran)


@listed("Image2ImagePipeline and InpaintingPipeline", "Stable Diffusion, and a pipeline that is made from another")
def test_image_to_image(genai, diffusion, ran):
    image = ov.Tensor(np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8))
    mask = ov.Tensor(np.tri(32, dtype=np.uint8)[None, :, :, None].repeat(3, 3) * 255)

    def program(device):
        pipeline = genai.Image2ImagePipeline(diffusion, device, **EXACT)
        pictures = [draw(pipeline, image, strength=0.7), draw(genai.Text2ImagePipeline(pipeline))]
        return np.stack([*pictures, draw(genai.InpaintingPipeline(diffusion, device, **EXACT), image, mask)])

    check_pictures(program, ran, "vae_encoder")


@listed("Text2ImagePipeline", "put together from its parts, with a LoRA adapter")
def test_a_pipeline_of_parts(genai, diffusion, ran, tmp_path):
    rng, layer = np.random.default_rng(0), "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_v"
    sides = {"down": rng.standard_normal((4, 64), np.float32), "up": rng.standard_normal((64, 4), np.float32)}
    tensors = {f"{layer}.lora_{side}.weight": x for side, x in sides.items()}
    pytest.importorskip("safetensors.numpy").save_file(tensors, tmp_path / "a.safetensors")
    adapter = genai.Adapter(tmp_path / "a.safetensors")

    def program(device):
        scheduler = genai.Scheduler.from_config(diffusion / "scheduler" / "scheduler_config.json")
        text = genai.CLIPTextModel(diffusion / "text_encoder", device, adapters=genai.AdapterConfig(adapter), **EXACT)
        unet = genai.UNet2DConditionModel(diffusion / "unet")
        unet.compile(device, adapters=genai.AdapterConfig(adapter), **EXACT)
        vae = genai.AutoencoderKL(diffusion / "vae_decoder", device, **EXACT)
        pipeline = genai.Text2ImagePipeline.stable_diffusion(scheduler, text, unet, vae)
        pictures = np.stack([draw(pipeline, adapters=genai.AdapterConfig(adapter, alpha)) for alpha in (1, 0)])
        assert np.ptp(pictures, 0).max() > 1
        return pictures

    check_pictures(program, ran)


def output_of_example(name, *arguments, text=""):
    command = [sys.executable, EXAMPLES / name, *arguments]
    result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert (result.returncode, "resident, since" in result.stderr) == (0, True), result.stderr
    return result.stdout


def test_the_chat_example(genai, int4):
    assert "Paris" in output_of_example("chat.py", int4, text="What is the capital of France?\n")


def test_the_example_with_many_prompts(genai, int4):
    output = output_of_example("serve_prompts.py", int4, "--prompts", "4", "--most-tokens", "12")
    assert re.search(r"(?s)Paris.*4 prompts, \d+ new tokens, [0-9.]+ tokens a second", output)
