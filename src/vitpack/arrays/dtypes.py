"""The narrow floats that NumPy lacks, held as opaque bytes so that no arithmetic can misread them.

ml_dtypes has them, but takes longer to import than a whole search takes to run.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

HostArray = NDArray[Any]
Vectors = NDArray[np.float32]

BFLOAT16 = np.dtype("V2")
_FP8_MANTISSA_BITS = {"float8_e4m3fn": 3, "float8_e5m2": 2, "float8_e8m0fnu": 0}
_NARROW = {"bfloat16": BFLOAT16, **{name: np.dtype([(name, "V1")]) for name in _FP8_MANTISSA_BITS}}
_NAMES = {dtype: name for name, dtype in _NARROW.items()}


def named(name: str) -> np.dtype[Any]:
    """By PyTorch's name for it."""
    return _NARROW[name] if name in _NARROW else np.dtype(name)


def name_of(dtype: np.dtype[Any]) -> str:
    return _NAMES.get(dtype, dtype.name)


def is_narrow(name: str) -> bool:
    return name in _NARROW


def as_float32(array: HostArray) -> HostArray:
    """Always a new, contiguous array."""
    if array.dtype == BFLOAT16:
        bits = array.view(np.uint16).astype(np.uint32, order="C")
        bits <<= 16
        return bits.view(np.float32)
    if array.dtype in _NAMES:
        return np.array(_fp8_values(_NAMES[array.dtype])[array.view(np.uint8)], order="C")
    return array.astype(np.float32, order="C")


def as_bfloat16(array: HostArray) -> HostArray:
    """Rounded to nearest even."""
    floats = as_float32(array)
    bits, not_numbers = floats.view(np.uint32), np.isnan(floats)
    bits += 0x7FFF + (bits >> 16 & 1)
    bits[not_numbers] = 0x7FC0_0000
    return (bits >> 16).astype(np.uint16).view(BFLOAT16)


@cache
def _fp8_values(name: str) -> HostArray:
    """What each of the 256 bytes stands for."""
    byte, width = np.arange(256), _FP8_MANTISSA_BITS[name]
    if not width:
        return np.where(byte == 255, np.nan, 2.0 ** (byte - 127)).astype(np.float32)
    exponent, mantissa = np.divmod(byte % 128, 2**width)
    bias, top = 2 ** (6 - width) - 1, exponent == exponent.max()
    values = ((exponent > 0) + mantissa / 2**width) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if name.endswith("fn"):  # finite, but for one NaN
        values[top & (mantissa == mantissa.max())] = np.nan
    else:
        values[top] = np.where(mantissa[top], np.nan, np.inf)
    return np.where(byte < 128, values, -values).astype(np.float32)
