"""Reads a tar file to its very end, however it is compressed and however many were joined in it."""

import gzip
import lzma
import os
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, Self

import pyarrow

DAMAGE = (OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError, pyarrow.ArrowException)
_READ_BYTES = 1 << 16
_ARROW_CODECS = {
    "bz2": rb"BZh[1-9]1AY&SY",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",  # pzstd begins with a skippable frame
    "lz4": rb"\x04\x22\x4d\x18",
}


class _StrictHeader(tarfile.TarInfo):
    """tarfile skips a damaged header, or takes it for the end, which would lose samples unseen."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(str(error)) from error


class Member(NamedTuple):
    header: tarfile.TarInfo
    content: IO[bytes] | None  # of a regular file
    archive: int  # which of those that were joined


def read_members(file: IO[bytes]) -> Iterator[Member]:
    """Each member but folders. Raises one of `DAMAGE`."""
    stream = _decompressed(file)
    with tarfile.open(
        fileobj=stream, mode="r|", bufsize=_READ_BYTES, tarinfo=_StrictHeader, ignore_zeros=True
    ) as archive:
        end = end_markers = 0
        for member in archive:
            end_markers += member.offset > end
            end = archive.offset
            if not member.isdir():
                content = archive.extractfile(member) if member.isfile() else None
                yield Member(member, content, end_markers)
        if archive.offset == end:
            raise tarfile.ReadError("it has no end marker")
        if isinstance(stream, lzma.LZMAFile):  # which stops in silence at anything that is not xz
            file.seek(-2, os.SEEK_END)
            if file.read() != b"YZ":
                raise tarfile.ReadError("something else follows its xz data")


def _decompressed(file: IO[bytes]) -> Any:
    """Not left to tarfile, which reads only the first of several compressed streams."""
    start = file.read(10)
    file.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.LZMAFile(file)
    for codec, magic in _ARROW_CODECS.items():
        if re.match(magic, start):
            return pyarrow.CompressedInputStream(file, codec)
    return file
