"""Pixtral's image tower."""

from vitpack.families import configs, layouts
from vitpack.families.base import Architecture, Config, Names, Stored, image_encoder
from vitpack.families.configs import count
from vitpack.families.preprocessing import BICUBIC, CLIP_MEAN, CLIP_STD
from vitpack.spec import ImageTowerSpec, LongSideCap, Preprocessing

_DEFAULTS = configs.image_defaults(1024, 24, 16, 4096, "gelu", 1e-5, side=1024, patch=16)
_NAMES: dict[str, str | Stored] = {
    "patch.weight": Stored("patch_conv.weight", layouts.flatten_kernel),
    "first_norm": "ln_pre",
    "blocks.{}.attention_norm": "transformer.layers.{}.attention_norm",
    "blocks.{}.q": "transformer.layers.{}.attention.q_proj",
    "blocks.{}.k": "transformer.layers.{}.attention.k_proj",
    "blocks.{}.v": "transformer.layers.{}.attention.v_proj",
    "blocks.{}.output": "transformer.layers.{}.attention.o_proj",
    "blocks.{}.mlp_norm": "transformer.layers.{}.ffn_norm",
    "blocks.{}.gate": "transformer.layers.{}.feed_forward.gate_proj",
    "blocks.{}.up": "transformer.layers.{}.feed_forward.up_proj",
    "blocks.{}.down": "transformer.layers.{}.feed_forward.down_proj",
}


def image_tower(config: Config, merge: int = 1) -> Architecture:
    config = {**_DEFAULTS, **config, "layer_norm_eps": 1e-5}  # the reference fixes it
    patch = count(config, "patch_size")
    without_bias = ("q", "k", "v", "output", "mlp")
    shape = configs.read_transformer(config, rms_norm=True, gated=True, without_bias=without_bias)
    tower = ImageTowerSpec(
        shape,
        patch,
        positions=None,
        rotary=configs.rotary(config, shape, 10000, staggered=True),
        patch_bias=False,
        first_norm=True,
        final_norm=None,
    )
    resize = LongSideCap(count(config, "image_size"), patch * merge)
    preprocessing = Preprocessing(resize, BICUBIC, CLIP_MEAN, CLIP_STD)
    return image_encoder("Pixtral", tower, preprocessing, Names(("vision_encoder.", ""), _NAMES))
