"""Pads, resizes and crops an RGB image as its family's processor does."""

import math

import numpy as np
from PIL import Image

from vitpack.dtypes import HostArray
from vitpack.inputs.profiles import Conversion, unchanged
from vitpack.inputs.resampling import resize
from vitpack.inputs.sizing import resized_size
from vitpack.spec import Preprocessing, Size

# Beyond this, a long thin image takes a short cut that can move a pixel by a level or so.
_MOST_WORKING_PIXELS = 32_000_000


def fit(
    image: Image.Image, size: Size, preprocessing: Preprocessing, to_srgb: Conversion = unchanged
) -> HostArray:
    """`size` is the image's own, which a JPEG that was decoded at a reduced scale has lost."""
    target = resized_size(size, preprocessing)
    crop = preprocessing.crop or target
    resample = Image.Resampling(preprocessing.resample)
    if preprocessing.pad_to_square:  # the padding's colour is in sRGB already
        image, to_srgb = _pad_to_square(to_srgb(image), preprocessing, resample), unchanged
    halve = round if preprocessing.crop_to_even else math.floor
    left, top = halve((target.width - crop.width) / 2), halve((target.height - crop.height) / 2)
    if target.width * target.height > _MOST_WORKING_PIXELS and min(left, top) >= 0:
        across, down = image.width / target.width, image.height / target.height
        right, bottom = (left + crop.width) * across, (top + crop.height) * down
        box = (left * across, top * down, min(right, image.width), min(bottom, image.height))
        return np.array(to_srgb(image.resize((crop.width, crop.height), resample, box)))
    kept = (left, top, left + crop.width, top + crop.height)
    if not preprocessing.rounds:
        return _in_floats(to_srgb(image), target, kept, preprocessing)
    image = resize(image, target, resample)
    if crop != target:
        image = image.crop(kept)
    return np.array(to_srgb(image))


def _in_floats(
    image: Image.Image, target: Size, box: tuple[int, int, int, int], preprocessing: Preprocessing
) -> HostArray:
    """Normalised already, since a tower takes other floats as they are."""
    size, resample = (target.width, target.height), preprocessing.resample
    planes = [
        np.array(band.convert("F").resize(size, resample).crop(box)) for band in image.split()
    ]
    mean, std = (np.array(v, np.float32) for v in (preprocessing.mean, preprocessing.std))
    return (np.dstack(planes) * preprocessing.rescale - mean) / std


def _pad_to_square(
    image: Image.Image, preprocessing: Preprocessing, resample: Image.Resampling
) -> Image.Image:
    side = max(image.size)
    if side**2 > max(_MOST_WORKING_PIXELS, 4 * image.width * image.height):
        width, height = (max(1, round(length * 4096 / side)) for length in image.size)
        image, side = resize(image, Size(width=width, height=height), resample), 4096
    square = Image.new("RGB", (side, side), tuple(int(mean * 255) for mean in preprocessing.mean))
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square
