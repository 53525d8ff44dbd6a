"""Pads, resizes and crops an RGB image as its family's processor does."""

from itertools import pairwise

import numpy as np
import PIL
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional

from vitpack.inputs.sizing import resized_size
from vitpack.spec import Preprocessing, Size

# Beyond this, a long thin image takes a short cut that can move a pixel by a level or so.
_MOST_WORKING_PIXELS = 32_000_000
# Above this, PyTorch shrinks an image: four times as fast as Pillow, and within two levels.
_LARGE_PIXELS = 2_000_000
_STRIP_PIXELS = 500_000
_TALL_GOES_HEIGHT_FIRST = int(PIL.__version__.split(".")[0]) >= 13
_TORCH_FILTERS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}


def fit(image: Image.Image, size: Size, pixels: Preprocessing) -> NDArray[np.uint8]:
    """`size` is the image's own, which a JPEG that was decoded at a reduced scale has lost."""
    target = resized_size(size, pixels)
    crop = pixels.crop or target
    resample = Image.Resampling(pixels.resample)
    if pixels.pad_to_square:
        image = _pad_to_square(image, pixels, resample)
    left, top = (target.width - crop.width) // 2, (target.height - crop.height) // 2
    if target.width * target.height > _MOST_WORKING_PIXELS and min(left, top) >= 0:
        across, down = image.width / target.width, image.height / target.height
        right, bottom = (left + crop.width) * across, (top + crop.height) * down
        box = (left * across, top * down, min(right, image.width), min(bottom, image.height))
        return np.array(image.resize((crop.width, crop.height), resample, box))
    image = _resize(image, target, resample)
    if crop != target:
        image = image.crop((left, top, left + crop.width, top + crop.height))
    return np.array(image)


def _resize(image: Image.Image, target: Size, resample: Image.Resampling) -> Image.Image:
    shrinks = 1 < target.width < image.width and 1 < target.height < image.height
    if not shrinks or image.width * image.height <= _LARGE_PIXELS or resample not in _TORCH_FILTERS:
        return image.resize((target.width, target.height), resample)

    def scale(rows: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
        planes, mode = torch.from_numpy(rows)[None].permute(0, 3, 1, 2), _TORCH_FILTERS[resample]
        scaled = functional.interpolate(planes, (height, width), mode=mode, antialias=True)
        return scaled[0].permute(1, 2, 0).numpy()

    # Each pass rounds and clips, so they go in Pillow's order.
    width, height = image.size
    tall = _TALL_GOES_HEIGHT_FIRST and height - target.height > 2 * (width - target.width)
    # In strips that stay in cache, in the four bytes a pixel that both libraries use.
    length = width if tall else height
    count = min(width * height // _STRIP_PIXELS, length // 2)  # PyTorch errs on a single column
    strips = []
    for start, end in pairwise(length * step // count for step in range(count + 1)):
        strip = image.crop((start, 0, end, height) if tall else (0, start, width, end))
        rows = np.frombuffer(bytearray(strip.tobytes("raw", "RGBX")), np.uint8)
        shrunk = (target.height, strip.width) if tall else (strip.height, target.width)
        strips.append(scale(rows.reshape(strip.height, strip.width, 4), *shrunk))
    joined = np.concatenate(strips, axis=1 if tall else 0)
    return Image.fromarray(scale(joined, target.height, target.width)[:, :, :3])


def _pad_to_square(
    image: Image.Image, pixels: Preprocessing, resample: Image.Resampling
) -> Image.Image:
    side = max(image.size)
    if side**2 > max(_MOST_WORKING_PIXELS, 4 * image.width * image.height):
        width, height = (max(1, round(length * 4096 / side)) for length in image.size)
        image, side = image.resize((width, height), resample), 4096
    square = Image.new("RGB", (side, side), tuple(int(mean * 255) for mean in pixels.mean))
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square
