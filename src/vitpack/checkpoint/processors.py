"""How a checkpoint's images are preprocessed."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vitpack.checkpoint.files import Place, damaged, read_json
from vitpack.errors import CheckpointError
from vitpack.families import open_clip
from vitpack.families.base import Config
from vitpack.spec import Preprocessing, Stretch

PROCESSOR_CONFIG = "preprocessor_config.json"
_COMBINED = "processor_config.json"
_ROUNDING = 1e-3


def processor_config(places: Sequence[Place]) -> Config | None:
    """The image processor's settings, from the first place that has any."""
    for place in places:
        if (settings := _settings_in(place)) is not None:
            if own := {"AutoImageProcessor", "AutoFeatureExtractor"} & {
                *(settings.get("auto_map") or ())
            }:
                raise CheckpointError(
                    f"{place} preprocesses images with code of its own ({min(own)} in auto_map), "
                    "which vitpack does not run; if its settings say all, remove auto_map"
                )
            return settings
    return None


def video_processor_config(places: Sequence[Place]) -> Config | None:
    """Older checkpoints have one processor for images and videos."""
    for place in places:
        if (path := place.optional(_COMBINED)) and (own := read_json(path).get("video_processor")):
            return dict(own)
        if path := place.optional("video_preprocessor_config.json"):
            return read_json(path)
    return processor_config(places)


def beside(place: Place, encoder: str, sibling: str) -> list[str]:
    """In a diffusers pipeline, `text_encoder_2/` has `tokenizer_2/` beside it."""
    match = re.fullmatch(rf"(.*/)?{encoder}(_\d+)?/", place.folder)
    return [f"{match[1] or ''}{sibling}{match[2] or ''}/"] if match else []


def as_trained(converted: Preprocessing, open_clip_config: Config) -> Preprocessing:
    """A model that is in both layouts was trained with open_clip's preprocessing."""
    trained = open_clip.preprocessing_of(open_clip_config)

    def steps(own: Preprocessing) -> Preprocessing:
        crop = None if own.crop and own.resize == Stretch(own.crop) else own.crop
        return replace(own, mean=(), std=(), rescale=0, crop=crop, crop_to_even=False)

    ours, theirs = ([*own.mean, *own.std, 255 * own.rescale] for own in (converted, trained))
    agree = steps(converted) == steps(trained) and np.allclose(ours, theirs, 0, _ROUNDING)
    return converted if agree else trained


def _settings_in(place: Place) -> Config | None:
    if settings := _combined_settings(place):
        return settings
    siblings = (
        beside(place, "image_encoder", name) for name in ("feature_extractor", "image_processor")
    )
    folders = [place.folder, *(folder for each in siblings for folder in each)]
    found = place.files.first([f + PROCESSOR_CONFIG for f in folders], [place.folder + _COMBINED])
    return _combined_settings(place) or (found and read_json(found[1]))


def _combined_settings(place: Place) -> Config | None:
    if (path := place.at_hand(_COMBINED)) is None:
        return None
    settings = read_json(path).get("image_processor")
    if not isinstance(settings, dict | None):
        raise damaged(path, "its image_processor is not a JSON object")
    return settings
