"""The peer of a real export: transformers' own network with a static cache, whose step can be a CUDA graph."""

from __future__ import annotations

from typing import Any

import skeleton
import torch
import transformers
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer


class _PlacedLayer(StaticLayer):
    """Writes where the call says. transformers' layers count for themselves, so a replayed step would run off the end.

    A sliding window keeps all positions too, and is masked, since rolling the cache in each step costs more.
    """

    positions: Tensor

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        return self.keys.index_copy_(2, self.positions, keys), self.values.index_copy_(2, self.positions, values)

    def get_seq_length(self) -> Tensor:
        return self.positions[0]


class StaticDecoder(torch.nn.Module):
    """A skeleton's architecture, with random weights of its own."""

    def __init__(self, name: str, positions: int, dtype: torch.dtype = torch.half) -> None:
        super().__init__()
        config = transformers.AutoConfig.for_model(**skeleton.config_of(name))
        self.network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        self._cache = Cache(layers=[_PlacedLayer(positions) for _ in range(config.num_hidden_layers)])

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The last position's logits."""
        for layer in self._cache.layers:
            layer.positions = positions
        given = {"position_ids": positions[None], "past_key_values": self._cache, "logits_to_keep": 1}
        return self.network(tokens, use_cache=True, **given).logits[:, -1]

    def without_cache(self, tokens: Tensor) -> Tensor:
        return self.network(tokens, use_cache=False, logits_to_keep=1).logits[:, -1]
