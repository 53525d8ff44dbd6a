"""WebDataset shards: tar files in which the members of a sample share the start of their names."""

import tarfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import IO

from vitpack.engine import Input, image_suffixes, looks_like_image
from vitpack.errors import InputError
from vitpack.sources.archives import DAMAGE, ReadFailure, read_members
from vitpack.sources.identity import RowKey, digest
from vitpack.sources.locations import LocalLocation, Location, Status, cause_of, escape
from vitpack.sources.passing import PassedOver, hidden_kind
from vitpack.sources.records import Container, Record
from vitpack.sources.samples import MemberColumns, Sample, split_name
from vitpack.sources.suffixes import is_container, is_other_format, suffix_of
from vitpack.spec import DecodeSettings


@dataclass(frozen=True)
class Shard(Container):
    columns: MemberColumns = field(default_factory=MemberColumns)

    def read_directly(self, name: str) -> Input | None:
        if not (span := _spans(self.place, self.status).get(name)):
            return None
        DecodeSettings().check_file_size(name, span[1])
        with self.place.open() as file:
            file.seek(span[0])
            return Input.image(file.read(span[1]))

    def _members(self, settings: DecodeSettings) -> Iterator[Record | PassedOver]:
        try:
            yield from self._samples(settings)
        except ReadFailure as error:
            raise InputError(f"{self.place} cannot be read: {error}") from error
        except DAMAGE as error:
            raise InputError(f"{self.place} is cut off or damaged: {cause_of(error)}") from error

    def _samples(self, settings: DecodeSettings) -> Iterator[Record | PassedOver]:
        stems: set[str] = set()
        names: set[str] = set()
        samples = self.columns.read(self.place, settings)
        for member, opened, _ in read_members(self.place):
            name = escape(member.name).removeprefix("./")
            base, (stem, extension) = name.rpartition("/")[2], split_name(name)
            sample = samples.get(member.offset) or Sample()
            if hidden := next(filter(None, map(hidden_kind, name.split("/"))), None):
                yield hidden
            elif (content := _content(member, opened, suffix_of(base), settings)) is None:
                if not (extension in sample.texts and sample.may_hold_image):
                    yield PassedOver(".tar") if is_container(base) else PassedOver.by_suffix(base)
            else:
                # A sample's further images keep their whole names.
                stem = _unique(name if stem in stems else stem, stems)
                key = self.key.member(stem, _unique(name, names))
                if isinstance(content, Input):
                    key = key.after_reading(digest(content.only_part().source))
                yield self.columns.add_to(Record(key, content), sample, extension)


def open_container(
    row_id: str, place: Location, status: Status, columns: MemberColumns | None = None
) -> Container:
    """For a file whose name `is_container` accepts. Shards are the only kind so far."""
    columns = columns or MemberColumns()
    key = RowKey.of_container(row_id, place, status, columns.caption, columns.kept)
    return Shard(key, place, status, columns)


def _unique(name: str, taken: set[str]) -> str:
    """Shards that were joined may each have used the same names."""
    if name in taken:
        name = next(other for n in count(2) if (other := f"{name}#{n}") not in taken)
    taken.add(name)
    return name


def _content(
    member: tarfile.TarInfo, file: IO[bytes] | None, suffix: str, settings: DecodeSettings
) -> Input | InputError | None:
    """None for a member that is no image."""
    named_as_image = suffix in image_suffixes()
    if named_as_image and (member.islnk() or member.issym()):
        return InputError(f"{member.name} is a link; make the shard with tar -h --hard-dereference")
    if file is None or is_other_format(suffix):
        return None
    start = file.read(32)
    if not named_as_image and not looks_like_image(start):
        return None
    try:
        settings.check_file_size(member.name, member.size)
    except InputError as error:
        return error
    return Input.image(start + file.read())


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
