"""Decides which rows and errors stand for inputs that are no more."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise

import numpy as np

from vitpack.errors import VitpackError
from vitpack.sources import Sources
from vitpack.sources.identity import RowKey, positions_of, short_digest
from vitpack.sources.locations import LocalLocation, Location, unescape
from vitpack.sources.passing import holds_previews, is_system_folder
from vitpack.sources.records import Record
from vitpack.sources.suffixes import LIST_SUFFIXES, suffix_of
from vitpack.store.folders import Folders
from vitpack.store.index import Numbers, SeenIds
from vitpack.store.parts import Part, keys_of
from vitpack.system.paths import folded, ignores_case, is_absolute, other_normal_forms


class Verdict(Enum):
    STAYS = auto()
    GONE = auto()  # dropped if the job prunes
    EXCLUDED = auto()  # always dropped, and so is the next
    SPOILED = auto()  # its input changed, and then failed


class Pruning:
    """Told what a job finds, and asked once the job has met all its inputs, the ids in `seen`."""

    def __init__(
        self,
        sources: Sources,
        seen: SeenIds,
        folders: Folders,
        is_held_elsewhere: Callable[[RowKey], bool],
    ) -> None:
        self._sources, self._seen, self._folders = sources, seen, folders
        self._is_held_elsewhere = is_held_elsewhere
        self._inputs = {str(p).rstrip("/"): p for p in (*sources.inputs, *sources.missing)}
        ids = map(sources.id_if_any, sources.inputs)
        self._id_prefixes = tuple(f"{name.rstrip('/')}/" if name else "" for name in ids)
        self._containers: dict[str, str] = {}  # from sources to fingerprints
        self._deleted: set[str] = set()
        self._deleted_in_any_case: set[str] = set()
        self._excluded: set[str] = set()
        self._spoiled: set[str] = set()
        self.unreachable = Counter[str]()

    @property
    def has_suspects(self) -> bool:
        """Whether a row may have to go though the job has met its id."""
        return bool(self._deleted or self._spoiled)

    def note_whole_container(self, key: RowKey) -> None:
        """One that was read to its end, by this job or an earlier one."""
        self._containers[key.source] = key.fingerprint

    def note_excluded(self, row_id: str) -> None:
        """A file that a list names, but that the job is to leave out."""
        self._excluded.add(row_id)

    def note_failure(self, key: RowKey, has_row: bool, is_deleted: bool) -> Verdict:
        """An input that is only out of reach keeps its row."""
        if has_row and key.fingerprint:
            self._spoiled.add(key.id)
            return Verdict.SPOILED
        if has_row and is_deleted:
            self._deleted.add(key.id)
            return Verdict.GONE
        if is_deleted and ignores_case():
            # It may have a row in another letter case, which the disk can no longer tell.
            self._deleted_in_any_case.add(folded(key.id))
        return Verdict.STAYS

    def judge(self, parts: Sequence[Part]) -> dict[Verdict, Numbers]:
        """The positions of the rows that do not simply stay."""
        found: dict[Verdict, list[int]] = {verdict: [] for verdict in Verdict}
        for position, key in self._rows_in_reach(parts):
            if (verdict := self._verdict(key.whole)) is not Verdict.STAYS:
                found[verdict].append(position)
        return {verdict: np.array(positions, np.int64) for verdict, positions in found.items()}

    def was_removed(self, row_id: str) -> bool:
        """Whether the job would have met this input, were it still there under this id."""
        if row_id in self._seen:
            return False
        has_other_form = any(other in self._seen for other in other_normal_forms(row_id))
        return has_other_form or row_id in self._excluded or row_id.startswith(self._id_prefixes)

    def _rows_in_reach(self, parts: Sequence[Part]) -> Iterator[tuple[int, RowKey]]:
        """A list can name any file. Without one, only rows under the inputs can be concerned."""
        from pyarrow import compute

        is_wide = self._lists or self.has_suspects
        start, first = "" if is_wide else os.path.commonprefix(list(self._inputs)), 0  # noqa: RUF071
        for table in (table for part in parts for table in part.tables(RowKey._fields)):
            rows = positions_of(compute.starts_with(table["source"], start).combine_chunks())
            yield from zip((first + rows).tolist(), keys_of(table.take(rows)), strict=True)
            first += len(table)

    @cached_property
    def _lists(self) -> dict[str, tuple[str, bool]]:
        """By its source and by its rows' label: each list's name, and whether it was read whole."""
        sources, found = self._sources, {}
        missing = (place for place in sources.missing if suffix_of(place.name) in LIST_SUFFIXES)
        for place in (*sources.lists, *missing):
            state = str(place), place in sources.lists and sources.lists[place].was_read_whole
            found[str(place)] = found[short_digest(sources.id_if_any(place))] = state
        return found

    def _verdict(self, key: RowKey) -> Verdict:
        if key.id in self._seen:
            if key.id in self._deleted:
                return Verdict.GONE if key.is_web else self._of_missing(key)
            return Verdict.SPOILED if key.id in self._spoiled else Verdict.STAYS
        if key.id in self._excluded:
            return Verdict.EXCLUDED
        if self._deleted_in_any_case and folded(key.id) in self._deleted_in_any_case:
            return self._of_missing(key) if is_absolute(key.source) else Verdict.STAYS
        holder, member = key.split_source()
        if holder in self._containers:
            is_passed_over = any(map(is_system_folder, member.split("/")))
            is_stale = key.before_reading != self._containers[holder]
            return Verdict.GONE if is_stale or is_passed_over else Verdict.STAYS
        if self._lists and (
            state := self._lists.get(holder) or self._lists.get(key.parsed.labels.origin)
        ):
            if not state[1]:
                return self._unreachable(state[0])
            return Verdict.STAYS if self._is_held_elsewhere(key) else Verdict.GONE
        above, slash = holder, "/"
        while slash and above not in self._inputs:
            above, slash, _ = above.rpartition("/")
        return (
            self._under_input(key, self._inputs[above], holder[len(above) + 1 :])
            if slash
            else Verdict.STAYS
        )

    def _under_input(self, key: RowKey, top: Location, below: str) -> Verdict:
        place, names = top / unescape(below) if below else top, [top.name, *below.split("/")]
        if below and top in self._sources.missing:
            return self._unreachable(str(top))
        if self._sources.excludes(place, top):
            return Verdict.EXCLUDED
        folders = (f"{str(top).rstrip('/')}/{'/'.join(names[1:n])}" for n in range(2, len(names)))
        if (
            any(map(is_system_folder, names[1:]))
            or any(holds_previews(*pair) for pair in pairwise(names[:-1]))
            or not self._sources.walked.repeated.isdisjoint(folders)
        ):
            return Verdict.GONE
        with suppress(OSError):
            return Verdict.GONE if place.has_other_case() else self._of_missing(key, place)
        return Verdict.STAYS

    def _of_missing(self, key: RowKey, place: Location | None = None) -> Verdict:
        """For a row whose file may be missing."""
        with suppress(OSError, VitpackError):
            if (place := place or self._sources.locate(key.split_source()[0])).is_gone():
                is_local = isinstance(place, LocalLocation)
                mount = is_local and self._folders.unmounted(place, key.parsed.device)  # type: ignore[arg-type]
                return self._unreachable(mount) if mount else Verdict.GONE
        return Verdict.STAYS

    def _unreachable(self, name: str) -> Verdict:
        self.unreachable[name] += 1
        return Verdict.STAYS


class OtherInputs:
    """The store's inputs that are not in this job. They are read only if a row depends on them."""

    def __init__(self, open_each: Callable[[], Iterator[Sources]]) -> None:
        self._open_each = open_each

    def hold(self, key: RowKey) -> bool:
        listed, others = self._contents
        return key.id in listed or any(_holds(sources, key) for sources in others)

    @cached_property
    def _contents(self) -> tuple[SeenIds, list[Sources]]:
        listed, others = SeenIds(), list(self._open_each())
        for sources in others:
            lists = (place for place in sources.inputs if place in sources.lists)
            for entry in (entry for place in lists for entry in sources.entries(place)):
                if isinstance(entry, Record):
                    listed.add(entry.key.id)
        return listed, others


def _holds(sources: Sources, key: RowKey) -> bool:
    """Whether a walk of these inputs would give the row."""
    for top in (top for top in sources.inputs if f"{key.source}/".startswith(f"{top}/")):
        place = sources.locate(key.source)
        if sources.id_if_any(place) == key.id and not sources.excludes(place, top):
            return not place.is_gone()
    return False
