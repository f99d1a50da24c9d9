"""The same Llama in plain PyTorch with a KV cache of fixed size, which a CUDA graph needs."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from ov_mlir_ext.samples.llama import Shape


class FixedCacheLlama(torch.nn.Module):
    """For batch 1. Query, key and value are one projection, and so are the gate and its partner."""

    def __init__(self, shape: Shape, weights: Mapping[str, Tensor], positions: int) -> None:
        super().__init__()
        self.shape, self.embedding, self.gain = (
            shape,
            weights["model.embed_tokens.weight"],
            weights["model.norm.weight"],
        )
        device = self.embedding.device

        def joined(layer: int, *names: str) -> Tensor:
            return torch.cat([weights[f"model.layers.{layer}.{name}.weight"] for name in names])

        parts = [["input_layernorm"], [f"self_attn.{x}_proj" for x in "qkv"], ["self_attn.o_proj"]]
        parts += [["post_attention_layernorm"], ["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]]
        self.layers = [[joined(n, *names) for names in parts] for n in range(shape.layers)]
        cache = (1, shape.key_heads, positions, shape.head)
        self.caches = [[self.embedding.new_zeros(cache) for _ in range(2)] for _ in range(shape.layers)]
        self.places = torch.arange(positions, device=device)
        angles = torch.outer(self.places, 10000 ** -(torch.arange(0, shape.head, 2, device=device) / shape.head))
        self.cos, self.sin = (f(angles.repeat(1, 2)).to(self.embedding.dtype) for f in (torch.cos, torch.sin))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The last position's logits. Several tokens are a prompt, which starts at position 0."""
        shape, x, length = self.shape, self.embedding[tokens], tokens.shape[1]
        cos, sin, mask = self.cos[positions], self.sin[positions], (self.places <= positions[-1])[None, None, None]

        def norm(x: Tensor, gain: Tensor) -> Tensor:
            return functional.rms_norm(x, gain.shape, gain, 1e-5)

        def rotated(x: Tensor) -> Tensor:
            low, high = x.chunk(2, -1)
            return x * cos + torch.cat([-high, low], -1) * sin

        for (first, qkv, out, second, up, down), (keys, values) in zip(self.layers, self.caches, strict=True):
            heads = functional.linear(norm(x, first), qkv).view(1, length, -1, shape.head).transpose(1, 2)
            query, key, value = heads.split([shape.heads, shape.key_heads, shape.key_heads], 1)
            query, key = rotated(query), rotated(key)
            keys[:, :, positions], values[:, :, positions] = key, value
            if length > 1:
                mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            else:  # heads that share their keys act as rows, so the cache is read once
                grouped = query.view(1, shape.key_heads, -1, shape.head)
                mixed = functional.scaled_dot_product_attention(grouped, keys, values, mask).reshape(query.shape)
            x = x + functional.linear(mixed.transpose(1, 2).reshape(x.shape), out)
            gate, partner = functional.linear(norm(x, second), up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * partner, down)
        return functional.linear(norm(x[:, -1], self.gain), self.embedding)
