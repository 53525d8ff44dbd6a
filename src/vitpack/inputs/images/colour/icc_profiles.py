"""From the colour space that an image declares to sRGB."""

import io
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image

from vitpack.inputs.images.colour import named_spaces

Conversion = Callable[[Image.Image], Image.Image]  # its result is RGB

_GREY_MODES = ("1", "L", "LA", "La", "I", "F")
_UNSEEN_LEVELS = 2  # the many profiles that describe sRGB differ by this much


def unchanged(image: Image.Image) -> Image.Image:
    return image


def conversion_for(image: Image.Image) -> Conversion:
    """It takes CMYK from a CMYK image, and RGB from any other."""
    info, profile = image.info, image.info.get("icc_profile")
    model = "GRAY" if image.mode.partition(";")[0] in _GREY_MODES else image.mode
    if profile and isinstance(profile, bytes) and "cicp" not in info:
        return _from_profile(profile, model if model in ("GRAY", "CMYK", "LAB") else "RGB")
    space = None if model in ("CMYK", "LAB") else named_spaces.declared_in(info)
    return unchanged if space is None else _from_space(space)


@lru_cache(16)
def _from_profile(content: bytes, model: str) -> Conversion:
    """As in viewers, a profile is ignored if it is broken, or made for another colour model."""
    from PIL import ImageCms

    def from_mode(mode: str) -> Conversion:
        # Threads share it, and LittleCMS keeps the last pixel in a transform unless told not to.
        flags = ImageCms.Flags.NOCACHE | ImageCms.Flags.BLACKPOINTCOMPENSATION
        srgb = ImageCms.createProfile("sRGB")
        built = ImageCms.buildTransform(io.BytesIO(content), srgb, mode, "RGB", flags=flags)

        def convert(image: Image.Image) -> Image.Image:
            result = Image.new("RGB", image.size)
            # Not `built.apply`, which writes out the shared sRGB profile on every call.
            built.transform.apply(image.getim(), result.getim())
            return result

        return convert

    try:
        match content[16:20], model:
            case b"CMYK", "CMYK":
                return from_mode("CMYK")
            case b"RGB ", "RGB" | "GRAY":
                return _unless_unseen(from_mode("RGB"))
            case b"GRAY", "GRAY":
                ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
                table = np.asarray(from_mode("L")(ramp))[0].T.ravel().tolist()
                return _unless_unseen(lambda image: image.point(table))
    except (ImageCms.PyCMSError, ValueError):
        pass
    return unchanged


@lru_cache(16)
def _from_space(space: named_spaces.Space) -> Conversion:
    try:
        return _unless_unseen(named_spaces.conversion_from(space))
    except np.linalg.LinAlgError:  # primaries that span no colours
        return unchanged


def _unless_unseen(convert: Conversion) -> Conversion:
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
    moved = np.asarray(convert(Image.fromarray(colours))).astype(int) - colours
    return convert if abs(moved).max() > _UNSEEN_LEVELS else unchanged
