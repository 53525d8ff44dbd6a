"""The definitions of int16 and fp8: both sides of a matmul are rounded, with a scale a row."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_LONGEST = 46340  # an int16 row is shorter than the square root of 2^31, so no sum can overflow


@dataclass(frozen=True)
class ScaledRows:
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
        scales = torch.maximum(lengths / before_rounding, rows.abs().amax(1) / 32767)
        return cls((rows / scales[:, None]).round_().to(dtype), scales)

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ self.T` in float32."""
        other = ScaledRows.of(x, self.quantized.dtype)
        products = other.quantized.float() @ self.quantized.float().T
        return products * other.scales[:, None] * self.scales
