"""SmolLM2 as optimum-intel exports and runs it. This needs the dependency group `optimum`."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import pytest

import ov_mlir_ext
from support.routes import launches, layers_in

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = {
    "default": [],
    "fp16": ["--weight-format", "fp16"],
    "int8": ["--weight-format", "int8"],
    "int4": ["--weight-format", "int4", "--group-size", "64"],
}
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
PROMPTS = ["The capital of France is", "Here is a short poem about the sea, written for a child:"]


@pytest.fixture(params=FORMATS)
def folder(request):
    pytest.importorskip("optimum.intel")
    own = request.config.cache.mkdir("smollm2") / request.param
    if not (own / "openvino_model.bin").exists():
        export = ["-m", "optimum.commands.optimum_cli", "export", "openvino", "--task", "text-generation-with-past"]
        subprocess.run([sys.executable, *export, "-m", MODEL, *FORMATS[request.param], own], check=True)
    return own


def generate(folder, device, config):
    """The tokens of each way to generate, how many of our kernels ran, and the device memory that is constant."""
    import transformers
    from optimum.intel import OVModelForCausalLM
    from optimum.intel.openvino import modeling_base

    ov_mlir_ext.install()
    model = OVModelForCausalLM.from_pretrained(folder, device=device, ov_config=EXACT | config)
    memory = sum(modeling_base.core.get_property("GPU", "GPU_MEMORY_STATISTICS").values()) if device == "GPU" else 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")

    def tokens(prompts, **options):
        inputs = tokenizer(prompts, return_tensors="pt", padding=True)
        return model.generate(**inputs, max_new_tokens=12, min_new_tokens=12, do_sample=False, **options).tolist()

    with launches() as seen:
        found = [tokens(PROMPTS[:1]), tokens(PROMPTS), tokens(PROMPTS[:1], num_beams=3)]
        model.request.reset_state()
        found.append(tokens(PROMPTS[:1]))
    assert {tuple(state.state.shape) for state in model.request.query_state()} == {(1, 3, len(found[0][0]) - 1, 64)}
    return found, len(layers_in(model.request.get_compiled_model()) if device == "GPU" else seen), memory


def in_a_child(*arguments):
    """with-cpu-as-gpu frees no program."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(generate, *arguments).result()


@cache
def stock_tokens(folder):
    return in_a_child(folder, "CPU", {})[0]


@pytest.mark.parametrize("device", ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("patterns", [{}, {"MLIR_PATTERNS": "*"}], ids=["default", "all"])
def test_the_tokens_are_those_of_stock_openvino(folder, device, patterns):
    found, kernels, memory = in_a_child(folder, device, {"GPU_ENABLE_MLIR": True} | patterns)
    assert kernels >= (300 if patterns else 30)
    assert found == stock_tokens(folder)
    assert found[0] == found[3]
    if patterns:
        assert memory <= 1.15 * (folder / "openvino_model.bin").stat().st_size
