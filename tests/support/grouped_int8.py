"""The portable back end with int8 rounded as the builds without VNNI round it: in groups."""

from dataclasses import dataclass, replace

import torch

from vitpack.backends.pytorch.int8 import ROTATION_BLOCK, rotate
from vitpack.backends.pytorch.portable import PortableBackend


def _groups(rows):
    """`[row, block, 8 words' worth, group, pair]`."""
    return rotate(rows).unflatten(1, (-1, 8, 4, 2))


def _least_steps(groups, length, peaks):
    lengths = (groups.square().sum((2, 4), keepdim=True) + 1e-30).sqrt()
    return torch.maximum(lengths / length, peaks.amax((2, 4), keepdim=True) / 126.99)


@dataclass
class GroupedWeight:
    rounded: torch.Tensor

    @classmethod
    def of(cls, weight):
        groups = _groups(weight)
        peaks = torch.maximum(groups.abs(), groups.sum(4, keepdim=True).abs())
        step = _least_steps(groups, 190, peaks).amax((1, 3), keepdim=True)
        return cls(((groups / step).round() * step).flatten(1) / ROTATION_BLOCK)

    def multiply(self, x):
        groups = _groups(x)
        least = _least_steps(groups, 168, groups.abs())
        unit = least.amax((1, 3), keepdim=True) / (65535 // (4 * groups.shape[1]) - 1)
        steps = (least / unit + 0.501).round() * unit
        return ((groups / steps).round() * steps).flatten(1) @ self.rounded.T


class GroupedInt8Backend(PortableBackend):
    def pack(self, dense):
        layer = super().pack(dense)
        return replace(layer, weight=GroupedWeight.of(dense.weight)) if dense.quantize else layer
