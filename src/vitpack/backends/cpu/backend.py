"""The back end's operations as calls into the C++ core, on NumPy arrays."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from vitpack.arrays.dtypes import HostArray, as_bfloat16, as_float32, named
from vitpack.arrays.interop import Array, to_numpy
from vitpack.backends.base import FEATURE_DTYPES, Backend, Dense, Norm, Rotary
from vitpack.backends.cpu import abi, memory
from vitpack.backends.cpu.library import Core
from vitpack.spec import Packing, Precision
from vitpack.system.hardware import compute_threads


@dataclass(frozen=True)
class PackedLayer:
    weights: abi.Weights
    memory: tuple[HostArray, ...]  # what `weights` points into
    inputs: int
    outputs: int
    activation: int


class CpuBackend(Backend[PackedLayer]):
    def __init__(self, core: Core, build: str, precision: Precision) -> None:
        super().__init__("cpu", precision)
        self.name = f"C++ core, {build}"
        # Enough rows to keep every thread busy, and few enough to stay in the last-level cache.
        # AVX-512 is through them so soon that the Python between its calls would show.
        least = 1600 if build.startswith("avx512") else 800
        self.token_budget = max(least, 200 * compute_threads())
        self._core, self._dtype = core, named(FEATURE_DTYPES[precision])
        # For attention, and the layers that an 8-bit precision leaves out.
        self._unquantized = abi.PRECISIONS["int16" if precision == "int8" else precision]
        self._weights, self._results = memory.Arena(), memory.Recycler()

    def computing(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")  # a result that is not finite is refused later

    def upload(self, parts: Sequence[Array]) -> HostArray:
        return self.concatenate([to_numpy(part) for part in parts])

    def download(self, rows: HostArray) -> Iterable[HostArray]:
        return rows

    def concatenate(self, parts: Sequence[HostArray], axis: int = 0) -> HostArray:
        if any(part.dtype != parts[0].dtype for part in parts):
            parts = list(map(as_float32, parts))
        return np.ascontiguousarray(np.concatenate(parts, axis))

    def cast(self, x: HostArray, dtype: str) -> HostArray:
        return {"float32": as_float32, "bfloat16": as_bfloat16}[dtype](x)

    def lookup(self, table: HostArray) -> Callable[[HostArray], HostArray]:
        return lambda indices: as_float32(table[indices])

    def pack(self, dense: Dense) -> PackedLayer:
        precision = abi.PRECISIONS[self.precision] if dense.quantize else self._unquantized
        weight, bias = dense.weight, dense.bias
        outputs, inputs = weight.shape
        if dense.gated:
            outputs //= 2
            weight = _interleave_gates(weight)
            bias = None if bias is None else _interleave_gates(bias[:, None])[:, 0]
        columns = len(weight) + -len(weight) % abi.BLOCK
        column_bytes = self._core.column_bytes(precision, inputs)
        panels = self._weights.matrix(columns, column_bytes, np.dtype(np.uint8))
        per_column = np.zeros((3, columns), np.float32)  # bias, scales and sums
        if bias is not None:
            per_column[0, : len(bias)] = as_float32(bias)
        pointers = [array.ctypes.data for array in (panels, *per_column)]
        weights = abi.Weights(*pointers, columns, dense.gated, precision)
        self._core.call("pack", abi.Matrix.of(weight), weights)
        activation = abi.ACTIVATIONS[dense.activation]
        return PackedLayer(weights, (panels, per_column), inputs, outputs, activation)

    def norm(self, x: HostArray, norm: Norm) -> HostArray:
        result = np.empty(x.shape, np.float32)
        self._core.call("norm", abi.Matrix.of(x), _describe(norm), abi.Matrix.of(result))
        return result

    def linear(self, x: HostArray, layer: PackedLayer, norm: Norm | None = None) -> HostArray:
        result = self._results.matrix(len(x), layer.outputs, self._dtype)
        return self._multiply(x, layer, norm, result, False)

    def output_linear(
        self, x: HostArray, layer: PackedLayer, residual: HostArray | None = None
    ) -> HostArray:
        result = np.empty((len(x), layer.outputs), np.float32) if residual is None else residual
        return self._multiply(x, layer, None, result, residual is not None)

    def attention(
        self,
        queries: HostArray,
        keys: HostArray,
        values: HostArray,
        packing: Packing,
        head_dim: int,
        scale: float,
        rotary: Rotary | None = None,
    ) -> HostArray:
        result = self._results.matrix(len(queries), queries.shape[1], self._dtype)
        matrices = [abi.Matrix.of(x) for x in (queries, keys, values, result)]
        spans = _spans(packing)
        tables = (None, None) if rotary is None else (rotary.cosines, rotary.sines)
        heads = queries.shape[1] // head_dim
        settings = (len(spans), heads, packing.causal, scale, self._unquantized)
        call = abi.Attention(*matrices, spans.ctypes.data, *map(_address, tables), *settings)
        self._core.call("attention", call)
        return result

    def _multiply(
        self, x: HostArray, layer: PackedLayer, norm: Norm | None, result: HostArray, add: bool
    ) -> HostArray:
        assert x.shape[1] == layer.inputs and result.shape == (len(x), layer.outputs)
        assert result.flags.c_contiguous and (result.dtype == np.float32 or not add)
        operands = abi.Matrix.of(x), _describe(norm), layer.weights
        self._core.call("linear", *operands, layer.activation, add, abi.Matrix.of(result))
        return result


def _interleave_gates(weight: HostArray) -> HostArray:
    """Puts each gate in the same block of columns as the value that it multiplies."""
    half_block, inputs = abi.BLOCK // 2, weight.shape[1]
    halves = weight.reshape(2, -1, inputs)
    if missing := -halves.shape[1] % half_block:
        halves = np.concatenate([halves, np.zeros((2, missing, inputs), weight.dtype)], axis=1)
    return halves.reshape(2, -1, half_block, inputs).swapaxes(0, 1).reshape(-1, inputs)


def _address(floats: HostArray | None) -> int | None:
    assert floats is None or (floats.flags.c_contiguous and floats.dtype == np.float32)
    return None if floats is None else floats.ctypes.data


def _describe(norm: Norm | None) -> abi.Norm:
    if norm is None:
        return abi.Norm()
    return abi.Norm(_address(norm.weight), _address(norm.bias), norm.epsilon)


@lru_cache(maxsize=16)
def _spans(packing: Packing) -> HostArray:
    first_queries = list(accumulate(packing.queries, initial=0))[:-1]
    columns = [first_queries, packing.queries, packing.starts, packing.kv_lengths]
    return np.ascontiguousarray(np.array(columns, np.int64).T)
