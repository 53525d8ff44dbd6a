"""An open store, as the library, the commands and the page all read it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from vitpack.arrays.dtypes import as_float32
from vitpack.arrays.interop import is_tensor, to_numpy
from vitpack.engine import Embed, Engine, Vectors
from vitpack.errors import InputError, VitpackError
from vitpack.inputs.parts import Input
from vitpack.sources import PathLike
from vitpack.sources.addresses import FetchRules
from vitpack.sources.locations import LocalLocation, Location, unescape
from vitpack.spec import COPY_SCORE, SIMILAR_SCORE
from vitpack.store.consistency import read_consistently
from vitpack.store.history import read_history
from vitpack.store.manifest import required_manifest
from vitpack.store.mounts import FOLDERS, Folders
from vitpack.store.originals import Originals, OriginalsOf
from vitpack.store.parts import PartFile, read_object
from vitpack.store.query.blocks import Block, Blocks, Progress
from vitpack.store.query.conditions import Where, known_column
from vitpack.store.query.copies import copies
from vitpack.store.query.duplicates import Rows, duplicates
from vitpack.store.query.filters import Filter
from vitpack.store.query.matches import Match
from vitpack.store.query.nearest import nearest
from vitpack.store.query.search import Query, Selection, Target
from vitpack.store.upgrades import as_current, is_old
from vitpack.system import paths
from vitpack.system.hardware import usable_memory

_USUAL_MEMORY_MB = 4096

Result = TypeVar("Result")


class Remade(VitpackError):
    """The store that was opened has given way to one with other vectors."""


class Reader:
    """`memory_mb` of the store stay in memory after a search."""

    def __init__(
        self,
        store: PathLike | Location,
        memory_mb: float | None = None,
        hosts: tuple[str, ...] = (),
    ) -> None:
        if memory_mb is None:
            memory_mb = min(_USUAL_MEMORY_MB, usable_memory() / 2e6)
        self.location, self.manifest = Location.parse(store), required_manifest(store)
        self.originals = Originals(self.location, self.manifest, FetchRules(hosts))
        self._blocks, self._checked = Blocks(memory_mb * 1e6), set[PartFile]()

    def read(self, read: Callable[[list[PartFile]], Result]) -> Result:
        """`read` gets the parts, which are known to be this store's. It may run again."""

        def checked(parts: list[PartFile]) -> Result:
            if new := [part for part in parts if part not in self._checked]:
                self._read_manifest_again()
                for part in new:
                    self.manifest.require_own(part)
                if any(map(is_old, new)):
                    return read(as_current(self.location, self.manifest.root, parts))
                self._checked = set(map(replace, parts))  # copies, which hold no file's content
            return read(parts)

        return read_consistently(self.location, checked)

    def scan(self, wanted: Filter, read: Callable[[Iterator[Block]], Result]) -> Result:
        """`read` gets the rows that pass, a block at a time. It may run again."""

        def passing(parts: list[PartFile]) -> Iterator[Block]:
            for block in self._blocks.read(parts):
                if (mask := wanted(block)) is None or mask.all():
                    yield block
                elif mask.any():
                    yield Block(block.vectors[mask], block.labels.filter(mask))

        return self.read(lambda parts: read(passing(parts)))

    def count(self) -> int:
        return self.read(lambda parts: sum(part.rows for part in parts))

    def filter(self, under: PathLike | None = None, where: Where | None = None) -> Filter:
        wanted = Filter() if under is None else Filter().under(under, self._links)
        if where is None:
            return wanted
        self._read_manifest_again()  # a job may have added a column
        columns, class_names = list(self.manifest.columns), self.manifest.class_names
        return wanted.where(where, columns, self._whole_column, class_names)

    def search(
        self,
        targets: Sequence[Target],
        selection: Selection,
        wanted: Filter,
        on_progress: Progress = lambda done, total: None,
    ) -> list[list[Match]]:
        if selection.group_by is not None:
            self._read_manifest_again()
            column = known_column(selection.group_by, list(self.manifest.columns))
            selection = replace(selection, group_by=column)

        def find(parts: list[PartFile]) -> list[list[Match]]:
            blocks = partial(self._blocks.for_search, parts, on_progress)
            return nearest(blocks, targets, selection, wanted)

        return self.read(find)

    def duplicates(
        self,
        min_score: float | None,
        similar: bool,
        wanted: Filter,
        on_progress: Callable[[int, int], None],
        on_unchecked: Callable[[Match, str], None],
        against: "Reader | None" = None,
    ) -> list[list[Match]]:
        """`wanted` is for this store's rows. A copy is one of a whole file."""

        usual = SIMILAR_SCORE if similar else COPY_SCORE
        least = usual if min_score is None else min_score

        def rows(reader: Reader, wanted: Filter, parts: list[PartFile]) -> Rows:
            name = str(reader.location) if against else None
            shape = sum(part.rows for part in parts), reader.manifest.dim
            wanted = wanted if similar else wanted.first_rows()
            return Rows(partial(reader.blocks, parts), *shape, wanted, name)

        def compare(*sides: Rows) -> list[list[Match]]:
            return duplicates([*sides], least, similar, self.originals.are_texts, on_progress)

        def find(parts: list[PartFile]) -> list[list[Match]]:
            ours = rows(self, wanted, parts)
            if against is None:
                return compare(ours)
            return against.read(lambda theirs: compare(ours, rows(against, Filter(), theirs)))

        def across(groups: list[list[Match]]) -> list[list[Match]]:
            return [g for g in groups if against is None or len({match.store for match in g}) > 1]

        if against is not None:
            if against.location == self.location:
                raise InputError("a store cannot be compared against itself; name another")
            against.manifest.require_match(self.manifest, against.location)
        groups = across(self.read(find))
        if similar:
            return groups
        return across(copies(groups, self.originals_with(against), on_progress, on_unchecked))

    def blocks(self, parts: list[PartFile]) -> Iterator[Block]:
        return self._blocks.read(parts)

    def originals_with(self, other: "Reader | None" = None) -> OriginalsOf:
        return lambda m: (other if other and m.store == str(other.location) else self).originals

    def _read_manifest_again(self) -> None:
        now = required_manifest(self.location)
        if {**now.made_by, "model": ""} != {**self.manifest.made_by, "model": ""}:
            raise Remade(
                f"{self.location} was made anew, with another model or other settings "
                f"({now.model}), after it was opened; open it again"
            )
        self.manifest = now

    def _links(self) -> list[LocalLocation]:
        names = (each.name for each in read_history(self.location, self.manifest.root))
        inputs = [LocalLocation(unescape(name)) for name in names if paths.is_absolute(name)]
        return [*inputs, *Folders(read_object(self.location / FOLDERS)).links()]

    def _whole_column(self, name: str) -> list[Any]:
        return self.read(lambda parts: list(self._blocks.column(parts, name)))

    def engine_for_queries(self, engine: Engine) -> Engine:
        """Raises unless its vectors can be compared with the store's."""
        engine = self.manifest.engine_as_made(engine, self.location)
        self.manifest.require_same_model(engine.info.identity(), self.location)
        self.manifest.require_same_preprocessing(engine.info, self.location)
        return engine

    def target(self, query: Query, engine: Engine | None) -> Target:
        """`engine` may be None unless the query needs a model."""
        if engine is None:
            return query.target()
        inputs = query.inputs(engine.info)
        return query.target([engine.result_of(self.query_task(engine, i), i) for i in inputs])

    def query_task(self, engine: Engine, query: Input) -> Embed:
        return self.manifest.query_task(engine.info, self.location, query.has("image"))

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
