"""Folders for openvino-genai that need no export, and a way to run one program on stock and on our kernels."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.samples import llama
from support.language import TINY
from support.routes import launches

EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


def save_llama(folder, store=llama.in_f16, noise=0.0):
    """Its layers outweigh its embedding, or it would only repeat its last token."""
    weights, other = llama.random_weights(TINY), llama.random_weights(TINY, seed=1)
    weights = {k: (w + noise * other[k]) * (3 if "proj" in k else 1) for k, w in weights.items()}
    ov.save_model(llama.stateful_llama(TINY, weights, store), folder / "openvino_model.xml", False)
    (folder / "generation_config.json").write_text('{"eos_token_id": 1, "pad_token_id": 0}')
    ov.save_model(_tokenizer(), folder / "openvino_tokenizer.xml")
    return folder


def _tokenizer():
    """Gives one token for any text. genai only compares it with a draft model's."""
    texts = ops.parameter([-1], ov.Type.string)
    shape = ops.concat([ops.shape_of(texts), np.ones(1, np.int64)], 0)
    outputs = [ops.broadcast(np.int64(n), shape).output(0) for n in (2, 1)]
    for output, name in zip(outputs, ("input_ids", "attention_mask"), strict=True):
        output.set_names({name})
    return ov.Model(outputs, [texts])


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(2, TINY.vocabulary, (1, length))


def ours_and_stocks(program):
    """What the program returns for "GPU", where our kernels must run, and for "CPU", where none may."""
    with launches() as seen:
        stocks = program("CPU")
        assert not seen
        ours = program("GPU")
    assert "attention" in {name for _, name in seen}
    return ours, stocks


def agree(program):
    ours, stocks = ours_and_stocks(program)
    assert ours == stocks
    return ours
