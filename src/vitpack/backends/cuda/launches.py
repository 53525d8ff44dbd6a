"""Shapes, tiles and buffers for the kernels."""

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vitpack.backends.base import Norm, Rotary
from vitpack.backends.cuda import kernels
from vitpack.backends.pytorch.fp8 import FP8
from vitpack.spec import Activation

_ALIGNMENT = 16  # bytes, for the start of every row of a tensor descriptor


def aligned_empty(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    padded = columns + -columns % (_ALIGNMENT // dtype.itemsize)
    matrix = torch.empty(rows, padded, dtype=dtype, device=device)
    return matrix if padded == columns else matrix[:, :columns]


def is_aligned(x: Tensor) -> bool:
    return x.stride(1) == 1 and not (x.stride(0) * x.itemsize | x.data_ptr()) % _ALIGNMENT


def aligned_copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return aligned_empty(len(x), x.shape[1], dtype, x.device).copy_(x)


def prepare_rows(x: Tensor, norm: Norm | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """`x` as an operand in `dtype`; and for fp8, each row's scale."""
    if norm is None and x.dtype == dtype and is_aligned(x):
        return x, None
    x = x if x.stride(1) == 1 else x.contiguous()
    rows, width = x.shape
    result = aligned_empty(rows, width, dtype, x.device)
    scales = x.new_empty(rows, dtype=torch.float32) if dtype == FP8 else None
    weight, bias, epsilon = (norm.weight, norm.bias, norm.epsilon) if norm else (None, None, 0.0)
    padded = triton.next_power_of_2(width)
    strides = x.stride(0), result.stride(0)
    kernels.prepare_rows[(rows,)](
        x, weight, bias, result, scales, *strides, epsilon, width, padded, num_warps=_warps(padded)
    )
    return result, scales


def _warps(width: int) -> int:
    return min(8, max(1, width // 512))


def product(
    operands: tuple[Tensor, Tensor],
    scales: tuple[Tensor | None, Tensor | None],
    bias: Tensor | None,
    result: Tensor,
    activation: Activation | None = None,
    gated: bool = False,
    accumulate: bool = False,
) -> None:
    x, weight = operands
    (rows, depth), columns = x.shape, len(weight)
    tall, wide, warps, stages = _tile(rows, columns)
    deep = 128 // x.itemsize
    kernels.product[(triton.cdiv(rows, tall) * triton.cdiv(columns, wide),)](
        TensorDescriptor.from_tensor(x, [tall, deep]),
        TensorDescriptor.from_tensor(weight, [wide, deep]),
        TensorDescriptor.from_tensor(result, [tall, wide // 2 if gated else wide]),
        bias,
        *scales,
        *(rows, columns, depth, activation, gated, accumulate, tall, wide, deep),
        num_warps=warps,
        num_stages=stages,
    )


def _tile(rows: int, columns: int) -> tuple[int, int, int, int]:
    """Rows, columns, warps and pipeline stages. A small product needs small tiles to fill a GPU."""
    return (128, 128, 4, 3) if rows * columns >= 100 * 128 * 128 else (64, 64, 4, 4)


def rope(queries: Tensor, keys: Tensor, rotary: Rotary) -> None:
    (rows, width), half_head = queries.shape, rotary.cosines.shape[1]
    tensors, pairs = (
        (queries, keys, rotary.cosines, rotary.sines),
        triton.next_power_of_2(width // 2),
    )
    strides = queries.stride(0), keys.stride(0)
    kernels.rope[(rows,)](*tensors, *strides, width, half_head, pairs, num_warps=_warps(2 * pairs))
