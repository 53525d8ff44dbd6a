"""Pulls parameters from a checkpoint one layer at a time, and hands them to the back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from vitpack.backends.base import Backend, Dense, Norm, Split
from vitpack.spec import Activation, Projection


class Parameters(Protocol):
    """A tower's tensors, under the names that this package uses for all families."""

    def has(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int | None) -> Tensor:
        """The tensor, which may be mapped from a file. `None` accepts any size."""


@dataclass(frozen=True)
class Builder:
    parameters: Parameters
    ops: Backend[Any]

    def table(self, name: str, *shape: int) -> Tensor:
        stored = self.parameters.take(name, *shape)
        return stored.to(self.ops.device, torch.float32, copy=True).contiguous()

    def lookup(self, name: str, rows: int, width: int) -> Callable[[Tensor], Tensor]:
        return self.ops.lookup(self.parameters.take(name, rows, width))

    def norm(self, name: str, width: int, epsilon: float, rms: bool) -> Norm:
        bias = None if rms else self.table(f"{name}.bias", width)
        return Norm(self.table(f"{name}.weight", width), bias, epsilon)

    def dense(self, name: str, outputs: int | None, inputs: int, bias: bool = True) -> Dense:
        weight = self.parameters.take(f"{name}.weight", outputs, inputs)
        return Dense(weight, self.parameters.take(f"{name}.bias", len(weight)) if bias else None)

    def linear(
        self,
        parts: Sequence[Dense],
        activation: Activation | None = None,
        gated: bool = False,
        quantize: bool = False,
        split: Split | None = None,
    ) -> Any:
        """One product that gives the outputs of all `parts`, side by side."""
        parts = [self.ops.share(part, split) if split else part for part in parts]
        biases = [part.bias for part in parts if part.bias is not None]
        weight = parts[0].weight if len(parts) == 1 else torch.cat([part.weight for part in parts])
        bias = torch.cat(biases) if biases else None
        return self.ops.pack(Dense(weight, bias, activation, gated, quantize, split))

    def projection(self, spec: Projection | None, inputs: int) -> Any:
        if spec is None or (spec.optional and not self.parameters.has("projection.weight")):
            return None
        return self.linear([self.dense("projection", None, inputs, spec.bias)])
