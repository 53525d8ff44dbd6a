"""What a model's methods return, and the last checks on it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vitpack.errors import InputError, VitpackError

Vectors = NDArray[np.float32]


@dataclass(frozen=True)
class EmbeddingBatch:
    """`embeddings[i]` belongs to input `indices[i]`. Each error has its input's `index`."""

    indices: list[int]
    embeddings: Vectors
    errors: list[InputError]


@dataclass(frozen=True)
class TextFeatures:
    """`pooled` is None if the model was loaded without its last block."""

    hidden: Tensor
    pooled: Tensor | None


def not_finite(index: int) -> VitpackError:
    return VitpackError(
        f"the result for input {index} is not finite: that input or the checkpoint's weights are "
        "not, or this precision overflows; try precision='float32'"
    )


def finish_vectors(vectors: Vectors, indices: Sequence[int], normalize: bool) -> Vectors:
    if normalize:
        with np.errstate(all="ignore"):
            lengths = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
            vectors = (vectors / lengths).astype(np.float32)
    finite = np.isfinite(vectors).all(axis=1)
    if not finite.all():
        raise not_finite(indices[int(finite.argmin())])
    return vectors


def require_finite(features: Sequence[Tensor], indices: Sequence[int]) -> None:
    if features:  # looked at together, since each look waits for the device
        finite = torch.stack([rows.abs().amax() for rows in features]).isfinite().tolist()
        if not all(finite):
            raise not_finite(indices[finite.index(False)])
