"""The back end's operations as calls into the C++ core, on NumPy arrays."""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from ctypes import Structure, addressof
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from cachetools import LRUCache

from vitpack.arrays.dtypes import HostArray, as_bfloat16, as_float32, named
from vitpack.arrays.interop import Array, to_numpy
from vitpack.backends.base import FEATURE_DTYPES, Backend, Blocks, Dense, Norm, Rotary
from vitpack.backends.cpu import abi, memory
from vitpack.backends.cpu.library import Core
from vitpack.backends.cpu.recording import Recording, Rows, describe_packing
from vitpack.spec import Packing, Precision
from vitpack.system.hardware import compute_threads

_FLOAT32 = np.dtype(np.float32)
_MANY_THREADS = 8
_SMALL_COPY = 1 << 18  # bytes, for which the threads are not worth calling

Operand = HostArray | Rows


@dataclass(frozen=True)
class PackedLayer:
    weights: abi.Weights
    memory: tuple[HostArray, ...]  # what `weights` points into
    inputs: int
    outputs: int


class CpuBackend(Backend[PackedLayer]):
    def __init__(self, core: Core, build: str, precision: Precision) -> None:
        super().__init__("cpu", precision)
        self.name = f"C++ core, {build}"
        # Enough rows that every thread has items of its own, and the Python around them is small.
        least = 1600 if build.startswith(("avx512", "amx")) else 800
        self.token_budget = max(least, 400 * compute_threads())
        self.core, self._dtype = core, named(FEATURE_DTYPES[precision])
        # For attention, and the layers that an 8-bit precision leaves out.
        self._unquantized = abi.PRECISIONS["int16" if precision == "int8" else precision]
        self._weights = memory.Arena()
        self._recordings: LRUCache[Hashable, Recording] = LRUCache(64)
        self._recording = threading.Lock()

    def wants_own_thread(self) -> bool:
        return compute_threads() >= _MANY_THREADS

    def computing(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")  # a result that is not finite is refused later

    def upload(self, parts: Sequence[Array]) -> HostArray:
        return self.concatenate([to_numpy(part) for part in parts])

    def upload_pixels(self, parts: Sequence[Array], gain: HostArray, offset: HostArray) -> Array:
        on_host = [to_numpy(part) for part in parts]
        if all(part.dtype == np.uint8 for part in on_host):
            return self._join(on_host, _address(gain), _address(offset))
        pixels = self.concatenate(on_host)
        pixels = pixels if pixels.dtype == _FLOAT32 else as_float32(pixels)
        pixels *= gain
        pixels += offset
        return pixels

    def download(self, rows: HostArray) -> Iterable[HostArray]:
        return rows

    def concatenate(self, parts: Sequence[HostArray], axis: int = 0) -> HostArray:
        if any(part.dtype != parts[0].dtype for part in parts):
            parts = list(map(as_float32, parts))
        are_rows = axis == 0 and parts[0].ndim == 2 and parts[0].dtype == np.float32
        if are_rows and sum(part.nbytes for part in parts) > _SMALL_COPY:
            return self._join(parts)
        return np.ascontiguousarray(np.concatenate(parts, axis))

    def _join(self, parts: Sequence[HostArray], *scaling: int | None) -> HostArray:
        parts, width = [np.ascontiguousarray(part) for part in parts], parts[0].shape[1]
        assert all(part.shape[1:] == (width,) for part in parts)
        *starts, rows = accumulate(map(len, parts), initial=0)
        table = np.array([[part.ctypes.data for part in parts], starts], np.int64).T.copy()
        result = np.empty((rows, width), np.float32)
        call = abi.ConcatenateCall(table.ctypes.data, len(parts), *scaling, output=_matrix(result))
        self.core.call("concatenate", call)
        return result

    def cast(self, x: Operand, dtype: str) -> Operand:
        if isinstance(x, Rows):
            return self._normalize(x, None, x.recording.new_rows(x.width, named(dtype)))
        return {"float32": as_float32, "bfloat16": as_bfloat16}[dtype](x)

    def indices(self, values: Sequence[int]) -> HostArray:
        return np.array(values, np.int64)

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
        column_bytes = self.core.column_bytes(precision, inputs)
        panels = self._weights.matrix(columns, column_bytes, np.dtype(np.uint8))
        per_column = np.zeros((3, columns), np.float32)  # bias, scales and sums
        if bias is not None:
            per_column[0, : len(bias)] = as_float32(bias)
        clipping = np.array(dense.clipping or (), np.float32)
        weights = abi.Weights(
            *(array.ctypes.data for array in (panels, *per_column)),
            *(columns, dense.gated, precision, abi.ACTIVATIONS[dense.activation]),
            dense.clipping and _address(clipping),
        )
        self.core.call("pack", abi.Matrix.of(weight), weights)
        return PackedLayer(weights, (panels, per_column, clipping), inputs, outputs)

    def norm(self, x: Operand, norm: Norm) -> Operand:
        return self._normalize(x, norm, self._new_rows(x, x.shape[1], _FLOAT32))

    def add_norm(self, x: Operand, norm: Norm, residual: Operand, scale: float = 1) -> Operand:
        return self._normalize(x, norm, residual, True, scale)

    def linear(
        self,
        x: Operand,
        layer: PackedLayer,
        norm: Norm | None = None,
        times: Operand | None = None,
    ) -> Operand:
        return self._multiply(x, layer, self._new_rows(x, layer.outputs, self._dtype), norm, times)

    def output_linear(
        self, x: Operand, layer: PackedLayer, residual: Operand | None = None
    ) -> Operand:
        result = self._new_rows(x, layer.outputs, _FLOAT32) if residual is None else residual
        return self._multiply(x, layer, result, add=residual is not None)

    def attention(
        self,
        queries: Operand,
        keys: Operand,
        values: Operand,
        packing: Packing,
        head_dim: int,
        scale: float,
        rotary: Rotary | None = None,
        norms: Sequence[Norm] = (),
        distance_bias: HostArray | None = None,
    ) -> Operand:
        result = self._new_rows(queries, queries.shape[1], self._dtype)
        tables = (None, None) if rotary is None else (rotary.cosines, rotary.sines)
        matrices = list(map(_matrix, (queries, keys, values, result, *tables)))
        described = describe_packing(packing)
        call = abi.AttentionCall(
            *matrices,
            result.recording.place_of(packing)
            if isinstance(result, Rows)
            else addressof(described),
            *map(_describe, [*norms, None, None, None][:3]),
            *(head_dim, scale, self._unquantized, _address(distance_bias)),
            0 if distance_bias is None else distance_bias.shape[1] // 2,
        )
        return self._run("attention", call, result, 2 * max(packing.lengths))

    def replay(
        self,
        key: Hashable,
        blocks: Blocks,
        x: HostArray,
        packings: Sequence[Packing],
        rotaries: Sequence[Rotary],
        head_dim: int,
    ) -> list[HostArray]:
        with self._recording:
            if (recording := self._recordings.get(key)) is None:
                recording = self._recordings[key] = Recording(
                    blocks, x.shape[1], packings, rotaries
                )
        return recording.replay(self.core, x, packings, rotaries)

    def _new_rows(self, like: Operand, width: int, dtype: np.dtype[Any]) -> Operand:
        if isinstance(like, Rows):
            return like.recording.new_rows(width, dtype)
        return np.empty((len(like), width), dtype)

    def _normalize(
        self, x: Operand, norm: Norm | None, result: Operand, add: bool = False, scale: float = 1
    ) -> Operand:
        assert x.shape == result.shape
        source = _matrix(x)
        call = abi.NormCall(source, _writable(result, add), _describe(norm), add, scale)
        return self._run("norm", call, result, 1)

    def _multiply(
        self,
        x: Operand,
        layer: PackedLayer,
        result: Operand,
        norm: Norm | None = None,
        times: Operand | None = None,
        add: bool = False,
    ) -> Operand:
        assert x.shape[1] == layer.inputs and result.shape == (x.shape[0], layer.outputs)
        assert times is None or times.shape == result.shape
        matrices = _matrix(x), _writable(result, add), _matrix(times)
        call = abi.LinearCall(*matrices, _describe(norm), layer.weights, add)
        return self._run("linear", call, result, layer.inputs)

    def _run(self, name: str, call: Structure, result: Operand, depth: int) -> Operand:
        """`depth` is the number of products in each value of the result."""
        if isinstance(result, Rows):
            result.recording.add(name, call)
        else:
            self.core.call(name, call, products=result.size * depth)
        return result


def _matrix(x: Operand | None) -> abi.Matrix:
    """The caller must hold it during the call, as it may describe a copy."""
    if x is None:
        return abi.Matrix()
    return x.matrix() if isinstance(x, Rows) else abi.Matrix.of(x)


def _writable(x: Operand, add: bool) -> abi.Matrix:
    assert (isinstance(x, Rows) or x.flags.c_contiguous) and (x.dtype == np.float32 or not add)
    return _matrix(x)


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
