"""The structures of core/abi.h, for ctypes."""

from ctypes import POINTER, Structure, c_double, c_int64, c_void_p

import numpy as np

from vitpack.arrays.dtypes import BFLOAT16, HostArray, as_float32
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
    def of(cls, array: HostArray) -> "Matrix":
        """Describes `array`, or a copy where the core cannot read it as it is."""
        is_bf16 = array.dtype == BFLOAT16
        if not is_bf16 and array.dtype != np.float32:
            array = as_float32(array)
        elif array.strides[1] != array.itemsize or not array.flags.aligned:
            array = array.copy(order="C")
        matrix = cls(array.ctypes.data, *array.shape, array.strides[0] // array.itemsize, is_bf16)
        matrix.owner = array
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


_MATRIX, _NORM = POINTER(Matrix), POINTER(Norm)
_WEIGHTS, _WORKSPACE = POINTER(Weights), POINTER(Workspace)
SIGNATURES: dict[str, list[type]] = {
    "column_bytes": [c_int64, c_int64],
    "pack": [_MATRIX, _WEIGHTS, _WORKSPACE],
    "linear": [_MATRIX, _NORM, _WEIGHTS, c_int64, c_int64, _MATRIX, _WORKSPACE],
    "norm": [_MATRIX, _NORM, _MATRIX, _WORKSPACE],
    "attention": [POINTER(Attention), _WORKSPACE],
}
