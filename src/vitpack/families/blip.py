"""The image towers of BLIP and BLIP-2."""

from dataclasses import replace
from typing import Any

from vitpack.families import configs, layouts
from vitpack.families.base import Architecture, Config, Names, Stored
from vitpack.families.configs import count, token_id
from vitpack.families.preprocessing import BICUBIC, CLIP_MEAN, CLIP_STD, square
from vitpack.spec import (
    ClassTokenPooling,
    ImageTowerSpec,
    LearnedPositions,
    ModelSpec,
    PlaceholderSpec,
    Preprocessing,
    Projection,
    Stretch,
)

_DEFAULTS = {
    **configs.shape_defaults(768, 12, 12, 3072, "gelu", 1e-5),
    "image_size": 384,
    "patch_size": 16,
}
_BLIP2_DEFAULTS = {
    **configs.shape_defaults(1408, 39, 16, 6144, "gelu", 1e-6),
    "image_size": 224,
    "patch_size": 14,
}
_QKV = "encoder.layers.{}.self_attn.qkv"
_NAMES: dict[str, str | Stored] = {
    **layouts.IMAGE_ENCODER,
    **layouts.fused_qkv("blocks.{}", f"{_QKV}.weight", f"{_QKV}.bias"),
    "blocks.{}.output": "encoder.layers.{}.self_attn.projection",
    "class_token": "embeddings.class_embedding",
    "positions": "embeddings.position_embedding",
}
_NORMED_TWICE = ClassTokenPooling(norms=2)
_POOLED_BY_Q_FORMER = ("Blip2ForImageTextRetrieval", "Blip2VisionModelWithProjection")


def _tower(
    family: str, config: Config, projection_name: str = "", **differences: Any
) -> Architecture:
    side, patch = count(config, "image_size"), count(config, "patch_size")
    tower = ImageTowerSpec(
        configs.read_transformer(
            config, without_bias=configs.qkv_without_bias(config.get("qkv_bias", True))
        ),
        patch,
        LearnedPositions(side // patch),
        class_token=True,
        pooling=_NORMED_TWICE,
    )
    preprocessing = Preprocessing(Stretch(square(side)), BICUBIC, CLIP_MEAN, CLIP_STD)
    spec = ModelSpec(family, image=replace(tower, **differences), preprocessing=preprocessing)
    table = {**_NAMES, "projection": Stored(projection_name, outside=True)}
    return Architecture(spec, {"image": Names(("vision_model.",), table)})


def _alone(tower: Architecture) -> Architecture:
    """Only then may names lack a prefix: a whole model has other `embeddings.` at its top."""
    return replace(
        tower, names={"image": replace(tower.names["image"], prefixes=layouts.IMAGE_PREFIXES)}
    )


def image_tower(config: Config) -> Architecture:
    return _alone(_tower("BLIP", {**_DEFAULTS, **config}))


def whole_model(config: Config) -> Architecture:
    vision = {**_DEFAULTS, **configs.sub_config(config, "vision_config")}
    match configs.class_name(config):
        case "BlipModel":
            return _tower("BLIP", vision, "visual_projection", projection=Projection(bias=False))
        case "BlipForImageTextRetrieval":
            projection = Projection(bias=True)
            return _tower(
                "BLIP", vision, "vision_proj", pooling=ClassTokenPooling(), projection=projection
            )
    return _tower("BLIP", vision)


def blip2_image_tower(config: Config) -> Architecture:
    return _alone(_tower("BLIP-2", {**_BLIP2_DEFAULTS, **config}))


def blip2_whole_model(config: Config) -> Architecture:
    vision = {**_BLIP2_DEFAULTS, **configs.sub_config(config, "vision_config")}
    pooling = None if configs.class_name(config) in _POOLED_BY_Q_FORMER else _NORMED_TWICE
    tower = _tower("BLIP-2", vision, pooling=pooling)
    queries = count({"num_query_tokens": 32, **config}, "num_query_tokens")
    placeholders = PlaceholderSpec(token_id(config, "image_token", None), queries)
    return replace(tower, spec=replace(tower.spec, placeholders=placeholders))
