"""`open_store`, and the public methods of a store."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vitpack.arguments import is_integer
from vitpack.bulk.locations import Location
from vitpack.bulk.query.blocks import Blocks
from vitpack.bulk.query.copies import copies
from vitpack.bulk.query.duplicates import duplicates
from vitpack.bulk.query.filters import Filter, Where
from vitpack.bulk.query.matches import Match as Match
from vitpack.bulk.query.nearest import nearest
from vitpack.bulk.sources import PathLike
from vitpack.bulk.store.index import Index
from vitpack.bulk.store.manifest import Manifest, required_manifest
from vitpack.bulk.store.parts import Part
from vitpack.bulk.store.reading import read_consistently
from vitpack.bulk.thumbnails import unchanged_input
from vitpack.dtypes import as_float32
from vitpack.engine import EmbedImages, EmbedTexts, ImageLike, Vectors, usable_memory
from vitpack.errors import InputError, VitpackError
from vitpack.interop import is_tensor, to_numpy
from vitpack.model.arguments import is_one_image
from vitpack.model.columns import names_an_image, unwrap_image
from vitpack.model.loading import load
from vitpack.model.model import Model, engine_of
from vitpack.spec import COPY_SCORE, SIMILAR_SCORE

_USUAL_MEMORY_MB = 4096


class Store:
    """A store that is open for searching. Get one from `vitpack.open_store`."""

    def __init__(
        self, location: Location, manifest: Manifest, model: Model | None, memory_mb: float = 0
    ) -> None:
        self._location, self._manifest, self._model = location, manifest, model
        self._blocks = Blocks(memory_mb * 1e6)
        if model is not None:
            self._model = self._check(model)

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
        self,
        text: str | None = None,
        *,
        image: ImageLike | None = None,
        k: int | None = 10,
        vector: ArrayLike | None = None,
        under: PathLike | None = None,
        min_score: float | None = None,
        where: Where | None = None,
    ) -> list[Match]:
        """The `k` rows nearest to a text, an image or a vector, best first; with None, all.

        under: only rows from this folder.
        min_score: only rows whose cosine is at least this.
        where: conditions on kept columns, as "year>=2020" or {"label": ["cat", "dog"]}.
        """
        if sum(query is not None for query in (text, image, vector)) != 1:
            raise InputError("search by either a text or an image, or by a vector")
        if k is not None and (not is_integer(k) or k < 1):
            raise InputError(f"k must be a positive whole number, not {k!r}")
        least = -math.inf if min_score is None else _cosine(min_score)
        wanted = self._filter(under, where)
        query = self._embed(text, image) if vector is None else self._unit(vector)
        return self._nearest(query[None], k, least, wanted)[0]

    def duplicates(
        self,
        min_score: float | None = None,
        *,
        similar: bool = False,
        under: PathLike | None = None,
        where: Where | None = None,
        on_progress: Callable[[int, int], None] | None = None,
        on_unchecked: Callable[[Match, str], None] | None = None,
    ) -> list[list[Match]]:
        """Groups of copies of one picture or text, each with its best first; the largest first.

        min_score: rows that a chain of such cosines links have their inputs compared.
        similar: gives those chains themselves, which may hold different pictures.
        on_progress: gets the pairs compared and all pairs; then the inputs read and all inputs.
        on_unchecked: gets each row whose input is missing, changed or unreadable, and the reason.
        """
        usual = SIMILAR_SCORE if similar else COPY_SCORE
        least = usual if min_score is None else _cosine(min_score)
        wanted = self._filter(under, where)
        progress = _callback("on_progress", on_progress)
        unchecked = _callback("on_unchecked", on_unchecked)
        return self._duplicates(least, similar, wanted, progress, unchecked)

    def _duplicates(
        self,
        min_score: float,
        similar: bool,
        wanted: Filter,
        on_progress: Callable[[int, int], None],
        on_unchecked: Callable[[Match, str], None],
    ) -> list[list[Match]]:
        def find(parts: list[Part], unfinished: bool) -> list[list[Match]]:
            read = partial(self._blocks.read, parts, unfinished, hold=False)
            return duplicates(read, min_score, wanted, on_progress)

        groups = read_consistently(self._location, find)
        if similar:
            return groups
        return copies(groups, partial(unchanged_input, self), on_progress, on_unchecked)

    def _vector_of(self, item_id: str) -> Vectors | None:
        wanted = self._filter(None, None).among([item_id])

        def find(parts: list[Part], unfinished: bool) -> Vectors | None:
            rows = (block.vectors[wanted(block)] for block in self._blocks.read(parts, unfinished))
            return next((found[0] for found in rows if len(found)), None)

        return read_consistently(self._location, find)

    def _filter(self, under: PathLike | None, where: Where | None) -> Filter:
        return Filter(under, where, self._manifest.columns)

    def _nearest(
        self, queries: Vectors, k: int | None, min_score: float, wanted: Filter
    ) -> list[list[Match]]:
        def find(parts: list[Part], unfinished: bool) -> list[list[Match]]:
            return nearest(self._blocks.read(parts, unfinished), queries, k, min_score, wanted)

        return read_consistently(self._location, find)

    def _embed(self, text: Any, image: Any) -> Vectors:
        if is_one_image(text) and not isinstance(text, str | bytes):
            image = text
        is_vector = getattr(image, "ndim", None) == 1
        if (
            is_vector
            or isinstance(image, list | tuple)
            or (image is None and not isinstance(text, str))
        ):
            kind = type(text if image is None else image).__name__
            raise InputError(f"a query is one text (a str), one image= or one vector=, not {kind}")
        engine = engine_of(self.model)
        if image is not None:
            task = self._manifest.image_task(engine.info, self._location)
            (done,) = engine.stream(task, [unwrap_image(image)])
            return done.results[0]
        if names_an_image(text):
            raise InputError(f"the query is an image file; to search by it, pass image={text!r}")
        (done,) = engine.stream(EmbedTexts(), [text])
        return done.results[0]

    def _unit(self, vector: Any) -> Vectors:
        try:
            given = as_float32(to_numpy(vector)) if is_tensor(vector) else vector
            values = np.asarray(given, np.float64)
        except (TypeError, ValueError):
            raise InputError(f"a vector is a row of numbers, not {vector!r:.100}") from None
        if values.shape not in ((dim := self._manifest.dim,), (1, dim)):
            raise InputError(
                f"this store's vectors have the shape [{dim}], not {list(values.shape)}"
            )
        if not 0 < (length := float(np.linalg.norm(values))) < math.inf:
            raise InputError("the vector is all zeros, or holds a value that is not finite")
        return (values.reshape(-1) / length).astype(np.float32)

    def _check(self, model: Model) -> Model:
        engine = self._manifest.engine_as_made(engine_of(model), self._location)
        info = engine.info
        given = Manifest.of(info, EmbedImages() if info.has_images else EmbedTexts(), [], None)
        self._manifest.require_same_model(given, self._location)
        self._manifest.require_same_preprocessing(info, self._location)
        return model if engine is engine_of(model) else Model(engine)


def _count(parts: list[Part], unfinished: bool) -> int:
    return Index(parts).rows if unfinished else sum(part.describe()[0] for part in parts)


def _callback(name: str, given: Callable[..., None] | None) -> Callable[..., None]:
    if given is not None and not callable(given):
        raise InputError(f"{name} must be a function, not {given!r}")
    return given or (lambda *arguments: None)


def _cosine(value: object) -> float:
    if not isinstance(value, Real) or not -1 <= float(value) <= 1:
        raise InputError(f"a score is a cosine, from -1 to 1, not {value!r}")
    return float(value)


def open_store(
    store: PathLike, *, model: Model | None = None, memory_mb: float | None = None
) -> Store:
    """`model` saves loading the store's own again. It must be the same checkpoint.

    memory_mb: how much of the store stays in memory after a search; the rest is read each time.
    By default 4,096, or half of what this machine or container has if that is less.
    """
    if memory_mb is None:
        memory_mb = min(_USUAL_MEMORY_MB, usable_memory() / 2e6)
    elif not isinstance(memory_mb, Real) or not memory_mb >= 0:
        raise InputError(f"memory_mb must be a number from 0, not {memory_mb!r}")
    return Store(Location.parse(store), required_manifest(store), model, memory_mb)
