"""The few fused operations that every tower is built from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor

from vitpack.spec import Activation, Packing, Precision

DTYPES: dict[Precision, torch.dtype] = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int16": torch.float32,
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
Blocks = Callable[[Tensor, Packing, Rotary | None], list[Tensor]]


class Backend(ABC, Generic[Layer]):
    """The residual stream is float32. Whatever else passes between operations is theirs alone."""

    name: str
    token_budget: int  # the rows of a batch that suit this back end
    runs_ahead = False  # whether the next batch should be started before one is downloaded

    def __init__(self, device: torch.device, precision: Precision) -> None:
        self.device = device
        self.precision = precision
        self.dtype = DTYPES[precision]

    def selected(self) -> AbstractContextManager[Any]:
        """Operations are called within this."""
        return nullcontext()

    def upload(self, parts: Sequence[Tensor]) -> Tensor:
        """`parts` end to end, on the device."""
        return torch.cat([part.to(self.device) for part in parts])

    def indices(self, values: Sequence[int]) -> Tensor:
        return self.upload([torch.tensor(values, dtype=torch.int64, device="cpu")])

    def download(self, rows: Tensor) -> Iterable[Any]:
        """The rows as NumPy vectors."""
        return rows.cpu().numpy()

    def run_blocks(
        self,
        key: Hashable,
        blocks: Blocks,
        x: Tensor,
        packing: Packing,
        rotary: Rotary | None,
        head_width: int,
    ) -> list[Tensor]:
        """Calls `blocks`. A back end may record the call, and replay it for an equal `key`."""
        return blocks(x, packing, rotary)

    def quantizes(self, block: int, depth: int) -> bool:
        """fp8 is coarser than rotated int8, and keeps the vectors only in a tower's later half."""
        return self.precision != "fp8" or 2 * block >= depth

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
        """Attention within each item, on `[rows, heads * head_width]`. It may change its inputs."""
