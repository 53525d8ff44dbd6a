"""The definition of int8: rotate both sides of a matmul, then round each row to 8 bits.

The rotation spreads a few huge channels over their block, so one scale serves a whole row and no
calibration is needed.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

ROTATION_BLOCK = 64


@cache
def _hadamard(device: torch.device) -> Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32, device=device)
    matrix = pair
    while len(matrix) < ROTATION_BLOCK:
        matrix = torch.kron(pair, matrix)
    return matrix


def rotate(rows: Tensor) -> Tensor:
    """Pads rows to whole blocks and mixes each. A matmul of two results is 64 times too large."""
    padded = functional.pad(rows.float(), (0, -rows.shape[1] % ROTATION_BLOCK))
    blocks = padded.unflatten(1, (-1, ROTATION_BLOCK))
    return (blocks @ _hadamard(rows.device)).flatten(1)


def _quantize(rows: Tensor, scale: Tensor) -> Tensor:
    return (rows * torch.where(scale > 1e-30, 1 / scale, 0)).round_()


@dataclass(frozen=True)
class Int8Weight:
    """Symmetric, with one scale for each output."""

    quantized: Tensor
    scales: Tensor
    sums: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> "Int8Weight":
        rotated = rotate(weight)
        scale = rotated.abs().amax(1, keepdim=True) / 127
        quantized = _quantize(rotated, scale)
        return cls(quantized.to(torch.int8), scale[:, 0] / ROTATION_BLOCK, quantized.sum(1))

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ weight.T` in float32, with one scale and one offset for each row of `x`."""
        rotated = rotate(x)
        low = rotated.amin(1, keepdim=True).clamp_max(0)
        scale = (rotated.amax(1, keepdim=True).clamp_min(0) - low) / 255
        products = _quantize(rotated - low, scale) @ self.quantized.float().T
        return (products * scale + self.sums * low) * self.scales
