"""The few fused operations that every tower is built from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor

from vitpack.spec import Activation, Packing, Precision

DTYPES: dict[Precision, torch.dtype] = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int8": torch.bfloat16,
    "fp8": torch.bfloat16,
}


@dataclass(frozen=True)
class Split:
    """How a layer may be divided among devices: along which side, and in pieces of what size."""

    side: Literal["outputs", "inputs"]
    unit: int = 1


@dataclass(frozen=True)
class Dense:
    """A linear layer on its way from the checkpoint to a back end."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    activation: Activation | None = None
    gated: bool = False  # the first half of the outputs is activated, and multiplies the second
    quantize: bool = False  # whether an 8-bit precision applies to this layer
    split: Split | None = None


@dataclass(frozen=True)
class Norm:
    """LayerNorm, or RMSNorm where there is no bias. The tensors are float32."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    """Float32 `[tokens, head_width / 2]`. Angle j turns channels j and j + head_width / 2."""

    cosines: Tensor
    sines: Tensor


Layer = TypeVar("Layer")


class Backend(ABC, Generic[Layer]):
    """The residual stream is float32. Whatever else passes between operations is theirs alone."""

    name: str
    token_budget: int  # the rows of a batch that suit this back end

    def __init__(self, device: torch.device, precision: Precision) -> None:
        self.device = device
        self.precision = precision
        self.dtype = DTYPES[precision]

    def share(self, dense: Dense, split: Split) -> Dense:
        """This device's part of a layer."""
        return dense

    def lookup(self, table: Tensor) -> Callable[[Tensor], Tensor]:
        """From indices to float32 rows. On the CPU a row is read from disk when first used."""
        table = table.to(self.device)
        return lambda indices: table[indices].float()

    @abstractmethod
    def pack(self, dense: Dense) -> Layer:
        """Copies a layer into the form that `linear` and `project` read fastest."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Float32 rows, normalised."""

    @abstractmethod
    def linear(self, x: Tensor, layer: Layer, norm: Norm | None = None) -> Tensor:
        """Norm, product, bias, activation and gate, as the input of another operation."""

    @abstractmethod
    def project(self, x: Tensor, layer: Layer, onto: Tensor | None = None) -> Tensor:
        """Product and bias in float32, added in place to `onto` where that is given."""

    @abstractmethod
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
        """Attention within each item. All are `[rows, heads * head_width]`."""
