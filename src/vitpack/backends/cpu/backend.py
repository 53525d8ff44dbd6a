"""The back end's operations as calls into the C++ core."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from vitpack.backends.base import Backend, Dense, Norm, Rotary
from vitpack.backends.cpu import abi, memory
from vitpack.backends.cpu.library import Core
from vitpack.backends.hardware import compute_threads
from vitpack.spec import Packing, Precision


@dataclass(frozen=True)
class PackedLayer:
    weights: abi.Weights
    memory: tuple[Tensor, ...]  # what `weights` points into
    inputs: int
    outputs: int
    activation: int


class CpuBackend(Backend[PackedLayer]):
    def __init__(self, core: Core, instruction_set: str, precision: Precision) -> None:
        super().__init__(torch.device("cpu"), precision)
        self.name = f"C++ core, {instruction_set}"
        # Enough rows to keep every thread busy, and few enough to stay in the last-level cache.
        self.token_budget = max(800, 200 * compute_threads())
        self._core = core
        # For attention, and the layers that an 8-bit precision leaves out.
        self._unquantized = abi.PRECISIONS["int16" if precision == "int8" else precision]
        self._weights, self._results = memory.Arena(), memory.Recycler()

    def pack(self, dense: Dense) -> PackedLayer:
        precision = abi.PRECISIONS[self.precision] if dense.quantize else self._unquantized
        weight, bias = dense.weight, dense.bias
        outputs, inputs = weight.shape
        if dense.gated:
            outputs //= 2
            weight = _interleave_gates(weight)
            bias = None if bias is None else _interleave_gates(bias[:, None])[:, 0]
        columns = _padded(len(weight))
        column_bytes = self._core.column_bytes(precision, inputs)
        panels = self._weights.matrix(columns, column_bytes, torch.uint8)
        per_column = self._empty(3, columns, torch.float32).zero_()  # bias, scales and sums
        if bias is not None:
            per_column[0, : len(bias)] = bias
        pointers = [tensor.data_ptr() for tensor in (panels, *per_column)]
        weights = abi.Weights(*pointers, columns, dense.gated, precision)
        self._core.call("pack", abi.Matrix.of(weight), weights)
        activation = abi.ACTIVATIONS[dense.activation]
        return PackedLayer(weights, (panels, per_column), inputs, outputs, activation)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        result = self._empty(len(x), x.shape[1], torch.float32)
        self._core.call("norm", abi.Matrix.of(x), _describe(norm), abi.Matrix.of(result))
        return result

    def linear(self, x: Tensor, layer: PackedLayer, norm: Norm | None = None) -> Tensor:
        result = self._results.matrix(len(x), layer.outputs, self.dtype)
        return self._multiply(x, layer, norm, result, False)

    def project(self, x: Tensor, layer: PackedLayer, onto: Tensor | None = None) -> Tensor:
        result = self._empty(len(x), layer.outputs, torch.float32) if onto is None else onto
        return self._multiply(x, layer, None, result, onto is not None)

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        packing: Packing,
        head_width: int,
        scale: float,
        rotary: Rotary | None = None,
    ) -> Tensor:
        result = self._results.matrix(len(queries), queries.shape[1], self.dtype)
        matrices = [abi.Matrix.of(x) for x in (queries, keys, values, result)]
        spans = _spans(packing)
        tables = (None, None) if rotary is None else (rotary.cosines, rotary.sines)
        heads = queries.shape[1] // head_width
        settings = (len(spans), heads, packing.causal, scale, self._unquantized)
        call = abi.Attention(*matrices, *map(_address, (spans, *tables)), *settings)
        self._core.call("attention", call)
        return result

    def _multiply(
        self, x: Tensor, layer: PackedLayer, norm: Norm | None, result: Tensor, accumulate: bool
    ) -> Tensor:
        assert x.shape[1] == layer.inputs and result.shape == (len(x), layer.outputs)
        assert result.is_contiguous() and (result.dtype == torch.float32 or not accumulate)
        self._core.call(
            "linear",
            abi.Matrix.of(x),
            _describe(norm),
            layer.weights,
            layer.activation,
            accumulate,
            abi.Matrix.of(result),
        )
        return result

    def _empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(rows, columns, dtype=dtype, device=self.device)


def _padded(size: int) -> int:
    return size + -size % abi.BLOCK


def _interleave_gates(weight: Tensor) -> Tensor:
    """Puts each gate in the same block of columns as the value that it multiplies."""
    half_block = abi.BLOCK // 2
    halves = weight.unflatten(0, (2, -1))
    halves = functional.pad(halves, (0, 0, 0, -halves.shape[1] % half_block))
    return halves.unflatten(1, (-1, half_block)).transpose(0, 1).flatten(0, 2)


def _address(tensor: Tensor | None) -> int | None:
    assert tensor is None or tensor.is_contiguous()
    return None if tensor is None else tensor.data_ptr()


def _describe(norm: Norm | None) -> abi.Norm:
    if norm is None:
        return abi.Norm()
    return abi.Norm(_address(norm.weight), _address(norm.bias), norm.epsilon)


@lru_cache(maxsize=16)
def _spans(packing: Packing) -> Tensor:
    first_queries = list(accumulate(packing.queries, initial=0))[:-1]
    columns = [first_queries, packing.queries, packing.starts, packing.visible]
    return torch.tensor(columns, dtype=torch.int64, device="cpu").T.contiguous()
