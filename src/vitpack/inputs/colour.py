"""From any of Pillow's modes to 8-bit RGB."""

import numpy as np
from PIL import Image

_WHITE = (255, 255, 255)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image)
    if image.mode == "La":
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    coloured = image if image.mode == "RGBA" else image.convert("RGBA")
    background = Image.new("RGB", image.size, _WHITE)
    background.paste(coloured, mask=coloured)
    return background


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey, which Pillow's own conversion clips."""
    stored = np.asarray(image)
    values = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = min(0.0, float(values.min())), float(values.max())
    # A file does not say what white is: take the first usual range that holds every value.
    usual = (1, 255, 65535) if image.mode == "F" else (65535,)
    white = next((limit for limit in usual if high <= limit), high)
    values -= low
    values *= 255 / (white - low)
    grey = values.round(out=values).astype(np.uint8)
    if isinstance(key := image.info.get("transparency"), int):
        grey[stored == key] = 255
    return Image.fromarray(grey)
