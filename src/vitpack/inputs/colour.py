"""From any of Pillow's modes to 8-bit RGB."""

import numpy as np
from PIL import ExifTags, Image, ImageFile

_WHITE = (255, 255, 255)
_USUAL_WHITES = {"F": (1, 255, 65535), "I": (255, 65535)}
_GREY_STEPS = {"L;2": 85, "L;4": 17}


def rescale_png_key(image: ImageFile.ImageFile) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not its transparent colour. Before loading."""
    if image.format == "PNG" and image.tile and (key := image.info.get("transparency")):
        stored_as = image.tile[0].args
        if stored_as == "RGB;16B":
            image.info["transparency"] = tuple(level >> 8 for level in key)
        elif stored_as in _GREY_STEPS and key * _GREY_STEPS[stored_as] <= 255:
            image.info["transparency"] = key * _GREY_STEPS[stored_as]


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
    stored, tags = np.asarray(image), getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, ())
    if bits == (32,) and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,):
        stored = stored.view(np.uint32)  # Pillow reads an unsigned TIFF as signed
    values = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = min(0.0, float(values.min())), float(values.max())
    # Where a file does not say what white is, take the first usual range that holds every value.
    known = bits in ((12,), (16,)) and image.mode != "F"
    usual = (2 ** bits[0] - 1,) if known else _USUAL_WHITES.get(image.mode, (65535,))
    white = next((limit for limit in usual if high <= limit), high)
    values -= low
    values *= 255 / (white - low)
    grey = values.round(out=values).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        grey = 255 - grey  # zero is white, which Pillow heeds only up to 8 bits
    if isinstance(key := image.info.get("transparency"), int):
        grey[stored == key] = 255
    return Image.fromarray(grey)
