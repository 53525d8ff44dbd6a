"""Decides which rows and errors stand for inputs that are no more."""

from vitpack.bulk.locations import unescape
from vitpack.bulk.sources import Sources
from vitpack.bulk.sources.shards import Shard
from vitpack.bulk.sources.tracing import container_of
from vitpack.bulk.store.index import SeenIds


class Pruning:
    """Told what a job finds, and asked once the job has met all its inputs, the ids in `seen`."""

    def __init__(self, sources: Sources, seen: SeenIds) -> None:
        self._seen = seen
        self._folders = [place for place, status in sources.inputs.items() if status.is_folder]
        self._lists = {str(place) for place in sources.lists}
        ids = map(sources.id_of, sources.inputs)
        self._id_prefixes = tuple(f"{name.rstrip('/')}/" if name else "" for name in ids)
        self._shards: dict[str, str] = {}  # from sources to fingerprints
        self._missing: set[str] = set()

    def note_whole_shard(self, shard: Shard) -> None:
        """One that was read to its end, by this job or an earlier one."""
        self._shards[str(shard.location)] = shard.fingerprint

    def note_missing(self, item_id: str) -> None:
        """A file that a list names, but that is not there."""
        self._missing.add(item_id)

    def is_gone(self, item_id: str, source: str, fingerprint: str) -> bool:
        if item_id in self._seen:
            return item_id in self._missing
        container = container_of(source)
        if container in self._lists:
            return True
        if container in self._shards:
            return fingerprint != self._shards[container]
        above = next((f for f in self._folders if container.startswith(str(f / ""))), None)
        try:
            return above is not None and above.resolve(unescape(container)).is_gone()
        except OSError:
            return False

    def was_removed(self, item_id: str) -> bool:
        """Whether the job would have met this input, were it still there."""
        return item_id.startswith(self._id_prefixes) and item_id not in self._seen
