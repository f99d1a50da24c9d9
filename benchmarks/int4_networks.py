"""Language models with random int4 weights, in OpenVINO and in PyTorch. They are drawn and quantised on the card."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from llama_peer import FixedCacheLlama, norm
from torch import Tensor
from torch.nn import functional

from ov_mlir_ext.samples import llama

GROUP, EXPERTS, CHOSEN = 128, 128, 8
LLAMA_8B = llama.Sizes(layers=32, width=4096, heads=32, key_heads=8, hidden=14336, vocabulary=128256)
QWEN3_MOE = llama.Sizes(layers=12, width=2048, heads=32, key_heads=4, hidden=768, vocabulary=151936, head_size=128)


@dataclass(frozen=True)
class Int4:
    """A matrix in asymmetric int4, NNCF's default. Each tensor is [..., row, group, ·], and `codes` has two a byte."""

    codes: Tensor
    zeros: Tensor
    scales: Tensor

    @staticmethod
    def random(*shape: int) -> Int4:
        groups = torch.randn(shape, device="cuda").unflatten(-1, (-1, GROUP)) * shape[-1] ** -0.5
        low, high = groups.aminmax(dim=-1, keepdim=True)
        scales = ((high - low) / 15).half()
        zeros = (-low / scales).round().clamp(0, 15)
        codes = ((groups / scales).round() + zeros).clamp(0, 15).byte()
        return Int4(codes[..., ::2] | codes[..., 1::2] << 4, zeros.byte(), scales)

    def __getitem__(self, index: Tensor | int) -> Int4:
        return Int4(self.codes[index], self.zeros[index], self.scales[index])

    @property
    def nbytes(self) -> int:
        return self.codes.numel() + self.zeros.numel() // 2 + self.scales.nbytes

    def unpacked(self) -> Tensor:
        return torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(-2)

    def values(self) -> Tensor:
        return ((self.unpacked().half() - self.zeros.half()) * self.scales).flatten(-2)

    def as_int4(self) -> ov.Node:
        def widened(codes: Tensor) -> ov.Node:
            tensor, flat = ov.Tensor(ov.Type.u4, [*codes.shape]), codes.flatten()
            tensor.data.reshape(-1).view(np.uint8)[:] = (flat[::2] | flat[1::2] << 4).cpu().numpy()
            return ops.convert(ov.op.Constant(tensor, shared_memory=True), np.float16)

        groups = (widened(codes := self.unpacked()) - widened(self.zeros)) * ops.constant(self.scales.cpu().numpy())
        return ops.convert(ops.reshape(groups, np.array(codes.flatten(-2).shape), False), np.float32)

    def as_f16(self) -> ov.Node:
        return ops.convert(ops.constant(self.values().cpu().numpy(), shared_memory=True), np.float32)


def random_weights(shape: llama.Sizes) -> dict[str, Any]:
    """Random weights, by their names in transformers. Gains are tensors, and matrices are `Int4`."""
    torch.manual_seed(0)
    sizes = llama.weight_sizes(shape)
    if shape is QWEN3_MOE:
        sizes = {name: (EXPERTS, *size) if ".mlp." in name else size for name, size in sizes.items()}
        more = {"mlp.router_proj": (EXPERTS, shape.width), **{f"self_attn.{x}_norm": (shape.head,) for x in "qk"}}
        sizes |= {f"model.layers.{n}.{name}.weight": size for n in range(shape.layers) for name, size in more.items()}
    return {
        name: Int4.random(*size) if len(size) > 1 else (1 + torch.randn(size, device="cuda") / 50).half()
        for name, size in sizes.items()
    }


def bytes_a_token(weights: dict[str, Any]) -> int:
    """The bytes of the weights that one token reads."""
    matrices = (weight for weight in weights.values() if isinstance(weight, Int4))
    return sum(x.nbytes * CHOSEN // EXPERTS if x.codes.ndim == 4 else x.nbytes for x in matrices)


class MixtureBuilder(llama.LlamaBuilder):
    """Qwen3-MoE, as optimum-intel exports it: every expert runs on every token."""

    def heads(self, x: ov.Node, name: str, count: int) -> ov.Node:
        heads = super().heads(x, name, count)
        return heads if name.endswith("v") else self.norm(heads, f"{name}_norm")

    def feed_forward(self, x: ov.Node, name: str) -> ov.Node:
        tokens = ops.reshape(x, np.array([-1, self.shape.width]), False)
        scores = ops.softmax(self.linear(tokens, f"{name}.router"), 1)
        weights, choices = ops.topk(scores, CHOSEN, -1, "max", "value", "i64").outputs()
        weights = ops.divide(weights, ops.reduce_sum(weights, np.array([-1]), True))
        blank = ops.broadcast(np.float32(0), ops.shape_of(scores))
        gates = ops.transpose(ops.scatter_elements_update(blank, choices, weights, 1), np.array([1, 0]))
        copies = ops.reshape(ops.tile(tokens, np.array([EXPERTS, 1])), np.array([EXPERTS, -1, self.shape.width]), False)
        mixed = ops.reduce_sum(super().feed_forward(copies, name) * ops.unsqueeze(gates, 2), np.array([0]))
        return ops.reshape(mixed, ops.shape_of(x), False)


def in_openvino(shape: llama.Sizes, weights: dict[str, Any], store: llama.Store) -> ov.Model:
    on_host = {name: x if isinstance(x, Int4) else x.cpu().numpy() for name, x in weights.items()}
    return (MixtureBuilder if shape is QWEN3_MOE else llama.LlamaBuilder)(shape, on_host, store).model(last_only=True)


class Reference(FixedCacheLlama):
    """The network in PyTorch, for checking results. It dequantises each matrix to f16 when it needs it."""

    def joined(self, parts: list[Any]) -> Any:
        return Int4(*(torch.cat([getattr(x, name) for x in parts], -3) for name in ("codes", "zeros", "scales")))

    def embedded(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens].values().to(self.gain.dtype)

    def linear(self, x: Tensor, weights: Any) -> Tensor:
        return functional.linear(x, weights.values())


class MixtureReference(Reference):
    def __init__(self, shape: llama.Sizes, weights: dict[str, Any], positions: int) -> None:
        super().__init__(shape, weights, positions)
        self._weights = weights

    def normalised_heads(self, x: Tensor, layer: int, name: str) -> Tensor:
        return norm(x, self._weights[f"model.layers.{layer}.self_attn.{name}_norm.weight"])

    def feed_forward(self, x: Tensor, layer: int, up: Any, down: Any) -> Tensor:
        scores = x.float() @ self._weights[f"model.layers.{layer}.mlp.router_proj.weight"].values().float().T
        best, choices = scores.topk(CHOSEN)
        gates, total = torch.zeros_like(scores).scatter(-1, choices, best.softmax(-1)), torch.zeros_like(x).float()
        for expert in range(EXPERTS):
            total += gates[..., expert, None] * super().feed_forward(x, layer, up[expert], down[expert])
        return total.half()


class Int4Peer(Reference):
    """The network on PyTorch's own int4 kernel, which takes only bf16."""

    def __init__(self, shape: llama.Sizes, weights: dict[str, Any], positions: int) -> None:
        super().__init__(shape, {k: x if isinstance(x, Int4) else x.bfloat16() for k, x in weights.items()}, positions)

    def joined(self, parts: list[Any]) -> Any:
        whole = super().joined(parts)
        codes, scales = whole.unpacked().flatten(1), whole.scales.float()
        factors = torch.cat([scales, (8 - whole.zeros.float()) * scales], -1).transpose(0, 1).contiguous().bfloat16()
        return torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8), factors

    def linear(self, x: Tensor, weights: Any) -> Tensor:
        return torch._weight_int4pack_mm(x.flatten(0, -2), weights[0], GROUP, weights[1]).unflatten(0, x.shape[:-1])
