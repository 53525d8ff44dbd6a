"""From a job's entries to inputs that are in memory. Files are read side by side."""

import io
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import xxhash

from vitpack.engine import FileContent, Input, looks_like_image, map_ahead
from vitpack.errors import InputError
from vitpack.sources.addresses import Address
from vitpack.sources.identity import RowKey, digest
from vitpack.sources.locations import LocalLocation, Location, Status, cause_of, unescape
from vitpack.sources.records import Container, Entry, File, Record
from vitpack.spec import DecodeSettings

_THREADS = 32  # an object store answers slowly, but answers many at once
_AHEAD_FILES, _AHEAD_BYTES = 64, 256 << 20
_READ_BYTES = 1 << 20
_QUICK_SECONDS = 0.001

Value = TypeVar("Value")
Result = TypeVar("Result")


def side_by_side(
    function: Callable[[Value], Result],
    values: Iterable[Value],
    waits: Callable[[Value], bool],
    size: Callable[[Value], int] = lambda value: 0,
) -> Iterator[Result]:
    """`map`, with threads for the values for which `function` waits on storage."""

    def share(value: Value) -> float:
        return max(1 / _AHEAD_FILES, size(value) / _AHEAD_BYTES)

    return map_ahead(function, values, _THREADS, share, waits)


def reading(
    read: Callable[[Value], Result],
    values: Iterable[Value],
    is_unread: Callable[[Value], bool] = lambda value: True,
    size: Callable[[Value], int] = lambda value: 0,
) -> Iterator[Result]:
    """As `side_by_side`, but with no threads while the storage is so quick that they only cost.

    One read in every `period` is timed on this thread: the slower it is, the longer the period.
    """
    period, turns = _AHEAD_FILES, itertools.count(1)

    def timed(value: Value) -> Result:
        nonlocal period
        start, result = time.monotonic(), read(value)
        seconds = time.monotonic() - start
        period = 1 if seconds < _QUICK_SECONDS else int(_THREADS * seconds / _QUICK_SECONDS)
        return result

    def task(value: Value) -> tuple[Callable[[Value], Result], Value, bool]:
        if not is_unread(value):
            return read, value, False
        return (read, value, True) if next(turns) % period else (timed, value, False)

    tasks = map(task, values)
    return side_by_side(lambda t: t[0](t[1]), tasks, lambda t: t[2], lambda t: size(t[1]))


def expand(entries: Iterable[Entry], settings: DecodeSettings) -> Iterator[Entry]:
    for entry in entries:
        yield from entry.expand(settings) if isinstance(entry, Container) else [entry]


def fetch(entries: Iterable[Entry], settings: DecodeSettings) -> Iterator[Entry]:
    """Containers are expanded. A record gets its content and its digest, or an error."""

    def read(entry: Entry) -> Entry:
        if not (isinstance(entry, Record) and entry.unread):
            return entry
        try:
            return _read(entry, entry.unread, settings)
        except InputError as error:
            return entry._replace(content=error)

    return reading(read, expand(entries, settings), _is_unread, size_of)


def _is_unread(entry: Entry) -> bool:
    return isinstance(entry, Record) and entry.unread is not None


def _read(record: Record, unread: File | Address, settings: DecodeSettings) -> Record:
    if isinstance(unread, Address):
        from vitpack.sources.downloading import download

        content, stamp = download(unread)
        assert content is not None
        key = record.key.having(stamp=stamp).after_reading(digest(content))
        return record.having_read(key, FileContent(unread.url, content))
    if unread.medium != "image":  # it may be too large for memory, so its decoder reads it
        return with_digest(record, None)
    read = read_file(unread.place, unread.status, settings)
    return record.having_read(record.key.after_reading(digest(read.content), unread.status), read)


def with_digest(record: Record, stored: RowKey | None) -> Record:
    """Its content is not kept. With `stored`, a host can say that nothing has changed."""
    unread = record.unread
    if isinstance(unread, File):
        found = digest_of_file(unread.place, unread.status)
        return record._replace(key=record.key.after_reading(found, unread.status))
    from vitpack.sources.downloading import download

    assert unread and stored
    old = stored.parsed
    content, stamp = download(unread, old.stamp if stored.source == unread.url else "")
    found = old.digest if content is None else digest(content)
    return record._replace(key=record.key.having(stamp=stamp).after_reading(found))


def size_of(entry: Entry) -> int:
    """The bytes that it holds once it has been fetched, as far as they are known."""
    if not (isinstance(entry, Record) and isinstance(entry.content, Input)):
        return 0
    return file.status.size if (file := entry.file) else entry.content.held_bytes


def read_file(place: Location, status: Status, settings: DecodeSettings) -> FileContent:
    name = unescape(str(place))
    if status.is_folder or status.is_special:
        raise InputError(f"{name} is not a regular file")
    settings.check_file_size(name, status.size)
    try:
        return FileContent(name, place.read())
    except OSError as error:
        raise InputError(f"{name} cannot be read: {cause_of(error)}") from error


def is_image(file: File) -> bool:
    """Looks into a doubtful file. One that cannot be opened counts, so that it is reported."""
    if not file.is_doubtful:
        return True
    try:
        with file.place.open() as opened:
            return looks_like_image(opened.read(32))
    except OSError:
        return True


def digest_of_file(place: Location, status: Status) -> str:
    """Raises InputError if it cannot be read, or is no longer the file that `status` describes."""
    found = xxhash.xxh3_128()
    try:
        if status.is_folder or status.is_special:
            raise OSError("it is not a regular file")
        with io.FileIO(place) if isinstance(place, LocalLocation) else place.open() as file:
            for start in range(0, status.size, _READ_BYTES):
                found.update(file.read(min(_READ_BYTES, status.size - start)))
        if place.status() != status:
            raise OSError("it is being changed")
    except OSError as error:
        raise InputError(f"{unescape(str(place))} cannot be read: {cause_of(error)}") from error
    return found.hexdigest()
