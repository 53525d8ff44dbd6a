"""From a stored row's `source` back to its input."""

import tarfile
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain

import pyarrow
from pyarrow import parquet

from vitpack.bulk.locations import LocalLocation, Location, Status, escape
from vitpack.bulk.sources import Sources
from vitpack.bulk.sources.arrow_values import python_values
from vitpack.bulk.sources.item import INSIDE, Item, digest
from vitpack.bulk.sources.lists import LIST_SUFFIXES, ListOptions
from vitpack.bulk.sources.passing import suffix_of
from vitpack.bulk.sources.shards import Shard, is_shard
from vitpack.spec import DecodeSettings

_KEPT_BYTES = 256 << 20
_ENTRY_BYTES = 250  # what Python needs for an entry besides its content
_AHEAD_BYTES, _AHEAD_ITEMS = 64 << 20, 1000
_LOCKS = [threading.Lock() for _ in range(61)]  # so that one reader's pass serves those who wait

Content = bytes | str
_Scan = Iterator[tuple[str, object]]  # a key and a content for each item
_Version = tuple[Location, Status]


class _Passed:
    """The items that scans last went by. A grid asks for neighbours, and a stream cannot seek."""

    def __init__(self) -> None:
        self._contents: OrderedDict[tuple[_Version, str], Content] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def find(self, version: _Version, wanted: str, scan: _Scan) -> Content | None:
        if (found := self._contents.get((version, wanted))) is not None:
            return found
        size = count = 0
        for key, content in scan:
            if isinstance(content, Content):
                self._keep((version, key), content)
                found = content if key == wanted else found
                if found is not None:
                    size, count = size + len(content), count + 1
                    if size > _AHEAD_BYTES or count > _AHEAD_ITEMS:
                        break
        return found

    def _keep(self, key: tuple[_Version, str], content: Content) -> None:
        with self._lock:
            if key not in self._contents:
                self._contents[key] = content
                self._bytes += len(content) + _ENTRY_BYTES
            self._contents.move_to_end(key)
            while self._bytes > _KEPT_BYTES:
                self._bytes -= len(self._contents.popitem(last=False)[1]) + _ENTRY_BYTES


_passed = _Passed()


def container_of(source: str) -> str:
    """The shard or list that a source lies in; for a plain file, the file."""
    pieces = source.split(INSIDE)
    for count in range(1, len(pieces)):
        start = INSIDE.join(pieces[:count])
        if is_shard(start) or suffix_of(start) in LIST_SUFFIXES:
            return start
    return source


def read_again(
    source: str, fingerprint: str, place: Location, texts: bool = False
) -> Location | Content | None:
    """A row's input, if it can still be found. `place` is the file that it is, or lies in."""
    container = container_of(source)
    if (status := place.status()) is None:
        return None
    if container == source:
        return place
    inner = source.removeprefix(container + INSIDE)
    with _LOCKS[hash(place) % len(_LOCKS)]:
        if is_shard(container):
            if span := _spans(place, status).get(inner):
                DecodeSettings().check_file_size(source, span[1])
                with place.open() as file:
                    file.seek(span[0])
                    return file.read(span[1])
            return _passed.find((place, status), source, _members(place, status))
        column, _, number = inner.rpartition("/")
        wanted = fingerprint.split("+")[0]  # by content, since rows may have moved
        in_place = _row_group(place, column, number)
        return _passed.find((place, status), wanted, in_place) or _passed.find(
            (place, status), wanted, _rows(place, ListOptions(column, texts=texts))
        )


@lru_cache(64)
def _spans(place: Location, status: Status) -> dict[str, tuple[int, int]]:
    """Where each name's first member lies in an uncompressed shard, from the headers alone."""
    spans: dict[str, tuple[int, int]] = {}
    with (
        suppress(tarfile.TarError),
        place.open() if isinstance(place, LocalLocation) else place.open_buffered() as file,
        tarfile.open(fileobj=file, mode="r:") as archive,
    ):
        for member in archive:
            if member.isfile() and not member.issparse():
                name = escape(member.name).removeprefix("./")
                spans.setdefault(name, (member.offset_data, member.size))
    return spans


def _members(place: Location, status: Status) -> _Scan:
    for item in Shard("", place, status).items(DecodeSettings()):
        yield item.source, item.content


def _rows(place: Location, options: ListOptions) -> _Scan:
    for item in Sources([place], None, options):
        if isinstance(item, Item):
            yield item.fingerprint, item.content


def _row_group(place: Location, column: str, number: str) -> _Scan:
    """The group of a Parquet file in which the row was when it was embedded."""
    if suffix_of(place.name) != "parquet":
        return
    with suppress(pyarrow.ArrowException, KeyError, ValueError), place.open() as opened:
        file, row = parquet.ParquetFile(opened, buffer_size=1 << 22, pre_buffer=False), int(number)
        for group in range(file.num_row_groups):
            if (row := row - file.metadata.row_group(group).num_rows) < 0:
                batches = file.iter_batches(64, [group], [column])
                for value in chain.from_iterable(python_values(b[column]) for b in batches):
                    content = value.get("bytes") if isinstance(value, dict) else value
                    if isinstance(content, Content):
                        encoded = content.encode() if isinstance(content, str) else content
                        yield digest(encoded), content
                return
