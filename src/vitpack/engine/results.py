"""The last checks on results."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vitpack.arrays.interop import Array, are_finite
from vitpack.errors import VitpackError

Vectors = NDArray[np.float32]


def _not_finite(index: int) -> VitpackError:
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
        raise _not_finite(indices[int(finite.argmin())])
    return vectors


def require_finite(features: Sequence[Array], indices: Sequence[int]) -> None:
    if not all(finite := are_finite(features)):
        raise _not_finite(indices[finite.index(False)])
