"""`Embedder`, for Ray Data pipelines of your own."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from vitpack.errors import InputError
from vitpack.model.loading import load
from vitpack.spec import DEFAULT_MODEL

__all__ = ["Embedder"]


class Embedder:
    """A class for `Dataset.map_batches` that adds a column of vectors to each NumPy batch.

    `column` holds images in any form, or texts with `texts=True`. Under `on_error="skip"` a row
    with a bad image is dropped. Other keywords go to `vitpack.load`.
    """

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        column: str = "image",
        output_column: str = "embedding",
        texts: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        **options: Any,
    ) -> None:
        self._model = load(model, **{"towers": ["text" if texts else "image"], **options})
        self._column, self._output_column = column, output_column
        self._texts, self._on_error = texts, on_error

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if self._column not in batch:
            raise InputError(f"the batch has no column {self._column!r}; choose one with column=")
        values = list(batch[self._column])
        if self._texts:
            return {**batch, self._output_column: self._model.embed_texts(values)}
        images: list[Any] = [
            v.get("bytes") or v.get("path") if isinstance(v, dict) else v for v in values
        ]
        results = list(self._model.iter_image_embeddings(images, self._on_error))
        kept = [index for result in results for index in result.indices]
        vectors = np.concatenate([self._model.embed_images([]), *(r.embeddings for r in results)])
        return {name: rows[kept] for name, rows in batch.items()} | {self._output_column: vectors}
