"""The definition of fp8: both sides of a matmul in e4m3, with one scale for each row."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Fp8Rows:
    quantized: Tensor
    scales: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Fp8Rows":
        scales = rows.float().abs().amax(1).clamp_min(1e-20) / torch.finfo(FP8).max
        return cls((rows / scales[:, None]).to(FP8), scales)

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ self.T` in float32."""
        other = Fp8Rows.of(x)
        return (
            other.quantized.float() @ self.quantized.float().T * other.scales[:, None] * self.scales
        )
