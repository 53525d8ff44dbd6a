"""What a file's row notes of the file, so that it can be recognised under another name."""

import io
import re
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow
import xxhash
from numpy.typing import NDArray

from vitpack.bulk.locations import LocalLocation, Location, Status

_NOTE = "+@"  # in a fingerprint, before the part that cannot be had without reading the file
_OF_FILE = re.compile(r"(\d+):(-?\d+)(\+\w+)?(?:\+@(\w+):(\d+):(\d+))?")
# Only what fits 64 bits, which leaves out times after the year 2255.
_SIZE_AND_TIME = r"^(?P<size>\d{1,18}):(?P<time>-?[0-8]?\d{1,18})(?:\+|$)"
_READ_BYTES = 1 << 20


class FileFingerprint(NamedTuple):
    size: int
    modified_ns: int
    columns: str  # a digest of what its list says of it
    digest: str  # of the content; empty in rows of the first release, like the rest
    device: int
    inode: int  # 0 on an object store

    @classmethod
    def parse(cls, fingerprint: str) -> Self | None:
        """None for that of a shard's member, or of a list's bytes or text."""
        if found := _OF_FILE.fullmatch(fingerprint):
            size, time, columns, digest, device, inode = found.groups("")
            return cls(int(size), int(time), columns, digest, int(device or 0), int(inode or 0))
        return None


def with_note(fingerprint: str, digest: str, status: Status) -> str:
    return f"{fingerprint}{_NOTE}{digest}:{status.device}:{status.inode}" if digest else fingerprint


def without_notes(column: Any) -> tuple[Any, NDArray[np.uint64]]:
    """A column of fingerprints as a walk would find them, and each one's inode, or 0."""
    from pyarrow import compute

    halves = compute.split_pattern(fingerprints := column.combine_chunks(), _NOTE, max_splits=1)
    is_noted = compute.match_substring(fingerprints, _NOTE)
    ends = compute.split_pattern(fingerprints.filter(is_noted), ":", max_splits=1, reverse=True)
    inodes = np.zeros(len(column), np.uint64)
    inodes[_positions(is_noted)] = _numbers(compute.list_element(ends, 1), pyarrow.uint64())
    return compute.list_element(halves, 0), inodes


def sizes_and_times(column: Any) -> tuple[NDArray[np.int64], ...]:
    """The positions of files in a column of fingerprints, their sizes and their times."""
    from pyarrow import compute

    found = compute.extract_regex(column.combine_chunks(), _SIZE_AND_TIME)
    numbers = (_numbers(field, pyarrow.int64()) for field in found.drop_null().flatten())
    return _positions(found.is_valid()), *numbers


def _positions(mask: Any) -> NDArray[np.int64]:
    return np.flatnonzero(_numbers(mask, pyarrow.uint8()))


def _numbers(values: Any, kind: Any) -> NDArray[Any]:
    """Not by `to_numpy`, which imports pandas."""
    return np.from_dlpack(values.cast(kind))


def digest_of_file(place: Location, status: Status) -> str:
    """Empty if it cannot be read, or is no longer the file that `status` describes."""
    digest = xxhash.xxh3_128()
    try:
        with io.FileIO(place) if isinstance(place, LocalLocation) else place.open() as file:
            for start in range(0, status.size, _READ_BYTES):
                digest.update(file.read(min(_READ_BYTES, status.size - start)))
        return digest.hexdigest() if place.status() == status else ""
    except OSError:
        return ""
