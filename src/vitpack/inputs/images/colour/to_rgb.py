"""From any of Pillow's modes to 8-bit RGB."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from vitpack.inputs.images.colour.bit_depth import to_eight_bits
from vitpack.inputs.images.colour.icc_profiles import Conversion, conversion_for, unchanged

_WHITE, _DARK = 255, 64  # the backgrounds; black would hide a white picture's black marks
_NEAR_WHITE = 240
_CLEAR_EDGE = 64  # levels: a higher step is no easier to see
_HIDDEN = 1 / 4  # white hides a picture if it shows less than this of its edges
_JUDGED_PIXELS = 512 * 512
_GREY_STEPS = {"L;2": 85, "L;4": 17}


def rescale_png_key(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not its transparent colour. Call this first."""
    tiles = isinstance(image, ImageFile.ImageFile) and image.format == "PNG" and image.tile
    if tiles and (key := image.info.get("transparency")):
        key = image.info.setdefault("stored_transparency", key)  # an image can come twice
        stored_as = tiles[0].args
        if stored_as == "RGB;16B":
            image.info["transparency"] = tuple(level >> 8 for level in key)
        elif stored_as in _GREY_STEPS and key * _GREY_STEPS[stored_as] <= 255:
            image.info["transparency"] = key * _GREY_STEPS[stored_as]


def to_rgb(image: Image.Image, color_profiles: bool) -> tuple[Image.Image, Conversion]:
    """Also gives what is left to do for sRGB, which costs less once the image is small."""
    to_srgb = conversion_for(image) if color_profiles else unchanged
    if image.mode == "CMYK" and to_srgb is not unchanged:
        return to_srgb(image), unchanged
    if image.mode == "F" or image.mode.startswith("I"):
        image = to_eight_bits(image, keep_contrast=color_profiles)
    if image.mode == "La":
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB"), to_srgb
    coloured = image if image.mode == "RGBA" else image.convert("RGBA")
    # The background is in sRGB, so the conversion cannot wait.
    foreground = coloured if to_srgb is unchanged else to_srgb(coloured.convert("RGB"))
    flat = Image.new("RGB", image.size, (_WHITE,) * 3)
    flat.paste(foreground, mask=coloured)
    if _is_hidden(flat, coloured.getchannel("A")):
        flat.paste((_DARK,) * 3, (0, 0, *image.size))
        flat.paste(foreground, mask=coloured)
    return flat, unchanged


def _is_hidden(on_white: Image.Image, alpha: Image.Image) -> bool:
    """Judges by edges, not by area: an outline or a line of print shows a white shape well."""
    if alpha.getextrema()[0] == 255:
        return False
    factor = math.isqrt(alpha.width * alpha.height // _JUDGED_PIXELS) + 1
    bands = on_white.reduce(factor).split()
    light = np.minimum.reduce([np.asarray(band) for band in bands]).astype(np.float32)
    clear = 1 - np.asarray(alpha.reduce(factor), np.float32) / 255
    dark = light - (_WHITE - _DARK) * clear
    if _edges(dark) <= _edges(light):  # a faint shadow is no plainer on a dark ground
        return False
    return _edges(light.clip(0, _NEAR_WHITE)) < _HIDDEN * _edges(dark.clip(0, _NEAR_WHITE))


def _edges(levels: NDArray[np.float32]) -> float:
    steps = (abs(np.diff(levels, axis=axis)).clip(0, _CLEAR_EDGE) for axis in (0, 1))
    return sum(float(step.sum()) for step in steps)
