"""A model for each kind of kernel and each of its schedules. `shrink` divides the sizes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ov_mlir_ext.samples import llama
from ov_mlir_ext.samples.sample import Layers, Sample, sample_of

_STORES: dict[str, llama.Store] = {
    "f16": llama.in_f16,
    "int8": partial(llama.compressed, kind="u8"),
    "int4": partial(llama.compressed, kind="u4", group=128),
}


def _on_rows(build: Callable[[ov.Node], ov.Node], shrink: int) -> Sample:
    return sample_of(build, (4096 // shrink**2, 1024))


def _on_images(build: Callable[[ov.Node], ov.Node], shrink: int) -> Sample:
    return sample_of(build, (8 // shrink, 128, 64 // shrink, 64 // shrink))


def _matmul(weights: str, rows: int, shrink: int) -> Sample:
    side = (2048 if rows > 8 else 4096) // shrink
    stored = _STORES[weights](Layers().weight(side, side))
    return sample_of(lambda x: ops.matmul(x, stored, False, True), (rows // shrink if rows > 8 else rows, side))


def _int8_matmul(shrink: int) -> Sample:
    def build(x: ov.Node) -> ov.Node:
        levels = ops.fake_quantize(x, *(ops.constant(np.float32(limit)) for limit in (-4, 127 / 32) * 2), 256)
        return ops.matmul(levels, llama.compressed(Layers().weight(side, side), "i8"), False, True)

    side = 2048 // shrink
    return sample_of(build, (side // 2, side))


def _attention(head: int, queries: int, keys: int, is_causal: bool, shrink: int) -> Sample:
    shapes = ((1, 16 // shrink, -(-length // shrink), head) for length in (queries, keys, keys))
    return sample_of(partial(ops.scaled_dot_product_attention, causal=is_causal), *shapes)


def _depthwise(x: ov.Node) -> ov.Node:
    return ops.group_convolution(x, Layers().weight(128, 1, 1, 3, 3), *[[1, 1]] * 4)


def _group_norm(x: ov.Node) -> ov.Node:
    return ops.swish(ops.group_normalization(x, 1 + Layers().bias(128), Layers().bias(128), 32, 1e-5))


KERNELS: dict[str, Callable[[int], Sample]] = {
    "bias and GELU": partial(_on_rows, lambda x: ops.gelu(x + Layers().bias(1024), "erf")),
    "LayerNorm": partial(_on_rows, lambda x: Layers().layer_norm(x)),
    "softmax": partial(_on_rows, lambda x: ops.softmax(x, -1)),
    "CumSum": partial(_on_rows, lambda x: ops.cum_sum(x, np.int64(1))),
    "GEMM, f16": partial(_matmul, "f16", 1024),
    "GEMM, int4 weights": partial(_matmul, "int4", 1024),
    "GEMM, int8": _int8_matmul,
    **{f"GEMV, {weights}": partial(_matmul, weights, 1) for weights in _STORES},
    "GEMV, int4, 4 rows": partial(_matmul, "int4", 4),
    "attention, head 64": partial(_attention, 64, 1024, 1024, False),
    "attention, head 128, causal": partial(_attention, 128, 1024, 1024, True),
    "attention, 1 query": partial(_attention, 128, 1, 4096, False),
    "convolution 3x3": partial(_on_images, lambda x: ops.relu(Layers().convolution(x, 128, 3))),
    "depthwise convolution": partial(_on_images, _depthwise),
    "GroupNorm and Swish": partial(_on_images, _group_norm),
}
