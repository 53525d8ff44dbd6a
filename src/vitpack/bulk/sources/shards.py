"""WebDataset shards: tar files in which the members of a sample share the start of their names."""

import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from vitpack.bulk.locations import Location, Status, cause_of, escape
from vitpack.bulk.sources.folders import IMAGE_SUFFIXES, OTHER_SUFFIXES, is_hidden, suffix_of
from vitpack.bulk.sources.item import INSIDE, Item, digest, failure
from vitpack.engine import looks_like_image
from vitpack.errors import InputError
from vitpack.spec import DecodeSettings

_READ_BYTES = 1 << 16


def is_shard(name: str) -> bool:
    return name.lower().endswith((".tar", ".tar.gz", ".tgz"))


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end, which would lose samples unseen."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error


@dataclass(frozen=True)
class Shard:
    id: str
    location: Location
    status: Status

    @property
    def fingerprint(self) -> str:
        """Shared by all its rows and no others, so that counting them shows if it is finished."""
        return f"{self.status.fingerprint}:{digest(self.id.encode())[:16]}"

    def items(self, settings: DecodeSettings) -> Iterator[Item]:
        """A damaged shard ends with a failure that has the shard's own id."""
        try:
            with self.location.open_buffered() as file:
                stream = tarfile.open(  # noqa: SIM115
                    fileobj=file, mode="r|*", bufsize=_READ_BYTES, tarinfo=_StrictHeader
                )
                with stream as archive:
                    yield from self._samples(archive, settings)
        except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
            reason = f"{self.location} is cut off or damaged: {cause_of(error)}"
            yield failure(self.id, str(self.location), reason)

    def _samples(self, archive: tarfile.TarFile, settings: DecodeSettings) -> Iterator[Item]:
        keys: set[str] = set()
        fingerprint = self.fingerprint
        for member in archive:
            name = escape(member.name).removeprefix("./")
            folder, slash, base = name.rpartition("/")
            suffix = suffix_of(base)
            if suffix in OTHER_SUFFIXES or any(map(is_hidden, name.split("/"))):
                continue
            content = _content(archive, member, suffix in IMAGE_SUFFIXES, settings)
            if content is None:
                continue
            key = folder + slash + base.split(".")[0]
            key = name if key in keys else key  # a sample's further images keep their whole names
            keys.add(key)
            yield Item(f"{self.id}/{key}", f"{self.location}{INSIDE}{name}", fingerprint, content)


def _content(
    archive: tarfile.TarFile,
    member: tarfile.TarInfo,
    named_as_image: bool,
    settings: DecodeSettings,
) -> bytes | InputError | None:
    """None for a member that is no input."""
    if named_as_image and (member.islnk() or member.issym()):
        return InputError(f"{member.name} is a link; make the shard with tar -h --hard-dereference")
    if not member.isfile() or (file := archive.extractfile(member)) is None:
        return None
    start = file.read(32)
    if not named_as_image and not looks_like_image(start):
        return None
    try:
        settings.check_file_size(member.name, member.size)
    except InputError as error:
        return error
    return start + file.read()
