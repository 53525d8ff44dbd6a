"""The store's inputs that are not in a job. They are read only if a row depends on them."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property

from vitpack.errors import VitpackError
from vitpack.inputs.batching import batches
from vitpack.jobs.observer import name_marks
from vitpack.sources import Sources
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import Location
from vitpack.sources.records import Record
from vitpack.store import endpoints
from vitpack.store.history import PastInput
from vitpack.store.index import id_keys, keys_for
from vitpack.store.key_sets import SeenIds
from vitpack.store.row_tables import table_of


class OtherInputs:
    def __init__(
        self, store: Location, history: Sequence[PastInput], own: Sequence[Sources]
    ) -> None:
        names = {str(place) for sources in own for place in (*sources.inputs, *sources.missing)}
        self._store, self._root = store, own[0].root
        self._history = [each for each in history if each.name not in names]
        self._ids_of = cache(_listed_ids)

    def hold(self, key: RowKey) -> bool:
        """Whether one of them would give this row."""
        keys = keys_for([key.input_id.encode()])
        is_listed = any(self._ids_of(*each).contains(keys)[0] for each in self._lists.values())
        return is_listed or any(_is_in_folder(sources, key) for sources in self._opened)

    def rivals(self, records: list[Record], origins: list[str | None]) -> list[str | None]:
        """For each record, the list that its stored row came from, if that names something else."""
        by_origin: dict[str, list[int]] = defaultdict(list)
        for at, (record, origin) in enumerate(zip(records, origins, strict=True)):
            if origin and record.key.origin not in (None, origin) and origin in self._lists:
                by_origin[origin].append(at)
        rivals: list[str | None] = [None] * len(records)
        for origin, places in by_origin.items():
            table = table_of([records[at] for at in places])
            theirs = self._ids_of(*self._lists[origin]).marks_of(id_keys(table))
            for at, their_name, name in zip(
                places, theirs, name_marks(table).tolist(), strict=True
            ):
                if their_name not in (None, name):
                    rivals[at] = str(self._lists[origin][1])
        return rivals

    @cached_property
    def _opened(self) -> list[Sources]:
        """Those that are still there."""
        opened = []
        for each in self._history:
            with suppress(VitpackError):
                place = endpoints.locate(self._store, each.name)
                opened.append(Sources([place], each.options, self._root))
        return opened

    @cached_property
    def _lists(self) -> dict[str, tuple[Sources, Location]]:
        return {each.id_of(place): (each, place) for each in self._opened for place in each.lists}


def _listed_ids(sources: Sources, place: Location) -> SeenIds:
    """Each is marked with what the list names under it."""
    ids = SeenIds()
    for batch in batches(
        (row._replace(content=None) for row in sources.rows(place)), lambda row: 1, 512
    ):
        table = table_of(batch)
        ids.add(id_keys(table), name_marks(table))
    return ids


def _is_in_folder(sources: Sources, key: RowKey) -> bool:
    for top in (top for top in sources.inputs if f"{key.source}/".startswith(f"{top}/")):
        place = sources.locate(key.source)
        if sources.id_if_any(place) == key.input_id and not sources.excludes(place, top):
            return place.status() is not None
    return False
