"""The definitions of int8, int16 and fp8: both sides of a matmul are rounded, with a scale a row.

int8 rotates them first. That spreads a few huge channels over their block, so one scale serves a
whole row and no calibration is needed.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

ROTATION_BLOCK = 64
FP8 = torch.float8_e4m3fn
_LARGEST = 32767
_LONGEST = 46340  # an int16 row is shorter than the square root of 2^31, so no sum can overflow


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


@dataclass(frozen=True)
class ScaledRows:
    """In int16 or fp8."""

    quantized: Tensor
    scales: Tensor

    @classmethod
    def of(cls, rows: Tensor, dtype: torch.dtype) -> "ScaledRows":
        rows, padded = rows.float(), rows.shape[1] + -rows.shape[1] % 64
        if dtype == FP8:
            scales = rows.abs().amax(1).clamp_min(1e-20) / torch.finfo(FP8).max
            return cls((rows / scales[:, None]).to(FP8), scales)
        before_rounding = 0.999 * _LONGEST - 0.5 * padded**0.5
        lengths = (rows.square().sum(1) + 1e-30).sqrt()
        scales = torch.maximum(lengths / before_rounding, rows.abs().amax(1) / _LARGEST)
        return cls((rows / scales[:, None]).round_().to(dtype), scales)

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ self.T` in float32."""
        other = ScaledRows.of(x, self.quantized.dtype)
        products = other.quantized.float() @ self.quantized.float().T
        return products * other.scales[:, None] * self.scales
