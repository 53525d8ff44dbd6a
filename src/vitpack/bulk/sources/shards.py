"""WebDataset shards: tar files in which the members of a sample share the start of their names."""

import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import IO

from vitpack.bulk.locations import Location, Status, cause_of, escape
from vitpack.bulk.sources.archives import DAMAGE, read_members
from vitpack.bulk.sources.item import INSIDE, Item, digest, failure
from vitpack.bulk.sources.passing import PassedOver, hidden_kind, is_other_format, suffix_of
from vitpack.bulk.sources.samples import MemberColumns, Sample, split_name
from vitpack.engine import image_suffixes, looks_like_image
from vitpack.errors import InputError
from vitpack.spec import DecodeSettings

_SUFFIXES = (
    *(".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst"),
    *(f".tar.{codec}" for codec in ("gz", "bz2", "xz", "zst", "zstd", "lz4")),
)


def is_shard(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


@dataclass(frozen=True)
class Shard:
    id: str
    location: Location
    status: Status
    columns: MemberColumns = field(default_factory=MemberColumns)

    @property
    def fingerprint(self) -> str:
        """Shared by all its rows and no others, so that counting them shows if it is finished."""
        named = f"{self.id}\0{self.columns.caption}" if self.columns.caption else self.id
        return f"{self.status.fingerprint}:{digest(named.encode())[:16]}"

    def items(self, settings: DecodeSettings) -> Iterator[Item]:
        return (entry for entry in self.entries(settings) if isinstance(entry, Item))

    def entries(self, settings: DecodeSettings) -> Iterator[Item | PassedOver]:
        """A damaged shard ends with a failure that has the shard's own id."""
        try:
            with self.location.open_buffered() as file:
                yield from self._samples(file, settings)
        except DAMAGE as error:
            reason = f"{self.location} is cut off or damaged: {cause_of(error)}"
            yield failure(self.id, str(self.location), reason)

    def _samples(self, file: IO[bytes], settings: DecodeSettings) -> Iterator[Item | PassedOver]:
        keys: set[str] = set()
        names: set[str] = set()
        fingerprint, samples = self.fingerprint, self.columns.read(self.location, settings)
        for member, opened, _ in read_members(file):
            name = escape(member.name).removeprefix("./")
            base, (key, extension) = name.rpartition("/")[2], split_name(name)
            sample = samples.get(member.offset) or Sample()
            if hidden := next(filter(None, map(hidden_kind, name.split("/"))), None):
                yield hidden
            elif (content := _content(member, opened, suffix_of(base), settings)) is None:
                if not (extension in sample.texts and sample.may_hold_image):
                    yield PassedOver(".tar") if is_shard(base) else PassedOver.by_suffix(base)
            else:
                # A sample's further images keep their whole names.
                key = _claim(name if key in keys else key, keys)
                source = f"{self.location}{INSIDE}{_claim(name, names)}"
                item = Item(f"{self.id}/{key}", source, fingerprint, content)
                yield self.columns.add_to(item, sample) if samples else item


def _claim(name: str, taken: set[str]) -> str:
    """Shards that were joined may each have used the same names."""
    if name in taken:
        name = next(other for n in count(2) if (other := f"{name}#{n}") not in taken)
    taken.add(name)
    return name


def _content(
    member: tarfile.TarInfo, file: IO[bytes] | None, suffix: str, settings: DecodeSettings
) -> bytes | InputError | None:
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
    return start + file.read()
