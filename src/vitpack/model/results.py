"""What a model's methods return."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vitpack.engine import Vectors
from vitpack.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class EmbeddingBatch:
    """`embeddings[i]` belongs to input `indices[i]`. Each error has its input's `index`."""

    indices: list[int]
    embeddings: Vectors
    errors: list[InputError]


@dataclass(frozen=True)
class TextFeatures:
    """`pooled` is None if the model was loaded without its last block."""

    hidden: "Tensor"
    pooled: "Tensor | None"
