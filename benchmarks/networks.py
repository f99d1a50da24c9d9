"""The benchmarks' models, with random weights, and example inputs for them."""

from __future__ import annotations

from functools import partial

import openvino as ov
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def first(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


@torch.no_grad()
def traced(network: nn.Module, inputs: list[Tensor], side: int | None = None) -> ov.Model:
    """Converts a PyTorch network.

    Tracing runs the model on the CPU three times, so it gets a small part of the inputs: of images, up to `side`.
    """
    parts = tuple(x[:2, :128] if x.ndim == 3 or not x.is_floating_point() else x[:2] for x in inputs)
    parts = tuple(x[:, :, *[slice(side)] * (x.ndim - 2)] if x.ndim >= 4 else x for x in parts)
    return ov.convert_model(network, example_input=parts, input=[list(x.shape) for x in inputs])


@torch.no_grad()
def converted(network: nn.Module, inputs: list[Tensor], side: int | None = None) -> tuple[ov.Model, Tensor]:
    """The network as a model with static shapes, and the first result that PyTorch gives in f32."""
    for vector in (p for p in network.parameters() if p.ndim == 1):
        vector.add_(torch.randn_like(vector) / 50)  # OpenVINO would drop biases of 0 and gains of 1
    expected = first(network.cuda()(*(x.cuda() for x in inputs))).clone()
    return traced(network.cpu(), inputs, side), expected


def bert_base(layers: int = 12, shape: tuple[int, int] = (8, 512)) -> tuple[nn.Module, list[Tensor]]:
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers), add_pooling_layer=False)
    return FirstOutput(model), [torch.randint(1000, 30000, shape)]


def whisper_base_encoder() -> tuple[nn.Module, list[Tensor]]:
    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(transformers.WhisperConfig(**sizes))
    return FirstOutput(model), [torch.randn(1, 80, 3000)]


def vit_base() -> tuple[nn.Module, list[Tensor]]:
    model = transformers.ViTModel(transformers.ViTConfig(), add_pooling_layer=False)
    return FirstOutput(model), [torch.randn(32, 3, 224, 224)]


def resnet_50() -> tuple[nn.Module, list[Tensor]]:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return FirstOutput(model).to(memory_format=torch.channels_last), [torch.randn(32, 3, 224, 224)]


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_tracing():  # PyTorch keeps its fused kernel; the export gets what diffusers writes
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight
        return functional.rms_norm(x, self.weight.shape, self.weight, 1e-6)


class Projections(nn.Module):
    """Query, key, value and output of one stream, with RMS norms on query and key."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.query_norm, self.key_norm = RMSNorm(width // heads), RMSNorm(width // heads)

    def forward(self, x: Tensor) -> list[Tensor]:
        q, k, v = (f(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        return [self.query_norm(q), self.key_norm(k), v]


def attend(*parts: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return x * (1 + scale) + shift


def normalise(x: Tensor) -> Tensor:
    return functional.layer_norm(x, [x.shape[-1]], eps=1e-6)


class JointBlock(nn.Module):
    """A block of Stable Diffusion 3.5 medium with dual attention: image and text together, then the image alone."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.image_condition, self.text_condition = nn.Linear(width, 9 * width), nn.Linear(width, 6 * width)
        self.image, self.text, self.second = (Projections(width, heads) for _ in range(3))
        self.image_mlp, self.text_mlp = (
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)) for _ in range(2)
        )

    def forward(self, image: Tensor, text: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        i = self.image_condition(functional.silu(condition))[:, None].chunk(9, -1)
        t = self.text_condition(functional.silu(condition))[:, None].chunk(6, -1)
        normed, tokens = normalise(image), image.shape[1]
        streams = zip(self.image(modulate(normed, *i[:2])), self.text(modulate(normalise(text), *t[:2])), strict=True)
        joint = attend(*(torch.cat(pair, 2) for pair in streams))
        image = image + i[2] * self.image.out(joint[:, :tokens])
        image = image + i[8] * self.second.out(attend(*self.second(modulate(normed, *i[6:8]))))
        text = text + t[2] * self.text.out(joint[:, tokens:])
        image = image + i[5] * self.image_mlp(modulate(normalise(image), *i[3:5]))
        return image, text + t[5] * self.text_mlp(modulate(normalise(text), *t[3:5]))


class JointBlocks(nn.ModuleList):
    def forward(self, image: Tensor, text: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        for block in self:
            image, text = block(image, text, condition)
        return image, text


def stable_diffusion_blocks() -> tuple[nn.Module, list[Tensor]]:
    inputs = [torch.randn(2, 4096, 1536), torch.randn(2, 333, 1536), torch.randn(2, 1536)]
    return JointBlocks(JointBlock(1536, 24) for _ in range(4)), inputs


NETWORKS = {
    "BERT-base, 8×512": bert_base,
    "BERT-base, 1×128": partial(bert_base, shape=(1, 128)),
    "Whisper-base encoder": whisper_base_encoder,
    "ViT-base, batch 32": vit_base,
    "ResNet-50, batch 32": resnet_50,
    "SD 3.5 medium, 4 blocks": stable_diffusion_blocks,
}
