"""From deep grey to 8 bits, where Pillow's own conversion would clip."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

_USUAL_WHITES = {"F": (1, 255, 65535), "I": (255, 65535)}
_NO_DATA_TAG = 42113  # GDAL's
_LARGEST_MEASUREMENT = 1e30  # beyond it, a float marks a gap
_OUTLIERS = 0.001  # at each end
_MOST_SAMPLES = 1_000_000


def tiff_tags(image: Image.Image) -> Mapping[int, Any]:
    """A copy of a TIFF has no tags of its own, so `snapshot` puts them in its info."""
    return getattr(image, "tag_v2", None) or image.info.get("tiff_tags", {})


def to_eight_bits(image: Image.Image, keep_contrast: bool) -> Image.Image:
    stored, tags = np.asarray(image), tiff_tags(image)
    bits = tags.get(ExifTags.Base.BitsPerSample, ())
    if bits == (32,) and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,):
        stored = stored.view(np.uint32)  # Pillow reads an unsigned TIFF as signed
    # Where a file does not say what white is, take the first usual range that holds every value.
    known = bits in ((12,), (16,)) and image.mode != "F"
    whites = (2 ** bits[0] - 1,) if known else _USUAL_WHITES.get(image.mode, (65535,))
    if keep_contrast and (limits := _visible_range(stored, whites, tags)):
        black, white = limits
        values = np.nan_to_num(stored.astype(np.float64), copy=False, nan=black)
        values.clip(black, white, out=values)
    else:
        values = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0, neginf=0)
        black, white = _usual_range(float(values.min()), float(values.max()), whites)
    values -= black
    values *= 255 / (white - black)
    grey = values.round(out=values).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        grey = 255 - grey  # zero is white, which Pillow heeds only up to 8 bits
    if isinstance(key := image.info.get("transparency"), int):
        grey = np.dstack([grey, (stored != key) * np.uint8(255)])
    return Image.fromarray(grey)


def _usual_range(low: float, high: float, whites: tuple[int, ...]) -> tuple[float, float]:
    return min(0.0, low), next((white for white in whites if high <= white), high)


def _visible_range(
    stored: NDArray[Any], whites: tuple[int, ...], tags: Mapping[int, Any]
) -> tuple[float, float] | None:
    """The usual range, unless the picture would be dark or flat in it. None for a single value."""
    values = stored.ravel()
    if stored.dtype.kind == "f":
        values = values[abs(values) < _LARGEST_MEASUREMENT]
    with suppress(KeyError, TypeError, ValueError), np.errstate(over="ignore"):
        values = values[values != float(tags[_NO_DATA_TAG])]
    if not values.size or (low := float(values.min())) == (high := float(values.max())):
        return None
    if len(whites) > 1:  # with no depth to bound them, a few pixels can be far from the rest
        sample = np.sort(values[:: values.size // _MOST_SAMPLES | 1])
        skipped = int(len(sample) * _OUTLIERS)
        if (inner := float(sample[skipped])) < (outer := float(sample[-1 - skipped])):
            low = inner if inner - low > outer - inner else low
            high = outer if high - outer > outer - inner else high
    black, white = _usual_range(low, high, whites)
    fills_it = high > white / 4 and high - low > (white - black) / 8
    return (black, white) if fills_it else (low, high)
