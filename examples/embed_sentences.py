"""Embeds sentences with all-MiniLM-L6-v2 (a 90 MB download), and compares the result with stock OpenVINO's.

Attention runs on MLIR. With OV_MLIR_PATTERNS='*' the whole model does.
"""

import sys

import numpy as np
import openvino as ov
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ov_mlir_ext

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat sat on the mat.",
    "The kitten is resting on a small rug by the door.",
    "Compilers turn programs into machine code, and good ones make that code fast.",
    "Hello!",
]
F32 = {"INFERENCE_PRECISION_HINT": "f32"}


def tokenize(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
        tokenizer = tokenizer.compile()
    rows = [[id_ for id_ in tokenizer.encode(sentence).ids if id_] for sentence in sentences]  # 0 is padding
    ids = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows], np.int64)
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def embed(compiled, tokens):
    summed = (compiled(tokens)[0] * tokens["attention_mask"][..., None]).sum(1)
    return summed / np.linalg.norm(summed, axis=1, keepdims=True)


def main():
    model = ov.convert_model(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    tokens, core = tokenize(SENTENCES), ov.Core()
    core.add_extension(ov_mlir_ext.MLIROp)
    # With no GPU, the CPU plugin calls our op, which launches its kernels on an OpenCL CPU device.
    device = "GPU" if any(name.startswith("GPU") for name in core.available_devices) else "CPU"
    compiled = core.compile_model(model, device, {"GPU_ENABLE_MLIR": True, **F32})
    execution = ov_mlir_ext.what_runs(compiled)
    print(execution)
    if not execution:
        return 1

    ours = embed(compiled, tokens)
    stock = embed(ov.Core().compile_model(model, "CPU" if "CPU" in core.available_devices else "GPU", F32), tokens)
    for sentence, similarity in zip(SENTENCES, ours @ ours[0], strict=True):
        print(f"  {similarity:5.2f}  {sentence}")
    difference = abs(ours - stock).max()
    print(f"largest difference from stock OpenVINO: {difference:.1e}")
    return 0 if difference < 1e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
