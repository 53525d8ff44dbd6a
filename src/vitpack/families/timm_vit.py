"""timm's own layout, for its VisionTransformer. The architecture's name stands for its settings."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from vitpack.arrays.dtypes import HostArray, as_float32
from vitpack.errors import CheckpointError
from vitpack.families import configs, dino, layouts, siglip, timm
from vitpack.families.base import (
    Architecture,
    Config,
    Names,
    Stored,
    Table,
    Weights,
    image_encoder,
    with_classifier,
)
from vitpack.families.preprocessing import (
    BICUBIC,
    BILINEAR,
    IMAGENET_MEAN,
    IMAGENET_STD,
    LANCZOS,
    channels,
    square,
)
from vitpack.spec import (
    AttentionPooling,
    ClassTokenPooling,
    ImageTowerSpec,
    LayerKind,
    LearnedPositions,
    MeanPooling,
    Pooling,
    Preprocessing,
    ResizeShortestEdge,
    Stretch,
)

_NAME = re.compile(r"(vit|deit3?)_([a-z]+)_patch(\d+)(?:_(\w+?))??(?:_(\d+))?")
_SIZES = {
    "tiny": timm.Trunk(192, 12, 3),
    "small": timm.Trunk(384, 12, 6),
    "medium": timm.Trunk(512, 12, 8),
    "base": timm.Trunk(768, 12, 12),
    "large": timm.Trunk(1024, 24, 16),
    "huge": timm.Trunk(1280, 32, 16),
    "giant": timm.Trunk(1408, 40, 16, 48 / 11),
    "gigantic": timm.Trunk(1664, 48, 16, 64 / 13),
}
_DEFAULTS = {  # the arguments of timm's class that are implemented
    **dict.fromkeys(["class_token", "qkv_bias"], True),
    **dict.fromkeys(["no_embed_class", "pre_norm", "dynamic_img_size"], False),
    **dict.fromkeys(["init_values", "fc_norm", "act_layer", "img_size", "num_classes"]),
    **dict.fromkeys(["embed_dim", "depth", "num_heads", "mlp_ratio", "patch_size"]),
    "global_pool": "token",
    "reg_tokens": 0,
    "in_chans": 3,
}
_FOR_TRAINING = re.compile(r"(\w+_)?drop_(path_)?rate|weight_init|fix_init")
_CLIP, _SCALED = {"pre_norm": True, "epsilon": 1e-5}, {"init_values": 1e-5}
_KINDS: dict[tuple[str, str | None], Config] = {
    ("vit", None): {},
    ("deit", None): {},
    ("deit3", None): {**_SCALED, "no_embed_class": True},
    ("vit", "clip"): _CLIP,
    ("vit", "clip_quickgelu"): {**_CLIP, "act_layer": "quick_gelu"},
    ("vit", "dinov2"): _SCALED,
    ("vit", "reg4_dinov2"): {**_SCALED, "reg_tokens": 4, "no_embed_class": True},
}
_GIANT_DINO = {**vars(timm.Trunk(1536, 40, 24, 2.66667 * 2)), "act_layer": "silu", "gated": True}
_FILTERS = {"bilinear": BILINEAR, "bicubic": BICUBIC, "lanczos": LANCZOS}


def describes(config: Config) -> bool:
    """transformers adds its own model type when it saves one."""
    return "architecture" in config and config.get("model_type", "timm_wrapper") == "timm_wrapper"


def with_stored_pooling(config: Config, weights: Weights) -> Config:
    """timm writes `global_pool` beside `model_args`, and never reads it.

    It counts only where the weights have its layer, and so fit no other reading of the config.
    """
    noted, own = config.get("global_pool"), _settings(config)
    given = config.get("model_args") or {}
    if noted == own["global_pool"] or "global_pool" in given:
        return config
    layers = {"map": "attn_pool.latent"}
    if own["fc_norm"] is None:
        layers["avg"] = "fc_norm.weight"
    if (layer := layers.get(str(noted))) and any(name.endswith(layer) for name in weights.names()):
        return {**config, "model_args": {**given, "global_pool": noted}}
    return config


def _keep_16bit(own: Config) -> tuple[LayerKind, ...]:
    """As for the family whose towers have this form."""
    if own["init_values"]:
        return dino.KEEP_16BIT
    return () if own["class_token"] else siglip.KEEP_16BIT


def image_tower(config: Config) -> Architecture:
    data = config.get("pretrained_cfg", config)  # the oldest configs are flat
    own = _settings(config)
    side = _side(data.get("input_size") or [3, 224, 224])
    if own["img_size"] and not own["dynamic_img_size"]:  # input_size may still be its base's
        side = configs.side(own, "img_size")
    trained = own["img_size"] or (side if data.get("fixed_input_size", True) else own["usual_side"])
    patch, gated = configs.side(own, "patch_size"), bool(own.get("gated"))
    width, depth, heads = (configs.count(own, key) for key in ("embed_dim", "depth", "num_heads"))
    activation = {None: "gelu", "gelu_tanh": "gelu_pytorch_tanh"}.get(
        own["act_layer"], own["act_layer"]
    )
    mlp_width, epsilon = int(width * own["mlp_ratio"]) // (1 + gated), own.get("epsilon", 1e-6)
    shape = configs.read_transformer(
        {
            **configs.shape_defaults(width, depth, heads, mlp_width, activation, epsilon),
            "num_channels": own["in_chans"],
        },
        gated=gated,
        without_bias=configs.qkv_without_bias(own["qkv_bias"]),
        layer_scale=bool(own["init_values"]),
        keep_16bit=_keep_16bit(own),
    )
    norm_last = own["global_pool"] == "avg" if own["fc_norm"] is None else bool(own["fc_norm"])
    grid = configs.side({"img_size": trained}, "img_size") // patch
    tower = ImageTowerSpec(
        shape,
        patch,
        LearnedPositions(grid, "antialiased bicubic", any_grid=bool(own["dynamic_img_size"])),
        patch_bias=not own["pre_norm"],
        class_token=bool(own["class_token"]),
        registers=int(own["reg_tokens"]),
        first_norm=bool(own["pre_norm"]),
        final_norm="pooled" if norm_last else "tokens",
        pooling=_pooling(own["global_pool"], norm_last),
    )
    if own["global_pool"] == "map" and tower.prefix:
        raise CheckpointError("timm's global_pool='map' is implemented only without a class token")
    names = Names(("", "timm_model."), _table(own, norm_last), ("head.",))
    model = image_encoder("timm ViT", tower, _preprocessing(data, side), names)
    model = replace(model, processor={})
    noted = config.get("global_pool") or own["global_pool"]
    if noted != own["global_pool"] and "global_pool" not in (config.get("model_args") or {}):
        model = replace(model, aspects={"pooling": own["global_pool"]})  # some stores took `noted`
    classes = config.get("num_classes", data.get("num_classes", 0))
    return with_classifier(model, {**data, **config}, None, "head") if classes else model


def _settings(config: Config) -> dict[str, Any]:
    given = config.get("model_args") or {}
    for key, value in given.items():
        if key not in _DEFAULTS and not _FOR_TRAINING.fullmatch(key):
            raise CheckpointError(f"{key}={value!r} in timm's model_args is not implemented")
    return {**_DEFAULTS, **_named_settings(config["architecture"]), **given}


def _named_settings(architecture: str) -> Config:
    name = architecture.partition(".")[0]  # a tag may follow
    if known := timm.SIGLIP.get(name.replace("_gap_", "_")):
        trunk, patch, activation = known
        pooling = (
            {"global_pool": "avg", "fc_norm": False} if "_gap_" in name else {"global_pool": "map"}
        )
        own = {"patch_size": patch, "act_layer": activation, "class_token": False}
        return {**vars(trunk), **own, **pooling, "usual_side": int(name.rpartition("_")[2])}
    found = _NAME.fullmatch(name)
    if not (found and found[2] in _SIZES and (found[1], found[4]) in _KINDS):
        raise CheckpointError(
            f"timm's architecture {name} is not implemented; these are: plain ViT, DeiT and "
            "DeiT III, and its CLIP, DINOv2 and SigLIP towers"
        )
    is_dino = "dinov2" in name
    shape = _GIANT_DINO if is_dino and found[2] == "giant" else vars(_SIZES[found[2]])
    sides = {"patch_size": int(found[3]), "usual_side": int(found[5] or (518 if is_dino else 224))}
    return {**shape, **_KINDS[found[1], found[4]], **sides}


def _side(input_size: list[int]) -> int:
    if input_size[1] != input_size[2]:
        raise CheckpointError(
            f"timm's input_size {input_size} is not square, which is not implemented"
        )
    return configs.count({"input_size": input_size[1]}, "input_size")


def _pooling(kind: str, norm_last: bool) -> Pooling:
    if kind not in ("token", "avg", "map") or (kind == "map" and norm_last):
        raise CheckpointError(f"timm's global_pool={kind!r} is not implemented for this model")
    if kind == "avg":
        return MeanPooling(norm_last)
    return ClassTokenPooling() if kind == "token" else AttentionPooling()


def _table(own: Config, norm_last: bool) -> Table:
    table = timm.names_under("") | {"final_norm": "fc_norm" if norm_last else "norm"}
    if own["reg_tokens"] and not own["no_embed_class"]:
        raise CheckpointError("timm's reg_tokens are implemented only with no_embed_class")
    if own["class_token"] and own["no_embed_class"]:
        table["positions"] = Stored("pos_embed", _with_blank_row)
    if own.get("gated"):
        both = "blocks.{}.mlp.fc1"
        table |= layouts.fused(["blocks.{}.gate", "blocks.{}.up"], f"{both}.weight", f"{both}.bias")
    return table


def _with_blank_row(table: HostArray) -> HostArray:
    """For a class token that has no position."""
    return np.pad(as_float32(table)[0], ((1, 0), (0, 0)))


def _preprocessing(data: Config, side: int) -> Preprocessing:
    mode, resample = data.get("crop_mode") or "center", data.get("interpolation") or "bicubic"
    if mode not in ("center", "squash") or resample not in _FILTERS:
        raise CheckpointError(f"timm's crop_mode={mode!r} with {resample!r} is not implemented")
    scaled = square(math.floor(side / (data.get("crop_pct") or 0.875)))
    return Preprocessing(
        Stretch(scaled) if mode == "squash" else ResizeShortestEdge(scaled),
        _FILTERS[resample],
        channels(data.get("mean"), IMAGENET_MEAN),
        channels(data.get("std"), IMAGENET_STD),
        crop=square(side),
        crop_to_even=True,
    )
