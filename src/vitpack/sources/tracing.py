"""From a stored row back to its input."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

import pyarrow
from cachetools import LRUCache
from pyarrow import parquet

from vitpack.engine import Input
from vitpack.sources import Sources
from vitpack.sources.arrow_values import python_values
from vitpack.sources.identity import RowKey, digest
from vitpack.sources.locations import Location, Status
from vitpack.sources.options import SourceOptions
from vitpack.sources.records import File, Record
from vitpack.sources.shards import open_container
from vitpack.sources.suffixes import is_container, suffix_of

_ENTRY_BYTES = 500  # what Python needs for an entry besides its content
_AHEAD_BYTES, _AHEAD_INPUTS = 64 << 20, 1000
_FILE_LOCKS = [threading.Lock() for _ in range(61)]  # so that one pass serves all who wait

_Scan = Iterable[tuple[str, object]]  # a name and a content for each record of a file

# What scans last went by. A grid of thumbnails asks for neighbours, and a stream cannot seek.
_scanned: LRUCache[tuple[Location, Status, str], Input] = LRUCache(
    256 << 20, lambda found: found.held_bytes + _ENTRY_BYTES
)
_scanned_lock = threading.Lock()


def read_again(key: RowKey, place: Location, options: SourceOptions) -> Input | None:
    """A row's input, if it can still be found. `place` is the file that it is, or lies in."""
    if (status := place.status()) is None:
        return None
    if not (name := key.split_source()[1]):
        return Input.image(File(place, status))
    with _FILE_LOCKS[hash(place) % len(_FILE_LOCKS)]:
        if is_container(place.name):
            container = open_container("", place, status)
            members = ((each.key.split_source()[1], each.content) for each in container.records())
            return container.read_directly(name) or _find(place, status, name, members)
        # By content, since the list's rows may have moved.
        wanted, (column, row) = key.parsed.version, key.split_cell()
        found = _find(place, status, wanted, _row_group(place, column, row))
        options = SourceOptions(column, texts=options.texts, encoding=options.encoding)
        return found or _find(place, status, wanted, _rows(place, options))


def _find(place: Location, status: Status, wanted: str, scan: _Scan) -> Input | None:
    with _scanned_lock:
        if found := _scanned.get((place, status, wanted)):
            return found
    size = count = 0
    for name, content in scan:
        if isinstance(content, Input):
            with _scanned_lock, suppress(ValueError):  # it is larger than the cache
                _scanned[place, status, name] = content
            if found := content if name == wanted else found:
                size, count = size + content.held_bytes, count + 1
                if size > _AHEAD_BYTES or count > _AHEAD_INPUTS:
                    break
    return found


def _rows(place: Location, options: SourceOptions) -> _Scan:
    for entry in Sources([place], options):
        if isinstance(entry, Record) and not entry.unread:
            yield entry.key.parsed.version, entry.content


def _row_group(place: Location, column: str, row: int) -> Iterator[tuple[str, Input]]:
    """The group of a Parquet file in which the row was when it was embedded."""
    if suffix_of(place.name) != "parquet":
        return
    with suppress(pyarrow.ArrowException, KeyError, ValueError), place.open() as opened:
        file = parquet.ParquetFile(opened, buffer_size=1 << 22, pre_buffer=False)
        for group in range(file.num_row_groups):
            if (row := row - file.metadata.row_group(group).num_rows) < 0:
                batches = file.iter_batches(64, [group], [column])
                for value in chain.from_iterable(python_values(b[column]) for b in batches):
                    content = value.get("bytes") if isinstance(value, dict) else value
                    if isinstance(content, bytes):
                        yield digest(content), Input.image(content)
                    elif isinstance(content, str):
                        yield digest(content.encode()), Input.text(content)
                return
