"""`open_store`, and exact search that streams a store."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vitpack.arguments import is_integer
from vitpack.bulk.locations import Location, cause_of
from vitpack.bulk.sources import PathLike
from vitpack.bulk.sources.arrow_values import python_values
from vitpack.bulk.store.index import Index
from vitpack.bulk.store.manifest import Manifest, required_manifest
from vitpack.bulk.store.parts import UNFINISHED, Part, list_parts, vectors_of
from vitpack.engine import ImageLike, Vectors
from vitpack.errors import InputError, VitpackError
from vitpack.model.loading import load
from vitpack.model.model import Model, engine_of

_ATTEMPTS = 5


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
        parts = list_parts(self._location)
        return Index(parts).rows if self._unfinished() else sum(p.describe()[0] for p in parts)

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
        if image is None:
            query = self.model.embed_texts([text])[0]  # type: ignore[list-item]
        else:
            query = self.model.embed_images([image])[0]
        for _ in range(_ATTEMPTS):
            try:
                parts = list_parts(self._location)
                matches = self._scan(parts, query, k)
                if set(parts) <= set(list_parts(self._location)):
                    return matches
            except FileNotFoundError:  # a job merged parts meanwhile
                continue
            except OSError as error:
                raise VitpackError(f"{self._location} cannot be read: {cause_of(error)}") from error
        raise VitpackError(f"{self._location} is being rewritten; search again when that is done")

    def _scan(self, parts: list[Part], query: Vectors, k: int) -> list[Match]:
        outdated = Index(parts).outdated if self._unfinished() else {}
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

    def _unfinished(self) -> bool:
        return (self._location / UNFINISHED).status() is not None

    def _check(self, model: Model) -> Model:
        info = engine_of(model).info
        given = Manifest.of(info, not info.has_images, [], None)
        self._manifest.require_same_model(given, self._location)
        return model


def _match(row: Any, score: float) -> Match:
    item_id, source, fingerprint, *kept = (python_values(column)[0] for column in row.columns)
    columns = dict(zip(row.column_names[3:], kept, strict=True))
    return Match(item_id, score, source, fingerprint, columns)


def open_store(store: PathLike, *, model: Model | None = None) -> Store:
    """`model` saves loading the store's own again. It must be the same checkpoint."""
    return Store(Location.parse(store), required_manifest(store), model)
