"""Applies a checkpoint's image processor settings, and the user's, to a family's defaults."""

from dataclasses import replace
from typing import Any

from vitpack.errors import CheckpointError, VitpackError
from vitpack.families.base import Config
from vitpack.families.configs import count
from vitpack.spec import Cover, LongSideCap, PatchBudget, Preprocessing, Resize, Size, Stretch

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
HALVES = (0.5, 0.5, 0.5)
BILINEAR, BICUBIC = 2, 3

_SHORT_SIDE_PROCESSORS = ("CLIP", "Llava", "Siglip")


def square(side: int) -> Size:
    return Size(width=side, height=side)


def read_preprocessing(default: Preprocessing, config: Config) -> Preprocessing:
    if config.get("do_pan_and_scan"):
        raise CheckpointError(
            "pan-and-scan is not implemented; set do_pan_and_scan to false in the processor config"
        )
    if config.get("image_grid_pinpoints"):
        raise CheckpointError("LLaVA-NeXT tiling (image_grid_pinpoints) is not implemented")
    try:
        return _read(default, config)
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"the image processor's config is malformed: {error!r}") from error


def _read(default: Preprocessing, config: Config) -> Preprocessing:
    # A step that is null is off; only an absent one takes the default.
    kind = str(config.get("image_processor_type") or config.get("feature_extractor_type") or "")
    crops = kind.startswith(("CLIP", "Llava")) if kind else default.crop is not None
    crop = None
    if config.get("do_center_crop", crops):
        crop = _size(config["crop_size"]) if config.get("crop_size") else default.crop
    normalize = config.get("do_normalize", True)
    resample = config.get("resample")
    if resample not in (None, *range(6)):
        raise ValueError(f"resample is {resample!r}")
    rescale = float(config.get("rescale_factor") or default.rescale)
    return Preprocessing(
        resize=_resize(default.resize, config, kind) if config.get("do_resize", True) else None,
        resample=default.resample if resample is None else resample,
        mean=_channels(config.get("image_mean"), default.mean) if normalize else (0.0,) * 3,
        std=_channels(config.get("image_std"), default.std) if normalize else (1.0,) * 3,
        rescale=rescale if config.get("do_rescale", True) else 1.0,
        crop=crop,
        pad_to_square=kind.startswith("Llava") and bool(config.get("do_pad")),
    )


def _resize(default: Resize | None, config: Config, kind: str) -> Resize | None:
    size = config.get("size")
    if isinstance(default, PatchBudget):
        if config.get("max_num_patches") is None:
            return default
        return replace(default, patches=count(config, "max_num_patches"))
    if size is None:
        return default
    if isinstance(default, LongSideCap):
        return replace(default, cap=size if isinstance(size, int) else count(size, "longest_edge"))
    if isinstance(size, int):
        short_side = kind.startswith(_SHORT_SIDE_PROCESSORS) if kind else isinstance(default, Cover)
        size = {"shortest_edge": size} if short_side else {"height": size, "width": size}
    if isinstance(size, dict) and size.get("shortest_edge"):
        if size.get("longest_edge"):
            raise CheckpointError(
                "a size with both a shortest and a longest edge is not implemented"
            )
        rule = Stretch if config.get("use_square_size") else Cover
        return rule(square(count(size, "shortest_edge")))
    return Stretch(_size(size))


def _size(value: Any) -> Size:
    if isinstance(value, int):
        value = [value, value]
    if isinstance(value, list):
        value = dict(zip(("height", "width"), value, strict=True))
    return Size(width=count(value, "width"), height=count(value, "height"))


def _channels(value: Any, default: tuple[float, ...]) -> tuple[float, ...]:
    if value is None:
        return default
    red, green, blue = value if isinstance(value, list | tuple) else [value] * 3
    return float(red), float(green), float(blue)


def at_size(preprocessing: Preprocessing, size: Size) -> Preprocessing:
    if isinstance(preprocessing.resize, Cover):
        return replace(preprocessing, resize=Cover(size), crop=size)
    return replace(preprocessing, resize=Stretch(size), crop=None)


def with_patch_budget(preprocessing: Preprocessing, patches: int) -> Preprocessing:
    if not isinstance(preprocessing.resize, PatchBudget):
        raise VitpackError("max_patches applies to NaFlex towers only; leave it out for this model")
    return replace(preprocessing, resize=replace(preprocessing.resize, patches=patches))
