"""Small models of many kinds, with random weights. Each gives a module, its inputs, and the axes that are dynamic."""

import numpy as np
import openvino as ov
import pytest

from support.models import normal

ZOO = {}
IMAGE, TOKENS = (0, 2, 3), (0, 1)


def _model(build):
    ZOO[build.__name__] = build
    return build


def _tokens(rows=2, length=11):
    return np.random.default_rng(0).integers(3, 90, (rows, length))


def _transformers(name, **settings):
    """`name` is that of the model's class."""
    kind = getattr(pytest.importorskip("transformers"), name)
    return kind(kind.config_class(**settings))


def _diffusers(name, **settings):
    return getattr(pytest.importorskip("diffusers"), name)(**settings)


def _timm(name, **settings):
    return pytest.importorskip("timm").create_model(name, num_classes=10, **settings)


_ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


@_model
def clip_text():
    network = _transformers("CLIPTextModelWithProjection", vocab_size=99, eos_token_id=2, projection_dim=24, **_ENCODER)
    return network, {"input_ids": (_tokens(), TOKENS)}


@_model
def big_clip_text():
    settings = {"vocab_size": 99, "eos_token_id": 50, "hidden_act": "gelu", "output_hidden_states": True}
    return _transformers("CLIPTextModelWithProjection", **settings, **_ENCODER), {"input_ids": (_tokens(), TOKENS)}


@_model
def t5_encoder():
    sizes = {"vocab_size": 99, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    return _transformers("T5EncoderModel", feed_forward_proj="gated-gelu", **sizes), {"input_ids": (_tokens(), TOKENS)}


@_model
def sd3_transformer():
    network = _diffusers(
        "SD3Transformer2DModel", sample_size=16, in_channels=4, out_channels=4, num_layers=2, pooled_projection_dim=16,
        pos_embed_max_size=24, dual_attention_layers=(0,), qk_norm="rms_norm", attention_head_dim=16,
        num_attention_heads=4, joint_attention_dim=32, caption_projection_dim=64,
    )  # fmt: skip
    return network, {
        "hidden_states": (normal(2, 4, 16, 12), IMAGE),
        "encoder_hidden_states": (normal(2, 7, 32), TOKENS),
        "pooled_projections": (normal(2, 16), [0]),
        "timestep": (np.float32([3, 700]), [0]),
    }


def _vae():
    return _diffusers(
        "AutoencoderKL", block_out_channels=(32, 512), latent_channels=4, layers_per_block=1, norm_num_groups=8,
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2,
    )  # fmt: skip


@_model
def vae_decoder():
    return _vae().decoder, {"sample": (normal(1, 4, 6, 5), IMAGE)}


@_model
def vae_encoder():
    return _vae().encoder, {"sample": (normal(1, 3, 12, 10), IMAGE)}


@_model
def sdxl_unet():
    network = _diffusers(
        "UNet2DConditionModel", block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=32,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(2, 4), use_linear_projection=True, addition_embed_type="text_time", norm_num_groups=8,
        addition_time_embed_dim=8, projection_class_embeddings_input_dim=64,
    )  # fmt: skip
    forward = network.forward
    network.forward = lambda sample, timestep, text, text_embeds, time_ids: forward(
        sample, timestep, text, added_cond_kwargs={"text_embeds": text_embeds, "time_ids": time_ids}
    )
    return network, {
        "sample": (normal(2, 4, 12, 8), IMAGE),
        "timestep": (np.float32([3, 700]), [0]),
        "text": (normal(2, 7, 32), TOKENS),
        "text_embeds": (normal(2, 16), [0]),
        "time_ids": (normal(2, 6), [0]),
    }


@_model
def flux():
    network = _diffusers(
        "FluxTransformer2DModel", in_channels=8, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=32, pooled_projection_dim=16, axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    return network, {
        "hidden_states": (normal(2, 12, 8), TOKENS),
        "encoder_hidden_states": (normal(2, 7, 32), TOKENS),
        "pooled_projections": (normal(2, 16), [0]),
        "timestep": (np.float32([0.1, 0.7]), [0]),
        "img_ids": (np.float32(_tokens(12, 3)), [0]),
        "txt_ids": (np.zeros((7, 3), np.float32), [0]),
    }


def _pixels(height=64, width=64, dynamic=IMAGE, name="pixel_values"):
    return {name: (normal(2, 3, height, width), dynamic)}


_RESNET = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 2]}


@_model
def resnet():
    return _transformers("ResNetForImageClassification", **_RESNET), _pixels()


@_model
def mobilenet_v3():
    return _timm("mobilenetv3_small_050"), _pixels(name="x")


@_model
def convnext():
    return _transformers(
        "ConvNextForImageClassification", num_stages=2, hidden_sizes=[16, 32], depths=[1, 1]
    ), _pixels()


@_model
def swin():
    sizes = {"image_size": 64, "embed_dim": 16, "depths": [2, 2], "num_heads": [1, 2], "window_size": 3}
    return _transformers("SwinForImageClassification", **sizes), _pixels()


@_model
def detr():
    backbone = pytest.importorskip("transformers").ResNetConfig(out_indices=[2], **_RESNET)
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 32))}
    network = _transformers("DetrForObjectDetection", backbone_config=backbone, d_model=64, num_queries=5, **sizes)
    return network, _pixels(48, 64)


@_model
def sam():
    vision = {"image_size": 64, "patch_size": 8, "window_size": 3, "global_attn_indexes": [1], "output_channels": 32}
    network = _transformers(
        "SamModel",
        vision_config=_ENCODER | vision | {"num_pos_feats": 16, "mlp_dim": 64, "initializer_range": 0.1},
        prompt_encoder_config={"hidden_size": 32, "image_size": 64, "patch_size": 8},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 64, "num_attention_heads": 2, "iou_head_hidden_dim": 16},
    )
    points = np.float32(_tokens(2, 8).reshape(2, 2, 2, 2) % 64)
    return network, _pixels(dynamic=[0]) | {
        "input_points": (points, (0, 1, 2)),
        "input_labels": (_tokens(2, 4).reshape(2, 2, 2) % 3 - 1, (0, 1, 2)),
    }


@_model
def detector():
    """Like YOLO: split blocks, a pooling pyramid, upsampling, and boxes from distributions over anchors."""
    torch = pytest.importorskip("torch")
    nn = torch.nn

    def unit(given, made, size=3, stride=1):
        return nn.Sequential(nn.Conv2d(given, made, size, stride, size // 2), nn.BatchNorm2d(made), nn.SiLU())

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.bottleneck, self.join = (
                nn.Sequential(unit(3, 8, 3, 2), unit(8, 16, 3, 2)),
                unit(8, 8),
                unit(24, 16, 1),
            )
            self.down, self.pyramid = unit(16, 16, 3, 2), unit(48, 16, 1)
            self.heads = nn.ModuleList([nn.Conv2d(32, 19, 1), nn.Conv2d(16, 19, 1)])

        def forward(self, x):
            parts = self.stem(x).chunk(2, 1)
            fine = self.join(torch.cat([*parts, parts[1] + self.bottleneck(parts[1])], 1))
            levels = [self.down(fine)]
            for _ in range(2):
                levels.append(nn.functional.max_pool2d(levels[-1], 5, 1, 2))
            coarse = self.pyramid(torch.cat(levels, 1))
            maps = [torch.cat([nn.functional.interpolate(coarse, scale_factor=2.0), fine], 1), coarse]
            found = torch.cat([head(y).flatten(2) for head, y in zip(self.heads, maps, strict=True)], 2)
            grids = [torch.meshgrid(*(torch.arange(n) + 0.5 for n in y.shape[2:]), indexing="ij") for y in maps]
            anchors = torch.cat([torch.stack(grid, 0).flatten(1) for grid in grids], 1)
            sides = (found[:, :16].unflatten(1, (4, 4)).softmax(2) * torch.arange(4.0)[:, None]).sum(2)
            return torch.cat([anchors - sides[:, :2], anchors + sides[:, 2:], found[:, 16:].sigmoid()], 1)

    return Detector(), _pixels(32, 48, name="x")


# Relatives of those


@_model
def efficientnet():
    return _timm("tf_efficientnet_b0"), _pixels(name="x")


@_model
def segformer():
    sizes = {"hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4, "num_attention_heads": [1] * 4}
    return _transformers("SegformerForSemanticSegmentation", decoder_hidden_size=16, **sizes), _pixels()


@_model
def depth_anything():
    backbone = pytest.importorskip("transformers").Dinov2Config(
        image_size=42, out_indices=[1, 2, 3, 4], reshape_hidden_states=False, **_ENCODER | {"num_hidden_layers": 4}
    )
    sizes = {
        "reassemble_hidden_size": 32,
        "neck_hidden_sizes": [8] * 4,
        "fusion_hidden_size": 16,
        "head_hidden_size": 8,
    }
    return _transformers("DepthAnythingForDepthEstimation", backbone_config=backbone, **sizes), _pixels(56, 70)


@_model
def siglip_vision():
    return _transformers("SiglipVisionModel", image_size=32, patch_size=8, **_ENCODER), _pixels(32, 32, dynamic=[0])


def exported(name):
    """The model with dynamic shapes, and inputs for it."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    network, inputs = ZOO[name]()

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network.eval()

        def forward(self, *given):
            results = self.network(**dict(zip(inputs, given, strict=True)))
            return tuple(x for x in torch.utils._pytree.tree_leaves(results) if x is not None)

    arrays = [array for array, _ in inputs.values()]
    shapes = [[-1 if n in axes else size for n, size in enumerate(array.shape)] for array, axes in inputs.values()]
    with torch.no_grad():
        for vector in (p for p in network.parameters() if p.ndim == 1):
            vector.add_(torch.randn_like(vector) / 10)  # OpenVINO would drop biases of 0 and gains of 1
        return ov.convert_model(Flat(), example_input=tuple(map(torch.from_numpy, arrays)), input=shapes), arrays
