"""The few fused operations that every tower is built from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from vitpack.arrays.dtypes import HostArray
from vitpack.arrays.interop import Array
from vitpack.spec import Activation, Packing, Precision

FEATURE_DTYPES: dict[Precision, str] = {
    "float32": "float32",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "int16": "float32",
    "int8": "bfloat16",
    "fp8": "bfloat16",
}


class Clipping(NamedTuple):
    """The bounds of a linear layer's inputs, and of its outputs before any activation."""

    least_input: float
    most_input: float
    least_output: float
    most_output: float


@dataclass(frozen=True)
class Dense:
    """A linear layer on its way from the checkpoint to a back end."""

    weight: HostArray  # [outputs, inputs]
    bias: HostArray | None = None
    activation: Activation | None = None
    gated: bool = False  # the first half of the outputs is activated, and multiplies the second
    quantize: bool = False  # whether an 8-bit precision applies to this layer
    clipping: Clipping | None = None


@dataclass(frozen=True)
class Norm:
    """LayerNorm, or RMSNorm where there is no bias. The arrays are float32."""

    weight: Array
    bias: Array | None
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    """Float32 `[tokens, head_dim / 2]`. Angle j rotates channels j and j + head_dim / 2."""

    cosines: Array
    sines: Array


Layer = TypeVar("Layer")
# The residual stream after `add_linear`. Only `linear`, `add_linear` and `flush_residual` take it.
Stream = Any
# The first packing has the whole items; any other divides or narrows them.
Blocks = Callable[[Array, Sequence[Packing], Sequence[Rotary]], list[Array]]


class Backend(ABC, Generic[Layer]):
    """The residual stream is float32. Other intermediate results have any form they like.

    Outside a back end, its arrays are only sliced, indexed, reshaped and added, in the spellings
    that NumPy and PyTorch share.
    """

    name: str
    token_budget: int  # the rows of a batch that suit this back end
    runs_ahead = False  # whether the next batch should be started before one is downloaded
    out_of_memory: tuple[type[Exception], ...] = ()  # errors that a smaller batch may avoid

    def __init__(self, device_name: str, precision: Precision) -> None:
        self.device_name = device_name
        self.precision = precision

    def describe_device(self) -> str:
        return self.device_name

    def wants_own_thread(self) -> bool:
        """Whether much would stand idle while the caller's Python runs between two batches."""
        return False

    def computing(self) -> AbstractContextManager[Any]:
        """Operations are called within this."""
        return nullcontext()

    @abstractmethod
    def upload(self, parts: Sequence[Array]) -> Array:
        """`parts` end to end, from anywhere to a new array on the device."""

    def upload_pixels(self, parts: Sequence[Array], gain: Array, offset: Array) -> Array:
        """As `upload`, but to floats: each column times `gain`, plus `offset`."""
        pixels = self.upload(parts) * gain
        pixels += offset
        return pixels

    @abstractmethod
    def download(self, rows: Array) -> Iterable[HostArray]:
        """The rows as NumPy vectors."""

    @abstractmethod
    def concatenate(self, parts: Sequence[Array], axis: int = 0) -> Array:
        """Always a new array."""

    @abstractmethod
    def cast(self, x: Array, dtype: str) -> Array:
        """A contiguous copy."""

    def indices(self, values: Sequence[int]) -> Array:
        return self.upload([np.array(values, np.int64)])

    @abstractmethod
    def lookup(self, table: HostArray) -> Callable[[Array], Array]:
        """From indices to float32 rows. On the CPU the table is not copied."""

    @abstractmethod
    def pack(self, dense: Dense) -> Layer:
        """Copies a layer into the form that `linear` and `output_linear` read fastest."""

    @abstractmethod
    def norm(self, x: Array, norm: Norm) -> Array:
        """Float32 rows, normalised."""

    @abstractmethod
    def linear(
        self, x: Array, layer: Layer, norm: Norm | None = None, times: Array | None = None
    ) -> Array:
        """Norm, matmul, bias, activation and gate, as the input of another operation.

        `times` multiplies the result, value by value.
        """

    @abstractmethod
    def output_linear(self, x: Array, layer: Layer, residual: Array | None = None) -> Array:
        """Matmul and bias in float32, added in place to `residual` where that is given."""

    def add_linear(self, x: Array, layer: Layer, residual: Stream) -> Stream:
        """As `output_linear`, but the addition may wait for the next norm, and share its pass."""
        return self.output_linear(x, layer, residual)

    def add_norm(self, x: Array, norm: Norm, residual: Array, scale: float = 1) -> Array:
        """`residual` becomes `(residual + norm(x)) * scale`, in place."""
        residual += self.norm(x, norm)
        if scale != 1:
            residual *= scale
        return residual

    def flush_residual(self, x: Stream) -> Array:
        """The float32 rows, with every addition made."""
        return x

    @abstractmethod
    def attention(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        packing: Packing,
        head_dim: int,
        scale: float,
        rotary: Rotary | None = None,
        norms: Sequence[Norm] = (),
        distance_bias: Array | None = None,
    ) -> Array:
        """Attention within each item, on `[rows, heads * head_dim]`. It may change its inputs.

        If keys and values have fewer heads, each serves a run of the queries' heads. `norms`
        apply first, to each head of the queries, the keys and, if there is a third, the values.

        `distance_bias` is float32 `[heads, 2 * reach + 1]`. A scaled score gains the value at
        `reach` plus its query's place less its key's. The 16 values at each end of a row are
        equal, and hold for any greater distance.
        """

    def pool(self, queries: Array, tokens: Array, packing: Packing, scale: float) -> Array:
        """For each item and query, the mean of the item's tokens under the query's attention."""
        count = len(packing.lengths)
        asking = Packing(packing.lengths, packing.kv_lengths, (len(queries),) * count)
        repeated = self.concatenate([queries] * count)
        return self.attention(repeated, tokens, tokens, asking, tokens.shape[1], scale)

    def replay(
        self,
        key: Hashable,
        blocks: Blocks,
        x: Array,
        packings: Sequence[Packing],
        rotaries: Sequence[Rotary],
        head_dim: int,
    ) -> list[Array]:
        """Runs `blocks`, or replays a recording of them that was made under an equal key.

        So `blocks` may only call the operations above, and slice columns. `head_dim` is the widest.
        """
        return blocks(x, packings, rotaries)


class Choice(NamedTuple):
    backend: Backend[Any]
    reason: str
