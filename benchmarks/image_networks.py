"""The convolutional and diffusion models of the benchmarks, with random weights, and example inputs for them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import diffusers
import torch
import torchvision
import transformers
from diffusers.models.autoencoders.vae import Decoder
from networks import FirstOutput
from torch import Tensor, nn

Network = tuple[nn.Module, list[Tensor]]


class Called(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self._call = model, call

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._call(self.model, *inputs)


def resnet_50(batch: int) -> Network:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return FirstOutput(model), [torch.randn(batch, 3, 224, 224)]


def convnext_tiny() -> Network:
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
    return FirstOutput(transformers.ConvNextForImageClassification(config)), [torch.randn(16, 3, 224, 224)]


@torch.no_grad()
def mobilenet_v3_large(batch: int) -> Network:
    """MobileNetV3, whose norms have the statistics of one batch.

    Untrained, it would shrink its activations to nothing.
    """
    model, images = torchvision.models.mobilenet_v3_large(), torch.randn(32, 3, 224, 224)
    torch.optim.swa_utils.update_bn([images[:8]], model)
    return model, [images[:batch]]


class UNet3D(nn.Module):
    """A level of the 3D U-Net of medical segmentation, with those below it. A deconvolution brings theirs back up."""

    def __init__(self, inputs: int, width: int, *lower: int) -> None:
        super().__init__()
        self.down = self._convolutions(inputs, width)
        self.below = lower and nn.Sequential(
            nn.MaxPool3d(2), UNet3D(width, *lower), nn.ConvTranspose3d(lower[0], width, 2, 2)
        )
        self.up = lower and self._convolutions(2 * width, width)

    @staticmethod
    def _convolutions(inputs: int, width: int) -> nn.Module:
        layers = ((nn.Conv3d(n, width, 3, padding=1), nn.InstanceNorm3d(width, affine=True)) for n in (inputs, width))
        return nn.Sequential(*(layer for pair in layers for layer in (*pair, nn.LeakyReLU())))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.up(torch.cat([x, self.below(x)], 1)) if self.below else x


def unet_3d() -> Network:
    return nn.Sequential(UNet3D(1, 16, 32, 64, 128), nn.Conv3d(16, 3, 1)), [torch.randn(1, 1, 96, 96, 96)]


def vae_decoder(side: int) -> Network:
    """The VAE decoder of Stable Diffusion 3.5."""
    blocks = ("UpDecoderBlock2D",) * 4
    model = Decoder(16, 3, blocks, (128, 256, 512, 512), layers_per_block=2)
    return model, [torch.randn(1, 16, side // 8, side // 8)]


def sdxl_unet(depths: tuple[int, ...] = (1, 2, 10)) -> Network:
    """SDXL's UNet, with a batch of 2, as a step with guidance has."""
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=depths,
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )

    def step(unet: nn.Module, latents: Tensor, time: Tensor, text: Tensor, pooled: Tensor, sizes: Tensor) -> Tensor:
        return unet(latents, time, text, added_cond_kwargs={"text_embeds": pooled, "time_ids": sizes})[0]

    shapes = [(2, 4, 128, 128), (2,), (2, 77, 2048), (2, 1280), (2, 6)]
    return Called(model, step), [*map(torch.randn, shapes)]


def stable_diffusion_medium(layers: int = 24, dual_layers: int = 13) -> Network:
    model = diffusers.SD3Transformer2DModel(
        num_layers=layers,
        num_attention_heads=24,
        caption_projection_dim=1536,
        pos_embed_max_size=384,
        dual_attention_layers=tuple(range(dual_layers)),
        qk_norm="rms_norm",
    )
    shapes = [(2, 16, 128, 128), (2, 333, 4096), (2, 2048), (2,)]
    return Called(model, lambda transformer, *inputs: transformer(*inputs)[0]), [*map(torch.randn, shapes)]


SMALL_NETWORKS: dict[str, Callable[[], Network]] = {
    "ResNet-50, batch 1": partial(resnet_50, 1),
    "MobileNetV3-large, batch 1": partial(mobilenet_v3_large, 1),
    "3D U-Net, 96³": unet_3d,
}
NETWORKS: dict[str, Callable[[], Network]] = {
    "ResNet-50, batch 32": partial(resnet_50, 32),
    "ConvNeXt-T, batch 16": convnext_tiny,
    "MobileNetV3-large, batch 32": partial(mobilenet_v3_large, 32),
    "VAE decoder, 512×512": partial(vae_decoder, 512),
    "VAE decoder, 1024×1024": partial(vae_decoder, 1024),
    "SDXL's UNet, a step at 1024×1024": sdxl_unet,
    "SD 3.5 medium, a step at 1024×1024": stable_diffusion_medium,
}
