"""Small networks of published architectures, with random weights, as optimum-intel exports them."""

import numpy as np
import pytest

_TEXT = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = _TEXT | {"num_key_value_heads": 2, "head_dim": 16}
_WINDOWED = _GROUPED | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = _GROUPED | {"num_experts_per_tok": 2, "num_local_experts": 4}
_SMALL_EXPERTS = _GROUPED | {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 32}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_SHARED_EXPERTS = _SMALL_EXPERTS | {"shared_expert_intermediate_size": 32}
_IMAGE = {key: _TEXT[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")}
_IMAGE |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.1}
_STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2, "image_size": 32}

DECODERS = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "phi3", "granite", "cohere", "olmo"], _GROUPED),
    **dict.fromkeys(["olmo2", "stablelm", "starcoder2", "glm4", "smollm3", "arcee"], _GROUPED),
    **dict.fromkeys(["gemma2", "gemma3_text", "cohere2"], _WINDOWED),
    **dict.fromkeys(["gpt2", "phi", "gpt_neox", "bloom", "falcon", "gpt_bigcode", "persimmon", "biogpt", "mpt"], _TEXT),
    **dict.fromkeys(["mixtral", "granitemoe", "phimoe"], _EXPERTS),
    **dict.fromkeys(["gptj", "codegen"], _TEXT | {"rotary_dim": 8}),
    "opt": _TEXT | {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "xglm": _TEXT | {"ffn_dim": 96},
    "gpt_oss": _EXPERTS | _WINDOWED,
    "qwen2_moe": _SHARED_EXPERTS,
    "qwen3_moe": _SMALL_EXPERTS,
}
HYBRIDS = {
    "qwen3_5_text": _GROUPED | _DELTA,
    **dict.fromkeys(["qwen3_5_moe_text", "qwen3_next"], _SHARED_EXPERTS | _DELTA),
    "granitemoehybrid": _EXPERTS
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32}
    | {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 8},
    "zamba2": _TEXT
    | {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 8, "mamba_d_state": 16, "chunk_size": 8},
    "nemotron_h": {key: value for key, value in _GROUPED.items() if key != "num_hidden_layers"}
    | {"layers_block_type": ["mamba", "attention", "mlp"], "n_groups": 2, "chunk_size": 8}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16},
}
_RELATIVE = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
ENCODERS = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "mpnet", "roformer"], _TEXT),
    "deberta-v2": _TEXT | _RELATIVE,
    **dict.fromkeys(["albert", "electra", "convbert"], _TEXT | {"embedding_size": 64}),
    "distilbert": _TEXT | {"hidden_dim": 96},
}
IMAGE_NETWORKS = {
    **dict.fromkeys(["vit", "beit"], _IMAGE),
    "resnet": _STAGES | {"embedding_size": 16},
    "convnext": _STAGES | {"layer_scale_init_value": 0.5},
    "swin": _STAGES | {"embed_dim": 16, "num_heads": [2, 2], "window_size": 4},
    "poolformer": _STAGES | {"num_encoder_blocks": 2, "patch_sizes": [7, 3], "strides": [4, 2], "padding": [2, 1]},
}
_KINDS = [
    (DECODERS | HYBRIDS, "AutoModelForCausalLM", "text-generation-with-past"),
    (ENCODERS, "AutoModel", "feature-extraction"),
    (IMAGE_NETWORKS, "AutoModelForImageClassification", "image-classification"),
]
NAMES = [*DECODERS, *HYBRIDS, *ENCODERS, *IMAGE_NETWORKS]


def export(name, folder):
    import torch
    import transformers
    from optimum.exporters.openvino import main_export

    sizes, loader, task = next((family[name], loader, task) for family, loader, task in _KINDS if name in family)
    torch.manual_seed(0)
    network = getattr(transformers, loader).from_config(transformers.AutoConfig.for_model(name, **sizes))
    network.save_pretrained(folder / "torch")
    main_export(str(folder / "torch"), folder, task=task, library_name="transformers")


def exported(request, name):
    """The architecture's folder, which pytest's cache keeps."""
    folder = request.config.cache.mkdir("architectures") / name
    if not (folder / "openvino_model.bin").exists():
        try:
            export(name, folder)
        except ValueError as error:
            if "requires `transformers" not in str(error):
                raise
            pytest.skip(str(error))  # run once with that version, and the cache serves any other
    return folder


def calls(model, name=""):
    """A prompt, a token, and a token after the beams have swapped; or else two batches.

    Zamba2's mask covers only the new tokens.
    """
    rng, names = np.random.default_rng(0), [port.any_name for port in model.inputs]
    if names == ["pixel_values"]:
        return [{"pixel_values": rng.standard_normal((rows, 3, 32, 32), np.float32)} for rows in (2, 1)]
    spans = [(0, 11), (11, 12), (12, 13)] if model.get_sinks() else [(0, 11), (0, 6)]
    given = [
        {
            "input_ids": rng.integers(5, 200, (2, end - start)),
            "attention_mask": np.ones((2, end - start * (name == "zamba2")), np.int64),
            "token_type_ids": np.zeros((2, end), np.int64),
            "position_ids": np.tile(np.arange(start, end), (2, 1)),
            "beam_idx": np.array([1, 0] if start == 12 else [0, 1], np.int32),
        }
        for start, end in spans
    ]
    return [{key: each[key] for key in names} for each in given]
