"""Checks each build of a kernel before it computes a result.

Triton builds a kernel for each shape of layer, tile and alignment, so no fixed list could cover
them. Instead the first call of each kind is tried on random rows, in every tile, beside the
portable back end. That also compiles all that a later batch of any size can launch.
"""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitpack.backends.base import Norm, Rotary
from vitpack.backends.cuda.launches import ALIGNMENT
from vitpack.backends.cuda.layers import CudaLayer
from vitpack.backends.cuda.paths import Operations, Path
from vitpack.backends.pytorch.portable import PortableBackend, rope
from vitpack.backends.pytorch.self_check import BOUNDS, describe_failure, mismatch
from vitpack.spec import Precision

_TRIAL_ROWS = 150  # more than the tallest tile, and filling none

Trial = Callable[[Operations], Iterator[Tensor]]  # gives all that an operation returns or changes


class _Form(NamedTuple):
    """All that a kernel's build can depend on, of a matrix."""

    width: int
    stride: int
    offset: int
    dtype: torch.dtype

    def random(self, device: torch.device, seed: int) -> Tensor:
        size, generator = (_TRIAL_ROWS, self.width), torch.Generator(device).manual_seed(seed)
        stride = self.stride if self.stride >= self.width else self.width  # or rows would overlap
        count = self.offset + _TRIAL_ROWS * stride
        values = torch.randn(count, generator=generator, dtype=torch.float32, device=device)
        return values.to(self.dtype).as_strided(size, (stride, 1), self.offset)


def _form(x: Tensor) -> _Form:
    return _Form(x.shape[1], x.stride(0), x.data_ptr() % ALIGNMENT // x.itemsize, x.dtype)


def _kind(layer: CudaLayer) -> Hashable:
    return layer.columns, layer.weight.dtype, layer.bias is None, layer.activation, layer.gated


class _Portable:
    """The same operations on the portable back end, which multiplies in float32 here."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._ops, self._dtype = PortableBackend(device, "float32"), dtype

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._ops.norm(x, norm)

    def linear(
        self, x: Tensor, layer: CudaLayer, norm: Norm | None = None, branch: Tensor | None = None
    ) -> Tensor:
        x = x if branch is None else x.add_(branch)
        return self._ops.linear(x, layer.as_portable(), norm).to(self._dtype)

    def output_linear(self, x: Tensor, layer: CudaLayer, residual: Tensor | None = None) -> Tensor:
        return self._ops.output_linear(x, layer.as_portable(), residual)

    def rope(self, queries: Tensor, keys: Tensor, rotary: Rotary) -> None:
        for x in (queries, keys):
            heads = x.unflatten(1, (-1, 2 * rotary.cosines.shape[1]))
            heads.copy_(rope(heads, rotary))


class CheckedPath:
    """Runs each kind of call on `path` if it passed its trial, else on the portable back end."""

    def __init__(self, path: Path, device: torch.device, precision: Precision) -> None:
        self._path, self._device, self._bound = path, device, BOUNDS[precision]
        self._portable = _Portable(device, path.dtype)
        self._chosen: dict[Hashable, Operations] = {}

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        def trial(ops: Operations) -> Iterator[Tensor]:
            yield ops.norm(self._like(x), norm)

        return self._choose(("norm", _form(x), norm.bias is None), trial).norm(x, norm)

    def linear(
        self, x: Tensor, layer: CudaLayer, norm: Norm | None = None, branch: Tensor | None = None
    ) -> Tensor:
        def trial(ops: Operations) -> Iterator[Tensor]:
            rows = self._like(x)
            yield ops.linear(rows, layer, norm, None if branch is None else self._like(branch, 1))
            yield rows

        before = None if branch is None else _form(branch), norm and norm.bias is None
        key = "linear", _form(x), _kind(layer), before
        return self._choose(key, trial, layer).linear(x, layer, norm, branch)

    def output_linear(self, x: Tensor, layer: CudaLayer, residual: Tensor | None = None) -> Tensor:
        def trial(ops: Operations) -> Iterator[Tensor]:
            rows, stream = self._like(x), None
            if residual is not None:  # as large as the product, so that neither hides the other
                size = self._portable.output_linear(rows, layer).std()
                stream = self._like(residual, 1).mul_(size)
            yield ops.output_linear(rows, layer, stream)

        key = "output_linear", _form(x), _kind(layer), None if residual is None else _form(residual)
        return self._choose(key, trial, layer).output_linear(x, layer, residual)

    def rope(self, queries: Tensor, keys: Tensor, rotary: Rotary) -> None:
        tensors = queries, keys, rotary.cosines, rotary.sines

        def trial(ops: Operations) -> Iterator[Tensor]:
            q, k, *tables = (self._like(x, seed) for seed, x in enumerate(tensors))
            ops.rope(q, k, Rotary(*tables))
            yield from (q, k)

        self._choose(("rope", *map(_form, tensors)), trial).rope(queries, keys, rotary)

    def _like(self, x: Tensor, seed: int = 0) -> Tensor:
        return _form(x).random(self._device, seed)

    def _choose(
        self, key: tuple[Any, ...], trial: Trial, layer: CudaLayer | None = None
    ) -> Operations:
        if (chosen := self._chosen.get(key)) is None:
            tiled = layer is not None and self._path.has_tiles(layer)
            problem = self._find_fault(trial, (math.inf, 0) if tiled else (0,))
            chosen = self._chosen[key] = self._portable if problem else self._path
            if problem:
                warnings.warn(
                    f"the tuned CUDA path failed its self-check for {key[0]} on rows of "
                    f"{key[1].width} ({problem}), so the slower portable back end runs that step",
                    stacklevel=1,
                )
        return chosen

    def _find_fault(self, trial: Trial, thresholds: tuple[float, ...]) -> str | None:
        expected = list(trial(self._portable))
        if not all(rows.isfinite().all() for rows in expected):
            return "the layer's results are not finite"
        try:
            for large_from in thresholds:
                results = trial(replace(self._path, large_from=large_from))
                for ours, exact in zip(results, expected, strict=True):
                    if problem := mismatch(ours, exact, self._bound):
                        return problem
        except torch.OutOfMemoryError:  # no fault of the kernel's: the engine will try again
            raise
        except Exception as failure:
            return describe_failure(failure)
        return None
