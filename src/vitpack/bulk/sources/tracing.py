"""From a stored row's `source` back to its input."""

from vitpack.bulk.locations import Location, unescape
from vitpack.bulk.sources import Sources
from vitpack.bulk.sources.item import INSIDE, Item
from vitpack.bulk.sources.lists import LIST_SUFFIXES, ListOptions
from vitpack.bulk.sources.passing import suffix_of
from vitpack.bulk.sources.shards import Shard, is_shard
from vitpack.spec import DecodeSettings


def container_of(source: str) -> str:
    """The shard or list that a source lies in; for a plain file, the file."""
    pieces = source.split(INSIDE)
    for count in range(1, len(pieces)):
        start = INSIDE.join(pieces[:count])
        if is_shard(start) or suffix_of(start) in LIST_SUFFIXES:
            return start
    return source


def read_again(source: str, fingerprint: str, near: Location) -> Location | bytes | None:
    """A row's image, if it can still be found. `near` lends its settings to the same bucket."""
    container = container_of(source)
    place = near.resolve(unescape(container))
    status = place.status()
    if container == source or status is None:
        return place
    if is_shard(container):
        members = Shard("", place, status).items(DecodeSettings())
        found = next((item for item in members if item.source == source), None)
    else:  # by content, since rows may have moved
        column = source.removeprefix(container + INSIDE).rpartition("/")[0]
        rows = Sources([place.address()], None, ListOptions(column))
        wanted = fingerprint.split("+")[0]
        found = next((i for i in rows if isinstance(i, Item) and i.fingerprint == wanted), None)
    return found.content if found and isinstance(found.content, bytes) else None
