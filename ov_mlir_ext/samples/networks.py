"""Whole models of the commonest kinds. `shrink` divides the sizes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.samples import llama
from ov_mlir_ext.samples.sample import Layers, Sample, sample_of

_HEAD, _TOKENS = 64, 8


def _encoder(shrink: int) -> Sample:
    layers, length, width = Layers(), 384 // shrink, 1024 // shrink

    def heads(x: ov.Node) -> ov.Node:
        return ops.transpose(ops.reshape(layers.linear(x, width), [1, length, -1, _HEAD], False), [0, 2, 1, 3])

    def build(x: ov.Node) -> ov.Node:
        for _ in range(8 // shrink):
            mixed = ops.transpose(ops.scaled_dot_product_attention(heads(x), heads(x), heads(x)), [0, 2, 1, 3])
            x = layers.layer_norm(x + layers.linear(ops.reshape(mixed, [1, length, width], False), width))
            x = layers.layer_norm(x + layers.linear(ops.gelu(layers.linear(x, 4 * width), "erf"), width))
        return x

    return sample_of(build, (1, length, width))


def _resnet(shrink: int) -> Sample:
    layers = Layers()

    def build(x: ov.Node) -> ov.Node:
        x = ops.relu(layers.convolution(x, 64, 7, 2))
        x = ops.max_pool(x, [2, 2], [1, 1], [1, 1], [1, 1], [3, 3]).output(0)
        for stage, blocks in enumerate((3, 4, 6, 3)[: max(4 // shrink, 1)]):
            for block in range(blocks):
                stride, narrow = 2 if stage and not block else 1, 64 << stage
                inner = ops.relu(layers.convolution(ops.relu(layers.convolution(x, narrow)), narrow, 3, stride))
                shortcut = x if block else layers.convolution(x, 4 * narrow, 1, stride)
                x = ops.relu(layers.convolution(inner, 4 * narrow) + shortcut)
        return layers.linear(ops.reduce_mean(x, [2, 3]), 1000)

    return sample_of(build, (1, 3, 224 // shrink, 224 // shrink))


def _llama(decodes: bool, shrink: int) -> Sample:
    shape = llama.Sizes(max(4 // shrink, 1), 2048 // shrink, 16 // shrink, 8 // shrink, 8192 // shrink, 32000 // shrink)
    store, prompt = partial(llama.compressed, kind="u4", group=128), 256 // shrink
    text = np.random.default_rng(0).integers(0, shape.vocabulary, (1, prompt + _TOKENS))
    spans = [(0, prompt), *((n, n + 1) for n in range(prompt, prompt + _TOKENS * decodes))]
    model = llama.stateful_llama(shape, llama.random_weights(shape), store, last_only=True)
    return Sample(model, [llama.inputs_for(text, *span) for span in spans], untimed=int(decodes))


NETWORKS: dict[str, Callable[[int], Sample]] = {
    "a BERT-like encoder": _encoder,
    "ResNet-50": _resnet,
    "an int4 Llama, a prompt": partial(_llama, False),
    "an int4 Llama, a token": partial(_llama, True),
}
