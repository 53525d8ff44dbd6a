"""The portable back end with int8 rounded as the builds without VNNI round it: in groups."""

from dataclasses import dataclass, replace

import torch

from vitpack.backends.pytorch.portable import PortableBackend
from vitpack.backends.pytorch.quantized import ROTATION_BLOCK, rotate


def _groups(rows):
    """`[row, block, 8 words' worth, group, pair]`."""
    return rotate(rows).unflatten(1, (-1, 8, 4, 2))


def _least_scales(groups, length, peaks):
    lengths = (groups.square().sum((2, 4), keepdim=True) + 1e-30).sqrt()
    return torch.maximum(lengths / length, peaks.amax((2, 4), keepdim=True) / 126.99)


@dataclass
class GroupedWeight:
    rounded: torch.Tensor

    @classmethod
    def of(cls, weight):
        groups = _groups(weight)
        peaks = torch.maximum(groups.abs(), groups.sum(4, keepdim=True).abs())
        scale = _least_scales(groups, 190, peaks).amax((1, 3), keepdim=True)
        return cls(((groups / scale).round() * scale).flatten(1) / ROTATION_BLOCK)

    def multiply(self, x):
        groups = _groups(x)
        least = _least_scales(groups, 168, groups.abs())
        unit = least.amax((1, 3), keepdim=True) / (65535 // (4 * groups.shape[1]) - 1)
        scales = (least / unit + 0.501).round() * unit
        return ((groups / scales).round() * scales).flatten(1) @ self.rounded.T


class GroupedInt8Backend(PortableBackend):
    def pack(self, dense):
        layer = super().pack(dense)
        return replace(layer, weight=GroupedWeight.of(dense.weight)) if dense.quantize else layer
