"""The structures of core/abi.h, for ctypes."""

from ctypes import Structure, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from vitpack.spec import Activation, Precision

PRECISIONS: dict[Precision, int] = {"float32": 0, "bfloat16": 1, "int8": 2, "int16": 3}
ACTIVATIONS: dict[Activation | None, int] = {
    None: 0,
    "gelu": 1,
    "gelu_tanh": 2,
    "quick_gelu": 3,
    "silu": 4,
}
BLOCK = 64  # both dimensions of a packed weight are padded to this
MOST_THREADS = 512


class Matrix(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("rows", c_int64),
        ("columns", c_int64),
        ("stride", c_int64),
        ("is_bf16", c_int64),
    )

    @classmethod
    def of(cls, tensor: Tensor) -> "Matrix":
        """Describes `tensor`, or a copy where the core cannot read it as it is."""
        if tensor.dtype not in (torch.float32, torch.bfloat16):
            tensor = tensor.float()
        if tensor.stride(1) != 1:
            tensor = tensor.contiguous()
        is_bf16 = tensor.dtype == torch.bfloat16
        matrix = cls(tensor.data_ptr(), *tensor.shape, tensor.stride(0), is_bf16)
        matrix.owner = tensor
        return matrix


class Norm(Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p), ("epsilon", c_double))


class Weights(Structure):
    _fields_ = (
        ("panels", c_void_p),
        ("bias", c_void_p),
        ("scales", c_void_p),
        ("sums", c_void_p),
        ("columns", c_int64),
        ("gated", c_int64),
        ("precision", c_int64),
    )


class Attention(Structure):
    _fields_ = (
        ("queries", Matrix),
        ("keys", Matrix),
        ("values", Matrix),
        ("output", Matrix),
        ("spans", c_void_p),
        ("cosines", c_void_p),
        ("sines", c_void_p),
        ("span_count", c_int64),
        ("heads", c_int64),
        ("causal", c_int64),
        ("scale", c_double),
        ("precision", c_int64),
    )


class Workspace(Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_int64), ("threads", c_int64))
