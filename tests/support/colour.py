"""Profiles and signals built from the standards' published numbers."""

import struct

import numpy as np
from PIL import Image

# From linear RGB to XYZ under D50, as ICC profiles hold it.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
P3 = np.array([[0.5151, 0.2920, 0.1571], [0.2412, 0.6922, 0.0666], [-0.0011, 0.0419, 0.7841]])
PROPHOTO = np.array([[0.7977, 0.1352, 0.0313], [0.2880, 0.7119, 0.0001], [0, 0, 0.8249]])
BT2020 = np.array([[0.6735, 0.1657, 0.1250], [0.2790, 0.6753, 0.0456], [-0.0019, 0.0300, 0.7969]])
D50 = (0.9642, 1.0, 0.8249)


def light_of(image, space=SRGB):
    """An sRGB image's linear light, in the primaries of `space`."""
    signal = np.asarray(image) / 255
    light = np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light if light.ndim == 2 else (light @ np.linalg.solve(space, SRGB).T).clip(0)


def srgb_signal(light):
    return np.where(light < 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


def pq_signal(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg_signal(nits):
    shown = nits / 1000
    scene = shown * (shown @ [0.2627, 0.6780, 0.0593]).clip(1e-9)[..., None] ** (-1 / 6)
    upper = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


def as_image(signal):
    return Image.fromarray((signal.clip(0, 1) * 255).round().astype(np.uint8))


def _fixed(*values):
    return struct.pack(f">{len(values)}i", *(round(value * 65536) for value in values))


def _curve(gamma):
    return b"curv" + struct.pack(">IIH2x", 0, 1, round(gamma * 256))


def _profile(kind, tags):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _fixed(*D50), **tags}
    start, table, body = 132 + 12 * len(tags), b"", b""
    for name, content in tags.items():
        table += name + struct.pack(">II", start + len(body), len(content))
        body += content
    header = struct.pack(">I4xI", start + len(body), 0x02100000) + kind + bytes(12) + b"acsp"
    header = (header.ljust(68, b"\0") + _fixed(*D50)).ljust(128, b"\0")
    return header + struct.pack(">I", len(tags)) + table + body


def rgb_profile(space, gamma):
    tags = {}
    for letter, column in zip((b"r", b"g", b"b"), space.T, strict=True):
        tags |= {letter + b"XYZ": b"XYZ \0\0\0\0" + _fixed(*column), letter + b"TRC": _curve(gamma)}
    return _profile(b"mntrRGB XYZ ", tags)


def grey_profile(gamma):
    return _profile(b"mntrGRAYXYZ ", {b"kTRC": _curve(gamma)})


def press_profile():
    """Of a press whose inks are all grey: lightness falls evenly with cyan, to 0."""
    lightness = np.repeat([255, 0], 8)
    grid = np.stack([lightness, *np.full((2, 16), 128)], 1).astype(np.uint8).tobytes()
    ramp, identity = bytes(range(256)), _fixed(*np.eye(3).ravel())
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + grid + ramp * 3
    return _profile(b"prtrCMYKLab ", {b"A2B0": table})
