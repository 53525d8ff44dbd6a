"""Gemma 4's image tower: in its VLMs, and in front of EmbeddingGemma 2's text stack."""

import math
from collections.abc import Callable
from dataclasses import replace

from vitpack.arrays.dtypes import HostArray
from vitpack.errors import CheckpointError
from vitpack.families import configs, layouts
from vitpack.families.base import Architecture, Config, Names, Stored, Table
from vitpack.families.configs import count, token_id
from vitpack.families.preprocessing import BICUBIC
from vitpack.spec import (
    AveragePool,
    ClipPrompt,
    Heads,
    ImageTowerSpec,
    LayerKind,
    Linear,
    ModelSpec,
    Normalize,
    PlaceholderSpec,
    Preprocessing,
    Projection,
    ProjectorSpec,
    Standardize,
    TextTowerSpec,
    TokenBudget,
    TokenPooling,
    TransformerSpec,
    VideoSpec,
)

_SHARED_DEFAULTS = {"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6}
_IMAGE_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
}
_TEXT_DEFAULTS = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
}
_THETAS = {"sliding_attention": 1e4, "full_attention": 1e6}
_TRAINED_LENGTH = 8192  # its config allows more
_TRAINED_DIMENSIONS = (128, 256, 512)
_MARKERS = {"image_token": 258880, "audio_token": 258881, "video_token": 258884}

_NORMS = {
    "attention_norm": "input_layernorm",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_LINEAR_PARTS = {
    "weight": "linear.weight",
    **{f"least_{side}": f"{side}_min" for side in ("input", "output")},
    **{f"most_{side}": f"{side}_max" for side in ("input", "output")},
}
_TEXT_NAMES: Table = {
    "tokens": "embed_tokens.weight",
    "layer_inputs": "ple.per_layer_model_projection",
    "layer_input_norm": "ple.per_layer_projection_norm",
    "final_norm": "norm",
    "projection": "embedding_projection",
    **layouts.blocks(
        "layers",
        **_NORMS,
        **layouts.DECODER_LINEARS,
        input_gate="ple_block.per_layer_input_gate",
        input_down="ple_block.per_layer_projection",
        input_output_norm="ple_block.post_per_layer_input_norm",
        stream_scale="layer_scalar",
    ),
}
_CLIP_PROMPT = ClipPrompt(marker="<|video|>", slot="<|video|>", moment="<|image>{slots}<image|>")


def _under(name: str) -> tuple[str, str]:
    return name, f"model.{name}"


def _pairs_across_halves(head_dim: int) -> Callable[[HostArray], HostArray]:
    """Gemma turns pairs within each half of a head, x first. Ours span the halves, y first."""

    def reorder(weight: HostArray) -> HostArray:
        quarters = weight.reshape(-1, 4, head_dim // 4, *weight.shape[1:])
        return quarters[:, [2, 0, 3, 1]].reshape(weight.shape)

    return reorder


def _image_names(head_dim: int) -> Table:
    linears = {
        f"{ours}.{part}": f"{theirs}.{stored}"
        for ours, theirs in layouts.DECODER_LINEARS.items()
        for part, stored in _LINEAR_PARTS.items()
    }
    reorder = _pairs_across_halves(head_dim)
    turned = {f"{part}.weight": linears[f"{part}.weight"] for part in "qk"}
    turned |= {f"{part}_norm.weight": f"self_attn.{part}_norm.weight" for part in "qk"}
    norms = {ours: theirs for ours, theirs in _NORMS.items() if f"{ours}.weight" not in turned}
    return {
        "patch": "patch_embedder.input_proj",
        "positions": "patch_embedder.position_embedding_table",
        **layouts.blocks("encoder.layers", **norms, **linears),
        **{
            f"blocks.{{}}.{ours}": Stored(f"encoder.layers.{{}}.{theirs}", reorder)
            for ours, theirs in turned.items()
        },
    }


def _transformer(config: Config, heads: tuple[Heads, ...]) -> TransformerSpec:
    shape = configs.gated_rms_transformer(config, heads, config["hidden_activation"])
    return replace(shape, head_norms=("q", "k", "v"), attention_scale=1, branch_norms=True)


def vlm(config: Config, keep_16bit: LayerKind = "attention") -> Architecture:
    """Its scores are not scaled down, so attention magnifies the rounding of 8 bits."""
    if config.get("vision_config") is None:
        raise CheckpointError("this Gemma 4 checkpoint has no image tower")
    vision = {**_SHARED_DEFAULTS, **_IMAGE_DEFAULTS, **config["vision_config"]}
    depth = count(vision, "num_hidden_layers")
    shape = _transformer(vision, (configs.grouped_heads(vision),) * depth)
    patch, pooled = count(vision, "patch_size", 16), count(vision, "pooling_kernel_size", 3)
    clipped = bool(vision.get("use_clipped_linears"))
    tower = ImageTowerSpec(
        replace(shape, clipped=clipped, keep_16bit=(keep_16bit,)),
        patch,
        None,
        configs.rotary(vision, shape, 100),
        axis_positions=count(vision, "position_embedding_size", 10240),
        centres_pixels=True,
        patch_bias=False,
        final_norm=None,
    )
    steps = (
        AveragePool(pooled),
        Standardize(math.sqrt(shape.width), "standard" if vision.get("standardize") else None),
        Normalize(None, shape.epsilon, rms=True),
        Linear("linears.0", bias=False),
    )
    begin, end = token_id(config, "boi_token", 255999), token_id(config, "eoi_token", 258882)
    assert begin is not None and end is not None
    image_token = token_id(config, "image_token", _MARKERS["image_token"])
    spec = ModelSpec(
        "Gemma 4",
        image=tower,
        preprocessing=Preprocessing(TokenBudget(280, patch * pooled), BICUBIC, (0,) * 3, (1,) * 3),
        projector=ProjectorSpec((-1,), steps),
        placeholders=PlaceholderSpec(image_token, frame=(begin, end)),
        fits_float16=False,
    )
    standard = {
        f"standard.{part}": tuple(
            Stored(name, outside=True) for name in _under(f"vision_tower.std_{part}")
        )
        for part in ("bias", "scale")
    }
    names = {
        "image": Names(_under("vision_tower."), _image_names(shape.head_dim), ("std_",)),
        "projector": Names(
            _under("embed_vision."), {"linears.0": "embedding_projection", **standard}
        ),
    }
    return Architecture(spec, names)


def _text_heads(text: Config) -> tuple[Heads, ...]:
    depth, every = count(text, "num_hidden_layers"), count(text, "sliding_window_pattern", 6)
    usual = ["sliding_attention" if (n + 1) % every else "full_attention" for n in range(depth)]
    kinds = [*(text.get("layer_types") or usual)[: depth - 1], "full_attention"]
    wide = {
        "head_dim": text.get("global_head_dim", 512),
        "num_key_value_heads": text.get("num_global_key_value_heads", 1),
    }
    own = {n: wide for n, kind in enumerate(kinds) if kind == "full_attention"}
    if "per_layer_config" in text:
        own = {int(n): changes for n, changes in (text["per_layer_config"] or {}).items()}
    if others := sorted({key for changes in own.values() for key in changes} - {*wide}):
        raise CheckpointError(f"a {others[0]} that differs by block is not implemented")
    heads = []
    for block, kind in enumerate(kinds):
        rope = (text.get("rope_parameters") or {}).get(kind) or {}
        if (form := rope.get("rope_type", "default")) != "default":
            raise CheckpointError(f"rotary positions of type {form!r} are not implemented")
        window = count(text, "sliding_window", 512) if kind == "sliding_attention" else 0
        theta = float(rope.get("rope_theta") or _THETAS[kind])
        heads.append(configs.grouped_heads({**text, **own.get(block, {})}, window, theta))
    return tuple(heads)


def embedding_gemma2(config: Config) -> Architecture:
    text = {**_SHARED_DEFAULTS, **_TEXT_DEFAULTS, **configs.sub_config(config, "text_config")}
    shape = _transformer(text, _text_heads(text))
    shape = replace(
        shape,
        without_bias=("mlp",) if text.get("attention_bias") else shape.without_bias,
        layer_input_width=count(text, "hidden_size_per_layer_input", 512),
    )
    markers = (token_id(config, name, usual) for name, usual in _MARKERS.items())
    tower = TextTowerSpec(
        shape,
        count(text, "vocab_size", 262144),
        min(_TRAINED_LENGTH, count(text, "max_position_embeddings", _TRAINED_LENGTH)),
        causal=False,
        pooling=TokenPooling(("mean",)),
        end_token=None,
        projection=Projection(bias=False),
        tokenizer="gemma",
        token_scale=math.sqrt(shape.width),
        markers=tuple(marker for marker in markers if marker is not None),
        blank_token=text.get("pad_token_id") or 0,
    )
    full = count(text, "embedding_dim", 768)
    spec = ModelSpec("EmbeddingGemma 2", fits_float16=False)
    names = {"text": Names(_under("language_model."), _TEXT_NAMES)}
    if config.get("vision_config") is not None:
        # These weights need 16 bits only after attention. All in 8 bits, a sparse page nears 0.995.
        images = vlm(config, "output")
        pixels, names = images.spec.preprocessing, {**images.names, **names}
        assert pixels and isinstance(pixels.resize, TokenBudget)
        frames = replace(pixels, resize=replace(pixels.resize, tokens=70))
        spec = replace(
            images.spec,
            family=spec.family,
            video=VideoSpec("at_rate", _CLIP_PROMPT, frames, fps=1, most_frames=32),
            is_joint=True,
            scoring="cosine",
        )
    shorter = tuple(length for length in _TRAINED_DIMENSIONS if length < full)
    return Architecture(replace(spec, text=tower, shorter_dimensions=shorter), names)
