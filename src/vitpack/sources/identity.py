"""A row's identity: its id, source and fingerprint. No other module builds or splits them.

docs/store.md defines their forms, which are part of the store's format.
"""

import re
from typing import Any, NamedTuple, Self
from unicodedata import normalize

import numpy as np
import pyarrow
import xxhash
from numpy.typing import NDArray

from vitpack.sources.locations import Location, Status
from vitpack.sources.suffixes import LIST_SUFFIXES, is_container, suffix_of

_INSIDE = "::"  # in a source, between a container or list and the place within it
_AFTER_READING = "+@"  # in a fingerprint, before what is known only once the file has been read
_OF_FILE = re.compile(r"(\d+):(-?\d+)(\+\w+)?(?:\+@(\w+):(\d+):(\d+))?")
# Only what fits 64 bits, which leaves out times after the year 2255.
_SIZE_AND_TIME = r"^(?P<size>\d{1,18}):(?P<time>-?[0-8]?\d{1,18})(?:\+\w+)?\+@"
_FILE_NAME = rf"(?s)(\.\w+){_INSIDE}.*$|/[^/]*$"  # a container or a list counts as a folder


def digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


class FileFingerprint(NamedTuple):
    size: int
    modified_ns: int
    columns: str  # a digest of what its list says of it
    digest: str  # of the content. Like the next two, it is absent until the file has been read.
    device: int
    inode: int  # 0 on an object store


class RowKey(NamedTuple):
    id: str
    source: str  # where to read the input again
    fingerprint: str = ""  # changes when the input does; empty if it could not be looked at

    @classmethod
    def of_file(cls, row_id: str, place: Location, status: Status) -> Self:
        return cls(row_id, str(place), f"{status.size}:{status.modified_ns}")

    @classmethod
    def of_container(cls, row_id: str, place: Location, status: Status, caption: str) -> Self:
        """All its rows, and no others, have its fingerprint: counting them shows if it is whole."""
        named = f"{row_id}\0{caption}" if caption else row_id
        fingerprint = f"{status.size}:{status.modified_ns}:{digest(named.encode())[:16]}"
        return cls(row_id, str(place), fingerprint)

    def member(self, name_in_id: str, name: str) -> "RowKey":
        return RowKey(f"{self.id}/{name_in_id}", f"{self.source}{_INSIDE}{name}", self.fingerprint)

    def cell(self, column: str, row: int) -> "RowKey":
        return self.member(str(row), f"{column}/{row}")

    def holds_id(self, row_id: str) -> bool:
        """Whether that could be the id of a member."""
        return row_id.startswith(f"{self.id}/")

    def with_content(self, content: bytes) -> "RowKey":
        return RowKey(self.id, self.source, digest(content))

    def with_columns(self, values: tuple[Any, ...]) -> "RowKey":
        noted = digest(ascii(values).encode())[:16]
        return RowKey(self.id, self.source, f"{self.fingerprint}+{noted}")

    def after_reading(self, content_digest: str, status: Status) -> "RowKey":
        read = f"{_AFTER_READING}{content_digest}:{status.device}:{status.inode}"
        return RowKey(self.id, self.source, self.fingerprint + read)

    @property
    def file(self) -> FileFingerprint | None:
        """None for a container's member, and for a list's bytes or text."""
        if not (found := _OF_FILE.fullmatch(self.fingerprint)):
            return None
        size, time, columns, content, device, inode = found.groups("")
        return FileFingerprint(
            int(size), int(time), columns, content, int(device or 0), int(inode or 0)
        )

    def describes(self, holder: Status, content_digest: str) -> bool:
        """Whether the input is what it was: by its digest if that was noted, else by its file."""
        noted = file.digest if (file := self.file) else ""
        if noted or self.holder_size is None:
            return content_digest == (noted or self.content_digest)
        return re.split("[:+]", self.fingerprint)[:2] == [str(holder.size), str(holder.modified_ns)]

    @property
    def holder_size(self) -> int | None:
        """The size of the file or the container. None for a list's bytes or text."""
        size, colon, _ = self.fingerprint.partition(":")
        return int(size) if colon else None

    @property
    def content_digest(self) -> str:
        """The digest of a list's bytes or text."""
        return self.fingerprint.partition("+")[0]

    @property
    def file_and_columns(self) -> str:
        return normalize("NFC", self.source) + self.fingerprint.partition("+")[2]

    def split_source(self) -> tuple[str, str]:
        """The file that holds the input, and the place within it, which a plain file lacks."""
        pieces = self.source.split(_INSIDE)
        for count in range(1, len(pieces)):
            holder = _INSIDE.join(pieces[:count])
            if is_container(holder) or suffix_of(holder) in LIST_SUFFIXES:
                return holder, _INSIDE.join(pieces[count:])
        return self.source, ""

    def split_cell(self) -> tuple[str, int]:
        """The column and the row of a list."""
        column, _, row = self.split_source()[1].rpartition("/")
        return column, int(row)

    @property
    def folder(self) -> str:
        """The folder, container or list that holds the input, with a final slash."""
        return re.sub(_FILE_NAME, r"\1", self.source) + "/"


def source_prefixes(folder: str) -> list[str]:
    """How the sources begin that lie in a folder, a container or a list."""
    return [folder.rstrip("/") + end for end in ("/", _INSIDE)]


# The same for whole Arrow columns. pyarrow.compute is slow to import.


def folders_of(sources: Any) -> Any:
    """`RowKey.folder` for each source, without the final slash."""
    from pyarrow import compute

    return compute.replace_substring_regex(sources, _FILE_NAME, r"\1")


def before_reading(column: Any) -> tuple[Any, NDArray[np.uint64]]:
    """Fingerprints as a walk would find them, and each one's inode, or 0."""
    from pyarrow import compute

    fingerprints = column.combine_chunks()
    halves = compute.split_pattern(fingerprints, _AFTER_READING, max_splits=1)
    was_read = compute.match_substring(fingerprints, _AFTER_READING)
    ends = compute.split_pattern(fingerprints.filter(was_read), ":", max_splits=1, reverse=True)
    inodes = np.zeros(len(column), np.uint64)
    inodes[_positions(was_read)] = _numbers(compute.list_element(ends, 1), pyarrow.uint64())
    return compute.list_element(halves, 0), inodes


def sizes_and_times(column: Any) -> tuple[NDArray[np.int64], ...]:
    """The positions of the fingerprints that have a file's digest, their sizes and their times."""
    from pyarrow import compute

    found = compute.extract_regex(column.combine_chunks(), _SIZE_AND_TIME)
    numbers = (_numbers(field, pyarrow.int64()) for field in found.drop_null().flatten())
    return _positions(found.is_valid()), *numbers


def _positions(mask: Any) -> NDArray[np.int64]:
    return np.flatnonzero(_numbers(mask, pyarrow.uint8()))


def _numbers(values: Any, kind: Any) -> NDArray[Any]:
    """Not by `to_numpy`, which imports pandas."""
    return np.from_dlpack(values.cast(kind))
