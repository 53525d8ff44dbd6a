"""Paths on this machine and on object stores, behind one small interface."""

import io
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, cast

import pyarrow
from pyarrow import fs

from vitpack.errors import InputError, VitpackError

TEMPORARY = ".writing-"  # readers of Parquet folders pass over names that start with a dot
_FETCH_BYTES = 1 << 23
_URI = re.compile(r"([a-z][a-z0-9+]+://[^/?]*)([^?]*)(\?.*)?", re.DOTALL)
_ESCAPE = r"x([89a-f][0-9a-f]|5c)"


def escape(name: str) -> str:
    r"""A file name as valid Unicode: a byte that is not UTF-8 becomes `\xNN`."""
    if "\\" in name:
        name = re.sub(rf"\\(?={_ESCAPE})", r"\\x5c", name)
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def unescape(text: str) -> str:
    pattern = rb"\\" + _ESCAPE.encode()
    return os.fsdecode(re.sub(pattern, lambda m: bytes([int(m[1], 16)]), text.encode()))


@lru_cache
def _file_system(bucket: str, options: str) -> tuple[Any, str]:
    try:
        system, root = fs.FileSystem.from_uri(bucket + options)
    except (pyarrow.ArrowException, OSError) as error:
        raise VitpackError(f"{bucket} cannot be opened: {error}") from error
    return system, root.rstrip("/")


@dataclass(frozen=True)
class Status:
    is_folder: bool
    size: int
    modified_ns: int

    @property
    def fingerprint(self) -> str:
        return f"{self.size}:{self.modified_ns}"


@dataclass(frozen=True)
class Location:
    path: str  # absolute; on an object store, from its bucket
    bucket: str = ""  # as in `s3://photos`
    options: str = ""  # the URI's query, which may hold secrets and so is never stored

    @classmethod
    def parse(cls, text: str | os.PathLike[str]) -> "Location":
        if not isinstance(text, str | os.PathLike):
            raise InputError(f"a place is a path or a URI, not {text!r}")
        text = os.fspath(text).removeprefix("file://")
        if match := _URI.fullmatch(text):
            if match[1].startswith("http"):
                raise VitpackError(f"{text} is a web address; download it first")
            scheme, _, host = match[1].partition("://")
            credentials, at, host = host.rpartition("@")
            if at and scheme in ("s3", "gs", "gcs"):
                raise VitpackError(f"put the credentials of {scheme}://{host} in the environment")
            return cls(match[2].rstrip("/"), f"{scheme}://{credentials}{at}{host}", match[3] or "")
        return cls(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111 (links stay)

    def __str__(self) -> str:
        return self.bucket + escape(self.path)

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.path.rstrip('/')}/{name}", self.bucket, self.options)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.path.rpartition("/")[0], self.bucket, self.options)

    def resolve(self, written: str) -> "Location":
        """A path as written in a list that lies in this folder."""
        if "://" in written or written.startswith(("/", "~/")):
            other = Location.parse(written)
            inherits = other.bucket == self.bucket and not other.options
            return Location(other.path, other.bucket, self.options) if inherits else other
        return Location(os.path.normpath((self / written).path), self.bucket, self.options)

    def status(self) -> Status | None:
        """None if there is nothing here. Raises OSError if that cannot be told."""
        if self.bucket:
            with self._remote() as (system, path):
                info = system.get_file_info(path)
            return None if info.type == fs.FileType.NotFound else _remote_status(info)
        try:
            found = os.stat(self.path)  # noqa: PTH116 (called for every input, and pathlib is slow)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        return Status(found.st_mode & 0o170000 == 0o040000, found.st_size, found.st_mtime_ns)

    def is_gone(self) -> bool:
        """Not there, and not just behind a link to a drive that is not mounted."""
        folders = () if self.bucket else Path(self.path).parents
        return self.status() is None and not any(f.is_symlink() and not f.exists() for f in folders)

    def children(self) -> dict[str, Status]:
        if not self.bucket:
            found = {path.name: (self / path.name).status() for path in Path(self.path).iterdir()}
            return {name: status for name, status in found.items() if status}
        with self._remote() as (system, path):
            listing = system.get_file_info(fs.FileSelector(path, allow_not_found=True))
        return {info.base_name: _remote_status(info) for info in listing}

    def open(self) -> IO[bytes]:
        if not self.bucket:
            return Path(self.path).open("rb")
        with self._remote() as (system, path):
            return cast(IO[bytes], system.open_input_file(path))

    def open_buffered(self) -> IO[bytes]:
        """For many small reads, each of which would be a request to an object store."""
        return io.BufferedReader(cast(io.RawIOBase, self.open()), _FETCH_BYTES)

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def make_folder(self) -> None:
        if not self.bucket:
            Path(self.path).mkdir(parents=True, exist_ok=True)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            if self.bucket:
                with self._remote() as (system, path):
                    system.delete_file(path)
            else:
                Path(self.path).unlink()

    @contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        """A file whose content appears here whole and synced, or not at all."""
        if self.bucket:  # closing an upload publishes it, so it starts only when all is at hand
            buffer = pyarrow.BufferOutputStream()
            yield buffer
            with (
                self._remote() as (system, path),
                system.open_output_stream(path, compression=None) as upload,
            ):
                upload.write(buffer.getvalue())
            return
        temporary = Path((self.parent / f"{TEMPORARY}{uuid.uuid4().hex}").path)
        try:
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.path)
        finally:
            temporary.unlink(missing_ok=True)
        _sync_folder(temporary.parent)

    def write(self, content: bytes) -> None:
        with self.replacing() as file:
            file.write(content)

    @contextmanager
    def _remote(self) -> Iterator[tuple[Any, str]]:
        system, root = _file_system(self.bucket, self.options)
        try:
            yield system, root + self.path
        except ValueError as error:  # how pyarrow refuses a name: one with //, or not in UTF-8
            raise OSError(cause_of(error)) from error


def _remote_status(info: Any) -> Status:
    return Status(info.type == fs.FileType.Directory, info.size or 0, info.mtime_ns or 0)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every system can open or sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def cause_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).strip().split("\n")[0]
