"""What a job's sources give: records, and containers that expand into records."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from vitpack.engine import Input, Part
from vitpack.errors import InputError
from vitpack.sources.addresses import Address
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import Location, Status
from vitpack.sources.passing import PassedOver
from vitpack.spec import DecodeSettings


class File(NamedTuple):
    """An image, a video or a PDF that has yet to be read."""

    place: Location
    status: Status
    is_doubtful: bool = False  # found in a folder, under a name that does not say it is an image
    medium: str = "image"
    fps: float = 0  # at which a video is sampled


class Deleted(InputError):
    """A list names a file that is not there, though its drive is."""


class Record(NamedTuple):
    """One input of a job, with all else that its rows will hold."""

    key: RowKey
    content: Input | InputError | PassedOver | None = None  # None once it has been embedded
    columns: tuple[Any, ...] = ()  # for the job's `keep_columns`
    caption: str | None = None  # None where the job scores no captions
    list_row: str = ""  # the list and the row that name it, if those are not its id
    score: float | None = None  # of the caption, once that is known

    @property
    def unread(self) -> File | Address | None:
        source = self.content.parts[0].source if isinstance(self.content, Input) else None
        return source if isinstance(source, File | Address) else None

    @property
    def file(self) -> File | None:
        return unread if isinstance(unread := self.unread, File) else None

    @property
    def dedup_keys(self) -> tuple[str, str]:
        """What it is, and what is said of it. With equal ones, a second record adds nothing."""
        if self.unread:
            said = ascii((self.columns, self.caption)) if self.columns or self.caption else ""
            assert isinstance(self.content, Input)
            return self.key.plain_source, said + "".join(p.source for p in self.content.parts[1:])
        if isinstance(self.content, InputError):
            return self.key.source if self.list_row else "", ""
        own = self.key.parsed
        return own.version, own.labels.columns + own.labels.caption + own.labels.text

    def having_read(self, key: RowKey, source: object) -> "Record":
        assert isinstance(self.content, Input)
        parts = (Part("image", source), *self.content.parts[1:])
        return self._replace(key=key, content=Input(parts))

    def without_content(self) -> "Record":
        return self._replace(content=None)


def failure(key: RowKey, reason: str) -> Record:
    return Record(key, InputError(reason))


@dataclass(frozen=True)
class Tally:
    """What a container held, as far as it could be read."""

    key: RowKey
    records: int
    passed_over: dict[str, int]
    error: str | None = None


@dataclass(frozen=True)
class Container(ABC):
    """A file that holds many inputs. It can be sent to another machine, and be read there."""

    key: RowKey
    place: Location
    status: Status

    def expand(self, settings: DecodeSettings) -> Iterator[Record | PassedOver | Tally]:
        """The tally comes last."""
        records, passed_over, error = 0, Counter[str](), None
        try:
            for entry in self._members(settings):
                if isinstance(entry, PassedOver):
                    passed_over[entry.kind] += 1
                else:
                    records += 1
                yield entry
        except InputError as damage:
            error = damage.reason
        yield Tally(self.key, records, dict(passed_over), error)

    def records(self) -> Iterator[Record]:
        return (entry for entry in self.expand(DecodeSettings()) if isinstance(entry, Record))

    @abstractmethod
    def read_directly(self, name: str) -> Input | None:
        """One member, if it can be reached without reading those before it."""

    @abstractmethod
    def _members(self, settings: DecodeSettings) -> Iterator[Record | PassedOver]:
        """Raises InputError where the rest cannot be read."""


Entry = Record | Container | PassedOver | Tally
