"""What a family provides: a reading of the config, and tables of weight names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from vitpack.errors import CheckpointError
from vitpack.spec import Activation, ModelSpec, Size, TransformerSpec, is_integer

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Stored:
    """Where a parameter is on disk, and how it differs from the form that `nn` takes."""

    name: str
    convert: Callable[[Tensor], Tensor] = lambda tensor: tensor
    outside: bool = False  # the name is complete, and takes no prefix


@dataclass(frozen=True)
class Names:
    """One tower's or projector's weights.

    A key of `table` is a parameter's name, or a layer's without `.weight` and `.bias`. On both
    sides, `{}` stands for a block's index.
    """

    prefixes: tuple[str, ...]  # those that checkpoints have used; the keys tell which applies
    table: Mapping[str, str | Stored]
    unused: tuple[str, ...] = ()  # starts of names, after the prefix, that may be left over


@dataclass(frozen=True)
class Architecture:
    spec: ModelSpec
    names: Mapping[str, Names]  # for "image", "text", "projector" and "logits", where they exist
    processor: Config | None = None  # image settings that config.json itself holds


CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
HALVES = (0.5, 0.5, 0.5)
BILINEAR, BICUBIC = 2, 3

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "silu": "silu",
    "swish": "silu",
}


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise CheckpointError(
            f"the activation {name!r} is not implemented; these are: {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def count(config: Config, key: str) -> int:
    value = config[key]
    if not is_integer(value) or value < 1:
        raise CheckpointError(f"the config's {key} must be a positive whole number, not {value!r}")
    return int(value)


def shape_defaults(width: int, depth: int, heads: int, mlp: int, act: str, eps: float) -> Config:
    return {
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "intermediate_size": mlp,
        "hidden_act": act,
        "layer_norm_eps": eps,
    }


def read_transformer(config: Config, **switches: bool) -> TransformerSpec:
    width, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    if width % heads:
        raise CheckpointError(f"the config's {heads} heads do not divide its width of {width}")
    if config.get("num_channels", 3) != 3:
        raise CheckpointError(
            f"only RGB towers are supported, not {config['num_channels']} channels"
        )
    depth, mlp_width = count(config, "num_hidden_layers"), count(config, "intermediate_size")
    act, epsilon = activation(config["hidden_act"]), float(config["layer_norm_eps"])
    return TransformerSpec(width, depth, heads, mlp_width, act, epsilon, **switches)


def sub_config(config: Config, name: str) -> Config:
    """A tower's block. The legacy `_dict` block replaces the plain one, defaults and all."""
    legacy = config.get(f"{name}_dict")
    block: Config = legacy if legacy is not None else config.get(name) or {}
    return block


def class_name(config: Config) -> str:
    return str((config.get("architectures") or [""])[0])


def square(side: int) -> Size:
    return Size(width=side, height=side)


def flatten_kernel(weight: Tensor) -> Tensor:
    """A patch convolution as a linear layer over (row, column, channel)."""
    return weight.permute(0, 2, 3, 1).flatten(1)


def fused_qkv(layer: str, weight: str, bias: str) -> dict[str, Stored]:
    def third(index: int) -> Callable[[Tensor], Tensor]:
        return lambda tensor: tensor.chunk(3)[index]

    return {
        f"{layer}.{part}.{kind}": Stored(name, third(index))
        for index, part in enumerate("qkv")
        for kind, name in (("weight", weight), ("bias", bias))
    }


# CLIP, SigLIP and, but for its attention, BLIP all use these.
ENCODER_BLOCKS = {
    "blocks.{}.attention_norm": "encoder.layers.{}.layer_norm1",
    "blocks.{}.q": "encoder.layers.{}.self_attn.q_proj",
    "blocks.{}.k": "encoder.layers.{}.self_attn.k_proj",
    "blocks.{}.v": "encoder.layers.{}.self_attn.v_proj",
    "blocks.{}.output": "encoder.layers.{}.self_attn.out_proj",
    "blocks.{}.mlp_norm": "encoder.layers.{}.layer_norm2",
    "blocks.{}.up": "encoder.layers.{}.mlp.fc1",
    "blocks.{}.down": "encoder.layers.{}.mlp.fc2",
}
IMAGE_ENCODER: dict[str, str | Stored] = {
    "patch.weight": Stored("embeddings.patch_embedding.weight", flatten_kernel),
    "patch.bias": "embeddings.patch_embedding.bias",
    "positions": "embeddings.position_embedding.weight",
    "final_norm": "post_layernorm",
    **ENCODER_BLOCKS,
}
TEXT_ENCODER: dict[str, str | Stored] = {
    "tokens": "embeddings.token_embedding.weight",
    "positions": "embeddings.position_embedding.weight",
    "final_norm": "final_layer_norm",
    **ENCODER_BLOCKS,
}
IMAGE_PREFIXES = ("vision_model.", "")
TEXT_PREFIXES = ("text_model.", "")
OLD_BUFFERS = ("embeddings.position_ids",)


def dual_encoder(
    image: Architecture, text: Architecture, scoring: Literal["sigmoid", "softmax"]
) -> Architecture:
    spec = replace(image.spec, text=text.spec.text, scoring=scoring)
    logits = Names(("logit_",), {"scale": "scale", "bias": "bias"})
    return Architecture(spec, {**image.names, **text.names, "logits": logits})


def token_id(config: Config, name: str, default: int | None) -> int | None:
    """Configs spell these `image_token_index` or `image_token_id`."""
    spellings = (config.get(f"{name}_index"), config.get(f"{name}_id"))
    return next((int(value) for value in spellings if value is not None), default)
