"""What a file's row notes of the file, so that it can be recognised under another name."""

import io
import re
from typing import NamedTuple, Self

import xxhash

from vitpack.bulk.locations import LocalLocation, Location, Status

NOTE = "+@"  # in a fingerprint, before the part that cannot be had without reading the file
_OF_FILE = re.compile(r"(\d+):(-?\d+)(\+\w+)?(?:\+@(\w+):(\d+):(\d+))?")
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
    return f"{fingerprint}{NOTE}{digest}:{status.device}:{status.inode}" if digest else fingerprint


def digest_of_file(place: Location, status: Status) -> str:
    """Empty if it cannot be read, or is no longer the file that `status` describes."""
    digest = xxhash.xxh3_128()
    try:
        with io.FileIO(place.path) if isinstance(place, LocalLocation) else place.open() as file:
            for start in range(0, status.size, _READ_BYTES):
                digest.update(file.read(min(_READ_BYTES, status.size - start)))
        return digest.hexdigest() if place.status() == status else ""
    except OSError:
        return ""
