"""Decides which rows and errors stand for inputs that are no more."""

from functools import cached_property

from vitpack.sources import Sources
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import LocalLocation, unescape
from vitpack.sources.passing import is_system_folder
from vitpack.store.index import SeenIds
from vitpack.system.paths import folded, ignores_case, is_absolute, other_normal_forms


class Pruning:
    """Told what a job finds, and asked once the job has met all its inputs, the ids in `seen`."""

    def __init__(self, sources: Sources, seen: SeenIds, prune: bool) -> None:
        self._sources, self._seen, self.is_on = sources, seen, prune
        self._inputs = {str(place).rstrip("/"): place for place in sources.inputs}
        ids = map(sources.id_if_any, sources.inputs)
        self._id_prefixes = tuple(f"{name.rstrip('/')}/" if name else "" for name in ids)
        self._containers: dict[str, str] = {}  # from sources to fingerprints
        self._deleted: set[str] = set()
        self._deleted_in_any_case: set[str] = set()
        self._excluded: set[str] = set()
        self.spoiled: set[str] = set()  # ids whose inputs changed and then failed

    @cached_property
    def _lists(self) -> set[str]:
        return {str(place) for place, each in self._sources.lists.items() if each.was_read_whole}

    def note_whole_container(self, key: RowKey) -> None:
        """One that was read to its end, by this job or an earlier one."""
        self._containers[key.source] = key.fingerprint

    def note_excluded(self, row_id: str) -> None:
        """A file that a list names, but that the job is to leave out."""
        self._excluded.add(row_id)

    def note_failure(self, key: RowKey, has_row: bool, is_deleted: bool) -> bool:
        """Returns whether the input keeps a row, as one does that is only out of reach."""
        if has_row and key.fingerprint:
            self.spoiled.add(key.id)
        elif has_row and is_deleted and self.is_on:
            self._deleted.add(key.id)
        elif is_deleted and self.is_on and ignores_case():
            # It may have a row in another letter case, which the disk can no longer tell.
            self._deleted_in_any_case.add(folded(key.id))
        return has_row and key.id not in self.spoiled and key.id not in self._deleted

    def is_gone(self, key: RowKey) -> bool:
        if key.id in self._seen:
            return key.id in self._deleted
        if self._deleted_in_any_case and folded(key.id) in self._deleted_in_any_case:
            return _is_deleted(key.source)
        holder, member = key.split_source()
        if holder in self._lists or key.id in self._excluded:
            return True
        if holder in self._containers:
            is_passed_over = any(map(is_system_folder, member.split("/")))
            return key.fingerprint != self._containers[holder] or is_passed_over
        above, slash = holder, "/"
        while slash and above not in self._inputs:
            above, slash, _ = above.rpartition("/")
        if not slash:
            return False
        top, below = self._inputs[above], holder[len(above) + 1 :]
        place = top / unescape(below) if below else top
        try:
            return self._sources.leaves_out(place, top) or place.is_gone() or place.has_other_case()
        except OSError:
            return False

    def was_removed(self, row_id: str) -> bool:
        """Whether the job would have met this input, were it still there under this id."""
        if row_id in self._seen:
            return False
        has_other_form = any(other in self._seen for other in other_normal_forms(row_id))
        return has_other_form or row_id in self._excluded or row_id.startswith(self._id_prefixes)


def _is_deleted(source: str) -> bool:
    try:
        return is_absolute(source) and LocalLocation(unescape(source)).is_gone()
    except OSError:
        return False
