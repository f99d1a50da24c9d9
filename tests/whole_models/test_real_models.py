"""Public models against the CPU plugin. All but MiniLM need the dependency group `models`."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import numpy as np
import openvino as ov
import pytest

import ov_mlir_ext
from support.models import normal
from support.routes import EVALUATE, PLUGIN, Route, core

pytestmark = pytest.mark.slow


@cache
def minilm():
    path = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    mask = (np.arange(21) < np.array([[21], [5], [12]])).astype(np.int64)
    return ov.convert_model(path), [np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask, mask, mask * 0]


def traced(module, *shapes):
    torch = pytest.importorskip("torch")

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module.eval()

        def forward(self, *inputs):
            return self.module(*inputs)[0]

    arrays = [normal(*shape) for shape in shapes]
    with torch.no_grad():
        return ov.convert_model(FirstOutput(), example_input=tuple(map(torch.from_numpy, arrays))), arrays


@cache
def whisper():
    return traced(
        pytest.importorskip("transformers").WhisperModel.from_pretrained("openai/whisper-tiny").encoder, (1, 80, 3000)
    )


@cache
def vit():
    classifier = pytest.importorskip("transformers").ViTForImageClassification
    return traced(classifier.from_pretrained("google/vit-base-patch16-224"), (1, 3, 224, 224))


@cache
def stable_diffusion():
    pytest.importorskip("torch").manual_seed(0)
    widths = {
        "attention_head_dim": 16,
        "num_attention_heads": 4,
        "joint_attention_dim": 32,
        "caption_projection_dim": 64,
    }
    module = pytest.importorskip("diffusers").SD3Transformer2DModel(
        sample_size=16, in_channels=4, out_channels=4, num_layers=2, pooled_projection_dim=16, pos_embed_max_size=24,
        dual_attention_layers=(0,), qk_norm="rms_norm", **widths,
    )  # fmt: skip
    return traced(module, (2, 4, 16, 16), (2, 7, 32), (2, 16), (2,))


def run_file(route, path, arrays):
    return route.run(core().read_model(path), *arrays)[0]


IN_THE_PLUGIN = [pytest.param(route, marks=pytest.mark.gpu) for route in (PLUGIN, Route("plugin", None, "f16"))]


@pytest.mark.parametrize("route", [EVALUATE, Route("evaluate", None, "f16"), *IN_THE_PLUGIN], ids=str)
@pytest.mark.parametrize("load", [minilm, whisper, vit, stable_diffusion])
def test_agreement_and_coverage(load, route, tmp_path):
    model, arrays = load()
    nodes = ov_mlir_ext.explain(model, "*").nodes
    assert sum(node.reason is None for node in nodes) >= 0.95 * len(nodes)
    expected = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(arrays)[0]
    ov.save_model(model, tmp_path / "model.xml", compress_to_fp16=False)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:  # with-cpu-as-gpu frees no program
        actual = child.submit(run_file, route, tmp_path / "model.xml", arrays).result()
    route.check(actual, expected, tolerance=1e-2 if route.precision == "f16" else 1e-3)


def test_upstreams_patterns_find_the_projections_and_norms():
    model, arrays = stable_diffusion()
    patterns = "mart=MatMul,Add,Reshape,Transpose;rms=Power,ReduceMean,Add,Sqrt,Divide"
    found = ov_mlir_ext.explain(model, patterns).partitions
    assert (found.count("mart"), found.count("rms")) == (15, 10)  # five streams in all
    expected = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(arrays)[0]
    EVALUATE.check(EVALUATE.run(model, *arrays, patterns=patterns)[0], expected, tolerance=1e-3)
