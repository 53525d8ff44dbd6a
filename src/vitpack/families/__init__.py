"""From a checkpoint's config to its architecture. A family is data: it has no forward pass."""

from collections.abc import Callable

from vitpack.errors import CheckpointError
from vitpack.families import blip, clip, pixtral, siglip, vlm
from vitpack.families.base import Architecture, Config

READERS: dict[str, Callable[[Config], Architecture]] = {
    "clip": clip.both_towers,
    "clip_vision_model": clip.image_tower,
    "clip_text_model": clip.text_tower,
    "siglip": siglip.both_towers,
    "siglip_vision_model": siglip.image_tower,
    "siglip_text_model": siglip.text_tower,
    "siglip2": siglip.both_naflex_towers,
    "siglip2_vision_model": siglip.naflex_tower,
    "siglip2_text_model": siglip.text_tower,
    "blip": blip.whole_model,
    "blip_vision_model": blip.image_tower,
    "blip-2": blip.blip2_whole_model,
    "blip_2_vision_model": blip.blip2_image_tower,
    "pixtral": pixtral.image_tower,
    "llava": vlm.llava,
    "mistral3": vlm.mistral3,
    "paligemma": vlm.paligemma,
    "gemma3": vlm.gemma3,
    "hunyuan_image_3_moe": vlm.hunyuan_image3,
}
_TILED = ("llava_next", "llava_next_video", "llava_onevision")


def read_architecture(config: Config) -> Architecture:
    kind = config.get("model_type")
    if kind in _TILED or config.get("image_grid_pinpoints"):
        raise CheckpointError(
            f"LLaVA-NeXT tiling (model type {kind!r}) is not implemented; use LLaVA 1.5"
        )
    if not isinstance(kind, str) or kind not in READERS:
        raise CheckpointError(_why_unsupported(config))
    try:
        return READERS[kind](config)
    except KeyError as error:
        raise CheckpointError(f"the {kind} config lacks the key {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"the {kind} config has a value of the wrong type: {error}"
        ) from error


def _why_unsupported(config: Config) -> str:
    if "model_type" in config:
        known = ", ".join(READERS)
        return f"the model type {config['model_type']!r} is not supported; these are: {known}"
    if "pretrained_cfg" in config:
        return foreign_layout("timm's")
    if "model_cfg" in config or "vision_cfg" in config:
        return foreign_layout("open_clip's")
    if "vision_encoder" in config:
        return foreign_layout("Mistral's native")
    return "the config has no model_type; vitpack reads checkpoints as transformers saves them"


def foreign_layout(owner: str) -> str:
    return f"{owner} layout is not implemented; use the checkpoint as converted for transformers"
