"""SigLIP, fixed-size SigLIP 2 (whose model type is also `siglip`) and SigLIP 2 NaFlex."""

import math
from dataclasses import replace

from vitpack.families import configs, layouts
from vitpack.families.base import (
    Architecture,
    Config,
    Names,
    Stored,
    dual_encoder,
    image_encoder,
    with_class_head,
)
from vitpack.families.configs import count
from vitpack.families.preprocessing import BICUBIC, BILINEAR, HALVES, stretched
from vitpack.spec import (
    AttentionPooling,
    ImageTowerSpec,
    LayerKind,
    LearnedPositions,
    ModelSpec,
    PatchBudget,
    Preprocessing,
    Projection,
    TextTowerSpec,
    TokenPooling,
)

# With its first block in 8 bits, SigLIP 2 misses int8's bound on some pictures. The first version
# does not, but a tower's own config does not tell the two apart.
KEEP_16BIT: tuple[LayerKind, ...] = ("first_block",)
_SHAPE = configs.shape_defaults(768, 12, 12, 3072, "gelu_pytorch_tanh", 1e-6)
_IMAGE_DEFAULTS = {**_SHAPE, "image_size": 224, "patch_size": 16, "num_patches": 256}
_TEXT_DEFAULTS = {**_SHAPE, "vocab_size": 32000, "max_position_embeddings": 64}
_IMAGE_NAMES: dict[str, str | Stored] = {
    **layouts.IMAGE_ENCODER,
    **layouts.fused_qkv("head", "head.attention.in_proj_weight", "head.attention.in_proj_bias"),
    "head.probe": "head.probe",
    "head.output": "head.attention.out_proj",
    "head.mlp_norm": "head.layernorm",
    "head.up": "head.mlp.fc1",
    "head.down": "head.mlp.fc2",
}
_NAFLEX_NAMES = {**_IMAGE_NAMES, "patch.weight": "embeddings.patch_embedding.weight"}
_TEXT_NAMES = {**layouts.TEXT_ENCODER, "projection": "head"}
_GEMMA_VOCABULARY = 256000


def image_tower(
    config: Config, resample: int = BICUBIC, keep_16bit: tuple[LayerKind, ...] = KEEP_16BIT
) -> Architecture:
    config = {**_IMAGE_DEFAULTS, **config}
    side, patch = count(config, "image_size"), count(config, "patch_size")
    pooled = config.get("vision_use_head", True)
    tower = ImageTowerSpec(
        configs.read_transformer(config, keep_16bit=keep_16bit),
        patch,
        LearnedPositions(side // patch),
        pooling=AttentionPooling() if pooled else None,
    )
    preprocessing = stretched(side, resample, HALVES, HALVES)
    unused = layouts.OLD_BUFFERS if pooled else (*layouts.OLD_BUFFERS, "head.")
    names = Names(layouts.IMAGE_PREFIXES, _IMAGE_NAMES, unused)
    return image_encoder("SigLIP", tower, preprocessing, names)


def naflex_tower(config: Config) -> Architecture:
    fixed = image_tower(config)
    assert fixed.spec.image is not None
    side = math.isqrt(count({**_IMAGE_DEFAULTS, **config}, "num_patches"))
    positions = LearnedPositions(side, "antialiased bilinear", any_grid=True)
    tower = replace(fixed.spec.image, positions=positions)
    budget = PatchBudget(256, tower.patch_size)
    preprocessing = Preprocessing(budget, BILINEAR, HALVES, HALVES)
    names = replace(fixed.names["image"], table=_NAFLEX_NAMES)
    return image_encoder("SigLIP 2 NaFlex", tower, preprocessing, names)


def text_tower(config: Config) -> Architecture:
    config = {**_TEXT_DEFAULTS, **config}
    tower = TextTowerSpec(
        configs.read_transformer(config),
        vocabulary=count(config, "vocab_size"),
        positions=count(config, "max_position_embeddings"),
        causal=False,
        pooling="last",
        end_token=None,  # the ids in these configs are left over from CLIP
        projection=Projection(bias=True),
        tokenizer="siglip",
    )
    names = Names(layouts.TEXT_PREFIXES, _TEXT_NAMES, layouts.OLD_BUFFERS)
    return Architecture(ModelSpec("SigLIP", text=tower), {"text": names})


def both_towers(config: Config) -> Architecture:
    text = configs.sub_config(config, "text_config")
    second_version = text.get("vocab_size") == _GEMMA_VOCABULARY
    resample, keep_16bit = (BILINEAR, KEEP_16BIT) if second_version else (BICUBIC, ())
    image = image_tower(configs.sub_config(config, "vision_config"), resample, keep_16bit)
    return _whole(image, config)


def both_naflex_towers(config: Config) -> Architecture:
    return _whole(naflex_tower(configs.sub_config(config, "vision_config")), config)


def _whole(image: Architecture, config: Config) -> Architecture:
    if (alone := with_class_head(image, config, TokenPooling(("mean",)))).spec.classifier:
        return alone
    return dual_encoder(image, text_tower(configs.sub_config(config, "text_config")), "sigmoid")
