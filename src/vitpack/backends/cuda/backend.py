"""The back end's operations from Triton kernels, cuBLAS and PyTorch's attention."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vitpack.backends.base import Blocks, Dense, Norm, Rotary
from vitpack.backends.cuda import launches
from vitpack.backends.cuda.device_calls import DeviceCalls
from vitpack.backends.cuda.graphs import Graphs, RefilledPacking
from vitpack.backends.pytorch.base import TorchBackend
from vitpack.backends.pytorch.fp8 import FP8, Fp8Rows
from vitpack.backends.pytorch.portable import PortableBackend
from vitpack.interop import Array, to_torch
from vitpack.spec import Activation, Packing, Precision

_WIDEST_FLASH_HEAD = 256


@dataclass(frozen=True)
class CudaLayer:
    weight: Tensor
    scales: Tensor | None  # in fp8
    bias: Tensor | None
    activation: Activation | None
    gated: bool


class CudaBackend(TorchBackend[CudaLayer]):
    name = "CUDA with Triton"
    token_budget = 65536
    runs_ahead = True

    def __init__(
        self, device: torch.device, precision: Precision, calls: DeviceCalls, graphs: bool
    ) -> None:
        super().__init__(device, precision)
        self._calls = calls
        self._graphs = Graphs(calls) if graphs else None
        self._portable = PortableBackend(device, precision)
        self._bounds = lru_cache(16)(self._upload_bounds)

    @contextmanager
    def computing(self) -> Iterator[None]:
        with super().computing(), self._calls.selected():
            yield

    def upload(self, parts: Sequence[Array]) -> Tensor:
        parts = [to_torch(part) for part in parts]
        on_host = all(part.device.type == "cpu" and part.dtype == parts[0].dtype for part in parts)
        return self._calls.upload(parts) if on_host else super().upload(parts)

    def download(self, rows: Tensor) -> Iterable[Any]:
        return self._calls.download(rows)

    def replay(
        self,
        key: Hashable,
        blocks: Blocks,
        x: Tensor,
        packing: Packing,
        rotary: Rotary | None,
        head_width: int,
    ) -> list[Tensor]:
        if self._graphs is None or not _flash_takes(head_width):
            return blocks(x, packing, rotary)
        return self._graphs.run(key, blocks, x, packing, rotary)

    def pack(self, dense: Dense) -> CudaLayer:
        weight, scales = to_torch(dense.weight).to(self.device), None
        bias = (
            None
            if dense.bias is None
            else to_torch(dense.bias).to(self.device, self.dtype, copy=True)
        )
        if dense.gated:
            weight = torch.stack(weight.chunk(2), dim=1).flatten(0, 1)
            bias = None if bias is None else torch.stack(bias.chunk(2), dim=1).flatten()
        if dense.quantize and self.precision == "fp8":
            rows = Fp8Rows.of(weight)
            weight, scales = rows.levels, rows.scales
        weight = launches.aligned_copy(weight, self.dtype if scales is None else FP8)
        return CudaLayer(weight, scales, bias, dense.activation, dense.gated)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return launches.prepare_rows(x, norm, torch.float32)[0]

    def linear(self, x: Tensor, layer: CudaLayer, norm: Norm | None = None) -> Tensor:
        x, scales = launches.prepare_rows(x, norm, layer.weight.dtype)
        if scales is None and layer.activation is None and not layer.gated:
            return functional.linear(x, layer.weight, layer.bias)
        plain = scales is None and not layer.gated and x.is_cuda
        if plain and layer.activation == "gelu_tanh" and layer.bias is not None:
            # cuBLAS fuses this one activation, and is then a tenth faster than our kernel.
            return torch._addmm_activation(layer.bias, x, layer.weight.T, use_gelu=True)
        columns = len(layer.weight) // (1 + layer.gated)
        result = launches.aligned_empty(len(x), columns, self.dtype, self.device)
        operands, both_scales = (x, layer.weight), (scales, layer.scales)
        launches.product(operands, both_scales, layer.bias, result, layer.activation, layer.gated)
        return result

    def output_linear(self, x: Tensor, layer: CudaLayer, residual: Tensor | None = None) -> Tensor:
        if residual is not None and not launches.is_aligned(residual):
            return residual.add_(self.output_linear(x, layer))
        x, scales = launches.prepare_rows(x, None, layer.weight.dtype)
        result = residual
        if result is None:
            result = launches.aligned_empty(len(x), len(layer.weight), torch.float32, self.device)
        operands, both_scales = (x, layer.weight), (scales, layer.scales)
        launches.product(operands, both_scales, layer.bias, result, accumulate=residual is not None)
        return result.contiguous()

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
        if rotary is not None:
            launches.rope(queries, keys, rotary)
        if packing.visible != packing.lengths or not _flash_takes(head_width):
            return self._portable.attention(queries, keys, values, packing, head_width, scale)
        q, k, v = (x.to(self.dtype).unflatten(1, (-1, head_width)) for x in (queries, keys, values))
        longest = max(packing.queries), max(packing.lengths)
        if isinstance(packing, RefilledPacking):
            bounds = packing.bounds, packing.bounds
        elif len({*packing.lengths, *packing.queries}) == 1:
            q, k, v = (x.unflatten(0, (-1, longest[0])).transpose(1, 2) for x in (q, k, v))
            dense = functional.scaled_dot_product_attention(
                q, k, v, is_causal=packing.causal, scale=scale
            )
            return dense.transpose(1, 2).reshape(len(queries), -1)
        else:
            bounds = self._bounds(packing.queries), self._bounds(packing.lengths)
        return self._calls.packed_attention(
            (q, k, v), bounds, longest, packing.causal, scale
        ).flatten(1)

    def pool(self, queries: Tensor, tokens: Tensor, packing: Packing, scale: float) -> Tensor:
        """A few queries over one head as wide as the model, which suits no attention kernel."""
        count, longest = len(packing.lengths), max(packing.lengths)
        asking = queries.float() * scale
        if set(packing.visible) == {longest}:
            tokens = tokens.float().unflatten(0, (count, longest))
            return (asking @ tokens.mT).softmax(2).bmm(tokens).flatten(0, 1)
        places, visible = (
            torch.arange(longest, device=self.device),
            self.indices(packing.visible)[:, None],
        )
        tokens = tokens.float()[self.indices(packing.starts)[:, None] + places.minimum(visible - 1)]
        scores = (asking @ tokens.mT).masked_fill_((places >= visible)[:, None], -torch.inf)
        return scores.softmax(2).bmm(tokens).flatten(0, 1)

    def _upload_bounds(self, lengths: tuple[int, ...]) -> Tensor:
        return self.upload(
            [torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")]
        )


def _flash_takes(head_width: int) -> bool:
    return head_width % 8 == 0 and head_width <= _WIDEST_FLASH_HEAD
