"""A linear layer as the CUDA kernels read it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from vitpack.arrays.interop import to_torch
from vitpack.backends.base import Clipping, Dense
from vitpack.backends.cuda.launches import INT8_ROWS, aligned_copy
from vitpack.backends.pytorch.portable import PortableLayer
from vitpack.backends.pytorch.quantized import FP8, Int8Weight, ScaledRows
from vitpack.spec import Activation, Precision


@dataclass(frozen=True)
class CudaLayer:
    weight: Tensor  # each gate's row lies before that of its value
    scales: Tensor | None  # in 8 bits; int8 has the sums of its quantized values in a second row
    bias: Tensor | None
    activation: Activation | None
    gated: bool
    columns: int  # of the matmul; an int8 weight has rows of zeros beyond them
    clipping: Clipping | None  # the back end applies it around the kernels

    @classmethod
    def of(
        cls, dense: Dense, device: torch.device, precision: Precision, dtype: torch.dtype
    ) -> "CudaLayer":
        in_int8 = dense.quantize and precision == "int8"
        weight, scales, bias = to_torch(dense.weight).to(device), None, None
        if dense.bias is not None:
            bias = to_torch(dense.bias).to(device, torch.float32 if in_int8 else dtype, copy=True)
        if dense.gated:
            weight, bias = _interleave(weight), None if bias is None else _interleave(bias)
        columns = len(weight)
        if in_int8:
            int8 = Int8Weight.of(weight)
            weight = functional.pad(int8.quantized, (0, 0, 0, -columns % INT8_ROWS)).contiguous()
            scales = torch.stack([int8.scales, int8.sums])
        elif dense.quantize and precision == "fp8":
            fp8 = ScaledRows.of(weight, FP8)
            weight, scales = aligned_copy(fp8.quantized, FP8), fp8.scales
        else:
            weight = aligned_copy(weight, dtype)
        return cls(weight, scales, bias, dense.activation, dense.gated, columns, dense.clipping)

    @property
    def outputs(self) -> int:
        return self.columns // (1 + self.gated)

    def as_portable(self) -> PortableLayer:
        def in_order(rows: Tensor) -> Tensor:
            rows = rows[: self.columns]
            return rows.unflatten(0, (-1, 2)).transpose(0, 1).flatten(0, 1) if self.gated else rows

        weight: Tensor | Int8Weight | ScaledRows
        if self.scales is None:
            weight = in_order(self.weight)
        elif self.weight.dtype == FP8:
            weight = ScaledRows(in_order(self.weight), in_order(self.scales))
        else:
            weight = Int8Weight(in_order(self.weight), *map(in_order, self.scales))
        bias = None if self.bias is None else in_order(self.bias)
        return PortableLayer(weight, bias, self.activation, self.gated)


def _interleave(rows: Tensor) -> Tensor:
    return torch.stack(rows.chunk(2), dim=1).flatten(0, 1)
