"""From any of Pillow's modes to 8-bit RGB."""

from PIL import Image, ImageFile

from vitpack.inputs.depth import to_eight_bits
from vitpack.inputs.profiles import Conversion, conversion_for, unchanged

_WHITE = (255, 255, 255)
_GREY_STEPS = {"L;2": 85, "L;4": 17}


def rescale_png_key(image: Image.Image) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not its transparent colour. Before loading."""
    tiles = isinstance(image, ImageFile.ImageFile) and image.format == "PNG" and image.tile
    if tiles and (key := image.info.get("transparency")):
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
    # The background is sRGB's white, so the conversion cannot wait.
    foreground = coloured if to_srgb is unchanged else to_srgb(coloured.convert("RGB"))
    background = Image.new("RGB", image.size, _WHITE)
    background.paste(foreground, mask=coloured)
    return background, unchanged
