"""The definition of int16: round each row, on both sides of a matmul, to 16-bit integers.

A row is scaled to a length under the square root of 2^31, so no sum of products can overflow.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_LONGEST = 46340


@dataclass(frozen=True)
class Int16Rows:
    quantized: Tensor
    scales: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Int16Rows":
        rows, padded = rows.float(), rows.shape[1] + -rows.shape[1] % 64
        before_rounding = 0.999 * _LONGEST - 0.5 * padded**0.5
        lengths = (rows.square().sum(1) + 1e-30).sqrt()
        scales = torch.maximum(lengths / before_rounding, rows.abs().amax(1) / 32767)
        return cls((rows / scales[:, None]).round_().to(torch.int16), scales)

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ self.T` in float32."""
        other = Int16Rows.of(x)
        return (
            other.quantized.float() @ self.quantized.float().T * other.scales[:, None] * self.scales
        )
