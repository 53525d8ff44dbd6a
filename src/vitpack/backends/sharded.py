"""Tensor parallelism round any back end: it slices weights and sums partial results."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, distributed

from vitpack.backends.base import Backend, Dense, Norm, Split


@dataclass(frozen=True)
class ShardedLayer:
    inner: Any
    partial: bool  # its result is this rank's term of a sum


class ShardedBackend(Backend[ShardedLayer]):
    def __init__(self, inner: Backend[Any], group: Any) -> None:
        super().__init__(inner.device, inner.precision)
        self.name, self.token_budget = inner.name, inner.token_budget
        self.selected, self.upload = inner.selected, inner.upload  # type: ignore[method-assign]
        self._inner, self._group = inner, group
        self._rank, self._ranks = distributed.get_rank(group), distributed.get_world_size(group)

    def _span(self, size: int, unit: int) -> slice:
        units = size // unit
        return slice(*(units * rank // self._ranks * unit for rank in (self._rank, self._rank + 1)))

    def share(self, dense: Dense, split: Split) -> Dense:
        """A slice of a mapped tensor is a view, so the rest is never read."""
        if split.side == "inputs":  # the terms are summed, so one rank adds the bias
            weight = self._own_rows(dense.weight.T, split.unit).T
            return replace(dense, weight=weight, bias=None if self._rank else dense.bias)
        bias = None if dense.bias is None else self._own_rows(dense.bias, split.unit)
        return replace(dense, weight=self._own_rows(dense.weight, split.unit), bias=bias)

    def _own_rows(self, rows: Tensor, unit: int) -> Tensor:
        own = rows[self._span(len(rows), unit)]
        # With more ranks than heads, some compute a head of zeros.
        return own if len(own) else rows.new_zeros(unit, *rows.shape[1:])

    def lookup(self, table: Tensor) -> Callable[[Tensor], Tensor]:
        own = self._span(len(table), 1)
        rows = self._inner.lookup(table[own])

        def find(indices: Tensor) -> Tensor:
            here = (indices >= own.start) & (indices < own.stop)
            found = torch.zeros(
                len(indices), table.shape[1], dtype=torch.float32, device=self.device
            )
            found[here] = rows(indices[here] - own.start)
            return self._sum(found)

        return find

    def pack(self, dense: Dense) -> ShardedLayer:
        partial = dense.split is not None and dense.split.side == "inputs"
        return ShardedLayer(self._inner.pack(dense), partial)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._inner.norm(x, norm)

    def linear(self, x: Tensor, layer: ShardedLayer, norm: Norm | None = None) -> Tensor:
        return self._inner.linear(x, layer.inner, norm)

    def project(self, x: Tensor, layer: ShardedLayer, onto: Tensor | None = None) -> Tensor:
        if not layer.partial:
            return self._inner.project(x, layer.inner, onto)
        total = self._sum(self._inner.project(x, layer.inner))
        return total if onto is None else onto.add_(total)

    def attention(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self._inner.attention(*arguments, **keywords)

    def _sum(self, term: Tensor) -> Tensor:
        distributed.all_reduce(term, group=self._group)
        return term
