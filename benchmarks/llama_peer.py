"""The same Llama in plain PyTorch with a KV cache of fixed size, which a CUDA graph needs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ov_mlir_ext.samples.llama import Sizes


def norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain, 1e-5)


class FixedCacheLlama(torch.nn.Module):
    """A Llama with a static KV cache, for batch 1. Query, key and value are one projection, and so are gate and up."""

    def __init__(self, shape: Sizes, weights: Mapping[str, Any], positions: int) -> None:
        super().__init__()
        self.shape, self.gain = shape, weights["model.norm.weight"]
        self.embedding, device = weights["model.embed_tokens.weight"], self.gain.device
        self.last = self.joined([self.embedding])

        def own(layer: int, *names: str) -> Any:
            found = [weights[f"model.layers.{layer}.{name}.weight"] for name in names]
            return self.joined(found) if names[0].endswith("proj") else found[0]

        parts = [["input_layernorm"], [f"self_attn.{x}_proj" for x in "qkv"], ["self_attn.o_proj"]]
        parts += [["post_attention_layernorm"], ["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]]
        self.layers = [[own(n, *names) for names in parts] for n in range(shape.layers)]
        cache = (1, shape.key_heads, positions, shape.head)
        self.caches = [[self.gain.new_zeros(cache) for _ in range(2)] for _ in range(shape.layers)]
        self.places = torch.arange(positions, device=device)
        angles = torch.outer(self.places, 10000 ** -(torch.arange(0, shape.head, 2, device=device) / shape.head))
        self.cos, self.sin = (f(angles.repeat(1, 2)).to(self.gain.dtype) for f in (torch.cos, torch.sin))

    def joined(self, parts: list[Any]) -> Any:
        return torch.cat(parts)

    def embedded(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens]

    def linear(self, x: Tensor, weights: Any) -> Tensor:
        return functional.linear(x, weights)

    def normalised_heads(self, x: Tensor, layer: int, name: str) -> Tensor:
        return x

    def feed_forward(self, x: Tensor, layer: int, up: Any, down: Any) -> Tensor:
        gate, partner = self.linear(x, up).chunk(2, -1)
        return self.linear(functional.silu(gate) * partner, down)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The last position's logits. Several tokens are a prompt, which starts at position 0."""
        shape, x, length = self.shape, self.embedded(tokens), tokens.shape[1]
        cos, sin, mask = self.cos[positions], self.sin[positions], (self.places <= positions[-1])[None, None, None]

        def rotated(x: Tensor) -> Tensor:
            low, high = x.chunk(2, -1)
            return x * cos + torch.cat([-high, low], -1) * sin

        for n, (first, qkv, out, second, up, down) in enumerate(self.layers):
            keys, values = self.caches[n]
            heads = self.linear(norm(x, first), qkv).view(1, length, -1, shape.head).transpose(1, 2)
            query, key, value = heads.split([shape.heads, shape.key_heads, shape.key_heads], 1)
            query, key = rotated(self.normalised_heads(query, n, "q")), rotated(self.normalised_heads(key, n, "k"))
            keys[:, :, positions], values[:, :, positions] = key, value
            if length > 1:
                mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            else:  # heads that share their keys act as rows, so the cache is read once
                grouped = query.view(1, shape.key_heads, -1, shape.head)
                mixed = functional.scaled_dot_product_attention(grouped, keys, values, mask).reshape(query.shape)
            x = x + self.linear(mixed.transpose(1, 2).flatten(2), out)
            x = x + self.feed_forward(norm(x, second), n, up, down)
        return self.linear(norm(x[:, -1], self.gain), self.last)
