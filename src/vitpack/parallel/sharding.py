"""Tensor parallelism round any back end: it slices weights and sums partial results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vitpack.arrays.dtypes import HostArray
from vitpack.arrays.interop import Array
from vitpack.backends.base import Backend, Dense
from vitpack.errors import VitpackError
from vitpack.nn.builder import Builder, Split
from vitpack.parallel.ranks import Ranks
from vitpack.spec import Activation


@dataclass(frozen=True)
class _Term:
    """A layer whose result is this rank's term of a sum."""

    layer: Any


def _from_inner(name: str) -> Any:
    return property(lambda sharded: getattr(sharded.inner, name))


class ShardedBackend(Backend[Any]):
    """It retries nothing and replays nothing, which would put the ranks' sums out of step."""

    computing = _from_inner("computing")
    upload = _from_inner("upload")
    upload_pixels = _from_inner("upload_pixels")
    download = _from_inner("download")
    concatenate = _from_inner("concatenate")
    cast = _from_inner("cast")
    pack = _from_inner("pack")
    norm = _from_inner("norm")
    add_norm = _from_inner("add_norm")
    linear = _from_inner("linear")
    attention = _from_inner("attention")
    pool = _from_inner("pool")

    def __init__(self, inner: Backend[Any], ranks: Ranks) -> None:
        super().__init__(inner.device_name, inner.precision)
        self.name, self.token_budget = inner.name, inner.token_budget
        self.inner, self.ranks = inner, ranks

    def output_linear(self, x: Array, layer: Any, residual: Array | None = None) -> Array:
        if not isinstance(layer, _Term):
            return self.inner.output_linear(x, layer, residual)
        total = self.ranks.sum(self.inner.output_linear(x, layer.layer))
        if residual is None:
            return total
        residual += total
        return residual

    def lookup(self, table: HostArray) -> Callable[[Array], Array]:
        own = _own_span(self.ranks, len(table))
        rows = self.inner.lookup(table[own])

        def find(indices: Array) -> Array:
            here = (indices >= own.start) & (indices < own.stop)
            found = self.upload([np.zeros((len(indices), table.shape[1]), np.float32)])
            found[here] = rows(indices[here] - own.start)
            return self.ranks.sum(found)

        return find


class ShardedBuilder(Builder):
    """A slice of a mapped array is a view, so the other ranks' weights are never read."""

    ops: ShardedBackend

    def linear(
        self,
        parts: Sequence[Dense],
        activation: Activation | None = None,
        gated: bool = False,
        quantize: bool = False,
        split: Split | None = None,
    ) -> Any:
        own = [self._share(part, split) for part in parts] if split else parts
        layer = super().linear(own, activation, gated, quantize)
        return _Term(layer) if split and split.side == "inputs" else layer

    def own_outputs(self, outputs: int, pieces: int) -> slice:
        unit = outputs // pieces
        own = _own_span(self.ops.ranks, outputs, unit)
        return own if own.stop > own.start else slice(unit)  # any will do for a head of zeros

    def _share(self, dense: Dense, split: Split) -> Dense:
        if split.side == "inputs":  # the terms are summed, so one rank adds the bias
            if dense.clipping:
                raise VitpackError(
                    "parallel='tensor' is not implemented for a tower that clips its layers' "
                    "outputs; use parallel='data'"
                )
            weight = self._own_rows(dense.weight.T, split.pieces).T
            return replace(dense, weight=weight, bias=None if self.ops.ranks.rank else dense.bias)
        bias = None if dense.bias is None else self._own_rows(dense.bias, split.pieces)
        return replace(dense, weight=self._own_rows(dense.weight, split.pieces), bias=bias)

    def _own_rows(self, rows: HostArray, pieces: int | None) -> HostArray:
        unit = len(rows) // pieces if pieces else 1
        own = rows[_own_span(self.ops.ranks, len(rows), unit)]
        # With more ranks than heads, some compute a head of zeros.
        return own if len(own) else np.zeros((unit, *rows.shape[1:]), rows.dtype)


def _own_span(ranks: Ranks, size: int, unit: int = 1) -> slice:
    units = size // unit
    return slice(*(units * rank // ranks.size * unit for rank in (ranks.rank, ranks.rank + 1)))
