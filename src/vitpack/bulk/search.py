"""`open_store`, and exact search that streams a store."""

import warnings
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from vitpack.arguments import is_integer
from vitpack.bulk.locations import Location
from vitpack.bulk.sources import PathLike
from vitpack.bulk.sources.arrow_values import python_values
from vitpack.bulk.store.index import Index
from vitpack.bulk.store.manifest import Manifest, required_manifest
from vitpack.bulk.store.parts import Part, vectors_of
from vitpack.bulk.store.reading import read_consistently
from vitpack.engine import EmbedImages, EmbedTexts, ImageLike, Vectors
from vitpack.errors import InputError, VitpackError
from vitpack.model.arguments import is_one_image
from vitpack.model.columns import names_an_image, unwrap_image
from vitpack.model.loading import load
from vitpack.model.model import Model, engine_of


@dataclass(frozen=True)
class Match:
    id: str
    score: float  # the cosine
    source: str
    fingerprint: str
    columns: dict[str, Any] = field(default_factory=dict)  # those kept from a list


class Store:
    """A store that is open for searching. Get one from `vitpack.open_store`."""

    def __init__(self, location: Location, manifest: Manifest, model: Model | None) -> None:
        self._location, self._manifest, self._model = location, manifest, model
        if model is not None:
            self._check(model)

    def __len__(self) -> int:
        return read_consistently(self._location, _count)

    @property
    def model(self) -> Model:
        """The store's own model, loaded on first use."""
        if self._model is None:
            if not self._manifest.model:
                raise VitpackError("this store's model came from from_weights; pass it as model=")
            self._model = self._check(load(**self._manifest.keywords()))
        return self._model

    def search(
        self, text: str | None = None, *, image: ImageLike | None = None, k: int = 10
    ) -> list[Match]:
        """The `k` rows nearest to a text or an image, best first."""
        if (text is None) == (image is None):
            raise InputError("search by either a text or an image")
        if not is_integer(k) or k < 1:
            raise InputError(f"k must be a positive whole number, not {k!r}")
        query = self._embed(text, image)
        return read_consistently(self._location, partial(self._scan, query, k))

    def _embed(self, text: Any, image: Any) -> Vectors:
        if is_one_image(text) and not isinstance(text, str | bytes):
            image = text
        if isinstance(image, list | tuple) or (image is None and not isinstance(text, str)):
            kind = type(text if image is None else image).__name__
            raise InputError(f"a query is one text (a str) or one image=, not {kind}")
        engine = engine_of(self.model)
        if image is not None:
            task = self._manifest.image_task(engine.info, self._location)
            (done,) = engine.stream(task, [unwrap_image(image)])
            return done.results[0]
        if names_an_image(text):
            warnings.warn(
                f"the query is searched for as words; for the picture, pass image={text!r}",
                stacklevel=3,
            )
        (done,) = engine.stream(EmbedTexts(), [text])
        return done.results[0]

    def _scan(self, query: Vectors, k: int, parts: list[Part], unfinished: bool) -> list[Match]:
        outdated = Index(parts).outdated if unfinished else {}
        best: list[Match] = []
        for part in parts:
            start = 0
            for table in part.tables():
                scores = np.einsum("nd,d->n", vectors_of(table), query)
                if part in outdated:
                    scores[np.flatnonzero(outdated[part][start : start + len(table)])] = -np.inf
                start += len(table)
                rows = np.flatnonzero(scores > (best[-1].score if len(best) == k else -np.inf))
                rows = rows[np.argsort(-scores[rows], kind="stable")[:k]]
                labels = table.drop_columns("embedding")
                best += [_match(labels.slice(row, 1), float(scores[row])) for row in rows.tolist()]
                best = sorted(best, key=lambda match: -match.score)[:k]
        return best

    def _check(self, model: Model) -> Model:
        info = engine_of(model).info
        given = Manifest.of(info, EmbedImages() if info.has_images else EmbedTexts(), [], None)
        self._manifest.require_same_model(given, self._location)
        return model


def _count(parts: list[Part], unfinished: bool) -> int:
    return Index(parts).rows if unfinished else sum(part.describe()[0] for part in parts)


def _match(row: Any, score: float) -> Match:
    item_id, source, fingerprint, *kept = (python_values(column)[0] for column in row.columns)
    columns = dict(zip(row.column_names[3:], kept, strict=True))
    return Match(item_id, score, source, fingerprint, columns)


def open_store(store: PathLike, *, model: Model | None = None) -> Store:
    """`model` saves loading the store's own again. It must be the same checkpoint."""
    return Store(Location.parse(store), required_manifest(store), model)
