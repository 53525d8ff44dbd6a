"""The zoo's CLIP and SigLIP, renamed into open_clip's layout."""

import json
import re

import torch
from safetensors.torch import save_file

_TEXT = {"width": 96, "heads": 4, "layers": 2, "mlp_ratio": 1.36}
_SHAPE = {"patch_size": 14, "mlp_ratio": 1.39}
_OWN_BLOCKS = {
    "encoder.layers": "transformer.resblocks",
    "layer_norm([12])": r"ln_\1",
    "self_attn.qkv_proj.": "attn.in_proj_",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "embeddings.position_embedding.weight": "positional_embedding",
    r"embeddings\.": "",
    "final_layer_norm": "ln_final",
}
_OWN_VIT = {
    **_OWN_BLOCKS,
    "vision_model": "visual",
    "patch_embedding": "conv1",
    "pre_layrnorm": "ln_pre",
    "post_layernorm": "ln_post",
    "visual_projection.weight": "visual.proj",
}
_TRUNK = {
    "vision_model": "visual.trunk",
    "encoder.layers": "blocks",
    "post_layernorm|layer_?norm": "norm",
    "self_attn.qkv_proj": "attn.qkv",
    "self_attn": "attn",
    "head.attention|head": "attn_pool",
    "out_proj": "proj",
    "probe": "latent",
    "embeddings.patch_embedding": "patch_embed.proj",
    "embeddings.position_embedding.weight": "pos_embed",
}


def _renamed(saved, image_rules, text_rules):
    weights, renamed = dict(saved.model.state_dict()), {}
    for name in [name for name in weights if "q_proj" in name]:
        parts = [weights.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[name.replace("q_proj", "qkv_proj")] = torch.cat(parts)
    for name, tensor in weights.items():
        tensor = tensor.T.contiguous() if name.endswith("_projection.weight") else tensor
        for pattern, new in (image_rules if name.startswith("vis") else text_rules).items():
            name = re.sub(pattern, new, name)
        renamed[name] = tensor
    return renamed


def _clip(saved):
    rules = {**_OWN_BLOCKS, r"text_model\.": "", "text_projection.weight": "text_projection"}
    model = {
        "embed_dim": 40,
        "quick_gelu": True,
        "vision_cfg": {**_SHAPE, "image_size": 59, "width": 144, "head_width": 72, "layers": 3},
        "text_cfg": {**_TEXT, "vocab_size": len(saved.tokenizer)},
    }
    return {"model_cfg": model}, _renamed(saved, _OWN_VIT, rules)


def siglip_weights(saved):
    weights = _renamed(
        saved, _TRUNK, {**_OWN_BLOCKS, "text_model": "text", "head": "text_projection"}
    )
    head = "visual.trunk.attn_pool"
    for kind in ("weight", "bias"):
        fused = weights.pop(f"{head}.in_proj_{kind}")
        q, kv = fused.tensor_split([len(fused) // 3])
        weights |= {f"{head}.q.{kind}": q.clone(), f"{head}.kv.{kind}": kv.clone()}
    return weights | {"visual.trunk.pos_embed": weights["visual.trunk.pos_embed"][None]}


def _siglip(saved):
    vision = {
        "image_size": 59,
        "timm_model_name": "vit_so400m_patch16_siglip_256",
        "timm_model_kwargs": {
            **_SHAPE,
            "img_size": 59,
            "embed_dim": 144,
            "num_heads": 2,
            "depth": 3,
        },
        "timm_pool": "map",
        "timm_proj": "none",
    }
    text = {
        **_TEXT,
        "vocab_size": 400,
        "context_length": 48,
        "hf_tokenizer_name": "not/fetched",
        "tokenizer_kwargs": {"clean": "canonicalize"},
        "no_causal_mask": True,
        "proj_bias": True,
        "pool_type": "last",
        "norm_kwargs": {"eps": 1e-6},
        "act_kwargs": {"approximate": "tanh"},
    }
    model = {"embed_dim": 144, "init_logit_bias": -10, "vision_cfg": vision, "text_cfg": text}
    preprocessing = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
    return {"model_cfg": model, "preprocess_cfg": preprocessing}, siglip_weights(saved)


def in_open_clip_layout(saved, target, **changes):
    """Each of `changes` updates the section of the config that it names."""
    config, weights = {"clip": _clip, "siglip": _siglip}[saved.model.config.model_type](saved)
    sections = {
        "preprocess_cfg": config.setdefault("preprocess_cfg", {}),
        **config,
        **config["model_cfg"],
    }
    for name, values in changes.items():
        sections[name].update(values)
    saved.tokenizer.save_pretrained(target)
    (target / "open_clip_config.json").write_text(json.dumps(config))
    save_file(weights, target / "open_clip_model.safetensors")
    return target
