"""Decides which rows and errors stand for inputs that are no more."""

from functools import cached_property

from vitpack.bulk.locations import LocalLocation, unescape
from vitpack.bulk.sources import Sources
from vitpack.bulk.sources.item import INSIDE
from vitpack.bulk.sources.passing import is_system_folder
from vitpack.bulk.sources.shards import Shard
from vitpack.bulk.sources.tracing import container_of
from vitpack.bulk.store.index import SeenIds
from vitpack.paths import folded, ignores_case, is_absolute, other_normal_forms


class Pruning:
    """Told what a job finds, and asked once the job has met all its inputs, the ids in `seen`."""

    def __init__(self, sources: Sources, seen: SeenIds) -> None:
        self._sources, self._seen = sources, seen
        self._inputs = {str(place).rstrip("/"): place for place in sources.inputs}
        ids = map(sources.id_if_any, sources.inputs)
        self._id_prefixes = tuple(f"{name.rstrip('/')}/" if name else "" for name in ids)
        self._shards: dict[str, str] = {}  # from sources to fingerprints
        self._missing: set[str] = set()
        self._missing_in_any_case: set[str] = set()
        self._excluded: set[str] = set()

    @cached_property
    def _lists(self) -> set[str]:
        return {str(place) for place, each in self._sources.lists.items() if each.was_read_whole}

    def note_whole_shard(self, shard: Shard) -> None:
        """One that was read to its end, by this job or an earlier one."""
        self._shards[str(shard.location)] = shard.fingerprint

    def note_missing(self, item_id: str) -> None:
        """A file that a list names, but that is not there."""
        self._missing.add(item_id)

    def note_missing_without_row(self, item_id: str) -> None:
        """It may have one in another letter case, which the disk can no longer tell."""
        if ignores_case():
            self._missing_in_any_case.add(folded(item_id))

    def note_excluded(self, item_id: str) -> None:
        """A file that a list names, but that the job is to leave out."""
        self._excluded.add(item_id)

    def is_gone(self, item_id: str, source: str, fingerprint: str) -> bool:
        if item_id in self._seen:
            return item_id in self._missing
        if self._missing_in_any_case and folded(item_id) in self._missing_in_any_case:
            return _is_deleted(source)
        container = container_of(source)
        if container in self._lists or item_id in self._excluded:
            return True
        if container in self._shards:
            names = source.removeprefix(container + INSIDE).split("/")
            return fingerprint != self._shards[container] or any(map(is_system_folder, names))
        above, slash = container, "/"
        while slash and above not in self._inputs:
            above, slash, _ = above.rpartition("/")
        if not slash:
            return False
        top, below = self._inputs[above], container[len(above) + 1 :]
        place = top / unescape(below) if below else top
        try:
            return self._sources.leaves_out(place, top) or place.is_gone() or place.has_other_case()
        except OSError:
            return False

    def was_removed(self, item_id: str) -> bool:
        """Whether the job would have met this input, were it still there under this id."""
        if item_id in self._seen:
            return False
        is_respelt = any(other in self._seen for other in other_normal_forms(item_id))
        return is_respelt or item_id in self._excluded or item_id.startswith(self._id_prefixes)


def _is_deleted(source: str) -> bool:
    try:
        return is_absolute(source) and LocalLocation(unescape(source)).is_gone()
    except OSError:
        return False
