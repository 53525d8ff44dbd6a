"""An open store, as the library, the commands and the page all read it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from vitpack.arrays.dtypes import as_float32
from vitpack.arrays.interop import is_tensor, to_numpy
from vitpack.engine import Embed, Engine, Input, Vectors
from vitpack.errors import InputError
from vitpack.sources import PathLike
from vitpack.sources.locations import Location
from vitpack.store.consistency import read_consistently
from vitpack.store.index import Index
from vitpack.store.manifest import required_manifest
from vitpack.store.originals import Originals
from vitpack.store.parts import Part
from vitpack.store.query.blocks import Blocks
from vitpack.store.query.copies import copies
from vitpack.store.query.duplicates import duplicates
from vitpack.store.query.filters import Filter, Where
from vitpack.store.query.matches import Match
from vitpack.store.query.nearest import nearest
from vitpack.system.hardware import usable_memory

_USUAL_MEMORY_MB = 4096


class Reader:
    """`memory_mb` of the store stay in memory after a search."""

    def __init__(self, store: PathLike, memory_mb: float | None = None) -> None:
        if memory_mb is None:
            memory_mb = min(_USUAL_MEMORY_MB, usable_memory() / 2e6)
        self.location, self.manifest = Location.parse(store), required_manifest(store)
        self.originals = Originals(self.location, self.manifest.inputs == "texts")
        self._blocks = Blocks(memory_mb * 1e6)

    def count(self) -> int:
        def count(parts: list[Part], unfinished: bool) -> int:
            return Index(parts).rows if unfinished else sum(part.describe()[0] for part in parts)

        return read_consistently(self.location, count)

    def filter(self, under: PathLike | None = None, where: Where | None = None) -> Filter:
        return Filter(under, where, self.manifest.columns)

    def nearest(
        self, queries: Vectors, k: int | None, min_score: float, wanted: Filter
    ) -> list[list[Match]]:
        def find(parts: list[Part], unfinished: bool) -> list[list[Match]]:
            return nearest(self._blocks.read(parts, unfinished), queries, k, min_score, wanted)

        return read_consistently(self.location, find)

    def duplicates(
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

        groups = read_consistently(self.location, find)
        return groups if similar else copies(groups, self.originals, on_progress, on_unchecked)

    def vector_of(self, row_id: str) -> Vectors | None:
        wanted = self.filter().among([row_id])

        def find(parts: list[Part], unfinished: bool) -> Vectors | None:
            rows = (block.vectors[wanted(block)] for block in self._blocks.read(parts, unfinished))
            return next((found[0] for found in rows if len(found)), None)

        return read_consistently(self.location, find)

    def engine_for_queries(self, engine: Engine) -> Engine:
        """Raises unless its vectors can be compared with the store's."""
        engine = self.manifest.engine_as_made(engine, self.location)
        self.manifest.require_same_model(engine.info.identity(), self.location)
        self.manifest.require_same_preprocessing(engine.info, self.location)
        return engine

    def embed(self, engine: Engine, query: Input) -> Vectors:
        task = (
            self.manifest.image_task(engine.info, self.location) if query.has("image") else Embed()
        )
        return engine.result_of(task, query)

    def as_query(self, vector: Any) -> Vectors:
        """A user's own vector, at unit length."""
        try:
            given = as_float32(to_numpy(vector)) if is_tensor(vector) else vector
            values = np.asarray(given, np.float64)
        except (TypeError, ValueError):
            raise InputError(f"a vector is a row of numbers, not {vector!r:.100}") from None
        if values.shape not in ((dim := self.manifest.dim,), (1, dim)):
            raise InputError(
                f"this store's vectors have the shape [{dim}], not {list(values.shape)}"
            )
        if not 0 < (length := float(np.linalg.norm(values))) < math.inf:
            raise InputError("the vector is all zeros, or holds a value that is not finite")
        return (values.reshape(-1) / length).astype(np.float32)
