"""The benchmarks' models for the scripts that need no GPU. Equal layers share kernels, so some keep only a few."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import openvino as ov
import skeleton

from ov_mlir_ext.compiler.pipeline import compile_text
from ov_mlir_ext.compiler.targets import Target
from ov_mlir_ext.engine.programs import step_options
from ov_mlir_ext.engine.spec import ModelSpec
from ov_mlir_ext.program.program import Program
from ov_mlir_ext.resident.compile import describe_as_configured
from ov_mlir_ext.rewrite.route import RoutedModel
from ov_mlir_ext.samples import llama

LLAMA_8B = llama.Sizes(2, 4096, 32, 8, 14336, 128256)


def traced(name: str, *arguments: object) -> ov.Model:
    """A network that is traced from PyTorch, which the other models don't need."""
    import image_networks
    import networks

    network, inputs = (getattr(image_networks, name, None) or getattr(networks, name))(*arguments)
    return networks.traced(network.eval(), inputs, 16)


def _llama(store: llama.Store) -> ov.Model:
    return llama.stateful_llama(LLAMA_8B, llama.random_weights(LLAMA_8B), store, last_only=True)


MODELS: dict[str, Callable[[], ov.Model]] = {
    "BERT": partial(traced, "bert_base", 2),
    "Llama 8B, f16": partial(_llama, llama.in_f16),
    "Llama 8B, int4": partial(_llama, partial(llama.compressed, kind="u4", group=128)),
    "ResNet-50": partial(traced, "resnet_50", 32),
    "VAE decoder, 1024×1024": partial(traced, "vae_decoder", 1024),
    "SD 3.5 medium": partial(traced, "stable_diffusion_medium", 4, 2),
}


def language_model(name: str) -> ov.Model:
    """A real export, with the last position's logits alone."""
    return skeleton.with_last_logits(skeleton.model_of(name), 1)


def language_inputs(past: int, count: int) -> dict[str, np.ndarray]:
    tokens, mask = np.arange(past, past + count)[None], np.ones((1, past + count), np.int64)
    return {"input_ids": tokens, "attention_mask": mask, "position_ids": tokens, "beam_idx": np.zeros(1, np.int32)}


def described(model: ov.Model) -> ModelSpec:
    routed = RoutedModel(model, "*", "resident")
    return describe_as_configured(routed.source, routed.route.whole, {})[1].specs[0]


def program_for(spec: ModelSpec, target: Target) -> Program:
    return compile_text(spec.step.stored.text, step_options(spec, target))
