"""The weights with which PyTorch's `interpolate` resizes one axis."""

import numpy as np

from vitpack.arrays.dtypes import HostArray
from vitpack.spec import Interpolation


def taps(kind: Interpolation, length: int, count: int) -> tuple[HostArray, HostArray]:
    """For each tap and each of `count` outputs, the place that it reads and its float32 weight."""
    centres = (np.arange(count) + 0.5) * (length / count) - 0.5
    if kind.startswith("aligned"):
        centres = np.linspace(0, length - 1, count)
    antialiased, cubic = kind.startswith("antialiased"), kind.endswith("bicubic")
    stretch = max(1.0, length / count) if antialiased else 1.0
    reach = stretch * (2 if cubic else 1)
    places = np.floor(centres - reach).astype(int) + 1 + np.arange(np.ceil(2 * reach))[:, None]
    distances = np.abs(places - centres) / stretch
    # With antialiasing PyTorch follows Pillow, in the slope and in dropping taps beyond the edge.
    weights = (
        _cubic(distances, -0.5 if antialiased else -0.75) if cubic else 1 - distances.clip(0, 1)
    )
    if antialiased:
        weights *= (places >= 0) & (places < length)
        weights /= weights.sum(0)
    return places.astype(int).clip(0, length - 1), weights.astype(np.float32)


def _cubic(x: HostArray, slope: float) -> HostArray:
    near = ((slope + 2) * x - (slope + 3)) * x * x + 1
    far = (((x - 5) * x + 8) * x - 4) * slope
    return np.where(x <= 1, near, far * (x < 2))
