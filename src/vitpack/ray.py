"""`Embedder`, for Ray Data pipelines of your own."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, Literal

import numpy as np
import pyarrow

from vitpack.engine import Vectors
from vitpack.errors import InputError
from vitpack.model.loading import load
from vitpack.model.skipping import skips_errors, warn_of_skipped
from vitpack.spec import DEFAULT_MODEL

__all__ = ["Embedder"]


class Embedder:
    """A class for `Dataset.map_batches` that adds a column of vectors to each batch.

    `column` holds images in any form, or texts with `texts=True`. Under `on_error="skip"` a row
    with a bad image or no text is dropped. Other keywords go to `vitpack.load`.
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
        if not isinstance(column, Hashable) or not isinstance(output_column, Hashable):
            raise InputError("column and output_column must each be one column's name")
        self._skips = skips_errors(on_error)
        self._model = load(model, **{"towers": ["text" if texts else "image"], **options})
        self._column, self._output_column = column, output_column
        self._texts, self._on_error = texts, on_error

    def __call__(self, batch: Mapping[str, Any]) -> Any:
        if isinstance(batch, pyarrow.Table):
            raise InputError("Embedder does not take Arrow batches; leave batch_format= out")
        if not isinstance(batch, Mapping) and not hasattr(batch, "columns"):
            raise InputError(f"a batch is a dictionary of columns, not {type(batch).__name__}")
        if self._column not in batch:
            raise InputError(f"the batch has no column {self._column!r}; choose one with column=")
        column = batch[self._column]
        if isinstance(column, str | bytes | Mapping) or not isinstance(column, Collection):
            raise InputError("Embedder takes a batch of rows, not one row; use map_batches")
        embed = self._embed_texts if self._texts else self._embed_images
        kept, vectors = embed(list(column))
        if hasattr(batch, "iloc"):  # pandas, whose nullable columns would not survive as arrays
            return batch.iloc[kept].assign(**{self._output_column: list(vectors)})
        rest = {name: np.asarray(rows)[kept] for name, rows in batch.items()}
        return rest | {self._output_column: vectors}

    def _embed_texts(self, values: list[Any]) -> tuple[list[int], Vectors]:
        kept = [at for at, value in enumerate(values) if not self._skips or isinstance(value, str)]
        dropped = sorted(set(range(len(values))).difference(kept))
        warn_of_skipped([InputError("the row has no text", index) for index in dropped])
        return kept, self._model.embed_texts([values[index] for index in kept])

    def _embed_images(self, values: list[Any]) -> tuple[list[int], Vectors]:
        results = list(self._model.iter_image_embeddings(values, on_error=self._on_error))
        vectors = np.concatenate([self._model.embed_images([]), *(r.embeddings for r in results)])
        return [index for result in results for index in result.indices], vectors
