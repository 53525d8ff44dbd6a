"""Colour spaces given without a profile: by H.273's code points, PNG's gamma, or EXIF."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

_Floats = NDArray[np.floating[Any]]

_D65 = (0.3127, 0.3290)
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
_SRGB = (*_D65, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
_SMPTE_C = (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070)
_PRIMARIES = {
    5: (*_D65, 0.640, 0.330, 0.290, 0.600, 0.150, 0.060),
    6: _SMPTE_C,
    7: _SMPTE_C,
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3),
    12: (*_D65, *_P3),
}
# Viewers show the other curves, which are those of television, as sRGB's.
_CURVES: dict[int, float | str] = {5: 2.8, 8: 1.0, 16: "pq", 17: 2.6, 18: "hlg"}
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_PAPER_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000  # BT.2408
_KNEE = 0.6  # of paper white: brighter light is compressed into what is left
_STRIP_PIXELS = 65_536


class Space(NamedTuple):
    primaries: tuple[float, ...]  # x and y of white, red, green and blue
    curve: float | str  # a gamma, "srgb", "pq" or "hlg"


_ADOBE_RGB = Space((*_D65, 0.640, 0.330, 0.210, 0.710, 0.150, 0.060), 563 / 256)
# The interoperability index of Adobe RGB, and a ColorSpace entry of 2 in either byte order.
_ADOBE_RGB_MARKS = (b"R03\0", b"\xa0\1\0\3\0\0\0\1\0\2", b"\1\xa0\3\0\1\0\0\0\2\0")


def declared_in(info: Mapping[Any, Any]) -> Space | None:
    if codes := info.get("cicp"):
        primaries, curve = codes
    elif nclx := info.get("nclx_profile"):
        primaries, curve = nclx["color_primaries"], nclx["transfer_characteristics"]
    elif "srgb" not in info and 0.1 <= info.get("gamma", 0) <= 10:
        given, gamma = tuple(info.get("chromaticity", ())), 1 / info["gamma"]
        usable = len(given) == 8 and min(given) > 0
        # Programs write 2.2 where they mean sRGB.
        return Space(given if usable else _SRGB, "srgb" if abs(gamma - 2.2) < 0.1 else gamma)
    elif "srgb" not in info and _says_adobe_rgb(info.get("exif")):
        return _ADOBE_RGB
    else:
        return None
    return Space(_PRIMARIES.get(primaries, _SRGB), _CURVES.get(curve, "srgb"))


def _says_adobe_rgb(content: object) -> bool:
    """Cameras write "uncalibrated" with the index R03, as DCF says. Some write a space of 2."""
    # Parsing a camera's EXIF is slow, so look for the bytes first.
    if isinstance(content, bytes) and any(mark in content for mark in _ADOBE_RGB_MARKS):
        with suppress(Exception):  # the pixels are good without it
            exif = Image.Exif()
            exif.load(content)
            space = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace)
            if space in (1, 2):
                return space == 2
            return exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"
    return False


def conversion_from(space: Space) -> Callable[[Image.Image], Image.Image]:
    light_of = _to_light(np.arange(256) / 255, space.curve).astype(np.float32)
    luminance = _to_xyz(space.primaries)[1].astype(np.float32)
    matrix = np.linalg.solve(_to_cones(_SRGB), _to_cones(space.primaries)).astype(np.float32)

    def convert(image: Image.Image) -> Image.Image:
        pixels = np.array(image)
        rows = pixels.reshape(-1, 3)
        for start in range(0, len(rows), _STRIP_PIXELS):
            strip = rows[start : start + _STRIP_PIXELS]
            light = light_of[strip.T]
            # einsum, because a matrix product would wake the threads of BLAS.
            if space.curve == "hlg":  # it holds the scene's light, which a display makes steeper
                light *= np.einsum("c,cn", luminance, light).clip(0) ** 0.2
                light *= _HLG_PEAK_NITS / _PAPER_WHITE_NITS
            light = np.einsum("oc,cn->on", matrix, light).clip(0)
            if space.curve in ("pq", "hlg"):
                light = _tone_map(light)
            strip[:] = (_to_srgb_signal(light.clip(0, 1)) * 255).round().T
        return Image.fromarray(pixels)

    return convert


def _to_light(signal: _Floats, curve: float | str) -> _Floats:
    if not isinstance(curve, str):
        return signal**curve
    if curve == "pq":  # BT.2100, as is the next
        root = signal ** (1 / 78.84375)
        share = ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
        return share * 10_000 / _PAPER_WHITE_NITS
    if curve == "hlg":
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, upper)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _to_srgb_signal(light: _Floats) -> _Floats:
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


def _tone_map(light: _Floats) -> _Floats:
    """Scales the three channels together, which keeps the hue."""
    excess, room = (light.max(0) - _KNEE).clip(0), 1 - _KNEE
    return light * ((_KNEE + room * excess / (room + excess)) / (_KNEE + excess))


def _to_xyz(primaries: tuple[float, ...]) -> _Floats:
    x, y = np.reshape(primaries, (4, 2)).T
    points = np.stack([x, y, 1 - x - y]) / y
    return points[:, 1:] * np.linalg.solve(points[:, 1:], points[:, 0])


def _to_cones(primaries: tuple[float, ...]) -> _Floats:
    """Relative to the space's own white, to which the eye adapts."""
    cones = _BRADFORD @ _to_xyz(primaries)
    return cones / cones.sum(1, keepdims=True)
