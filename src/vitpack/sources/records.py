"""What a job's sources give: records, and containers that expand into records."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from vitpack.engine import Input
from vitpack.errors import InputError
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import Location, Status
from vitpack.sources.passing import PassedOver
from vitpack.spec import DecodeSettings


class File(NamedTuple):
    """An image that has yet to be read."""

    place: Location
    status: Status
    is_doubtful: bool = False  # found in a folder, under a name that does not say it is an image


class Deleted(InputError):
    """A list names a file that is not there, though its drive is."""


class Record(NamedTuple):
    """One input of a job, with all else that its row will hold."""

    key: RowKey
    content: Input | InputError | PassedOver | None = None  # None once it has been embedded
    columns: tuple[Any, ...] = ()
    caption: str = ""  # yet to be scored
    list_row: str = ""  # the list and the row that name it, if those are not its id

    @property
    def file(self) -> File | None:
        source = self.content.parts[0].source if isinstance(self.content, Input) else None
        return source if isinstance(source, File) else None

    @property
    def dedup_key(self) -> str:
        """Equal for two records of one id if the second would add nothing to the store."""
        if self.file:
            return self.key.file_and_columns
        is_bad_row = isinstance(self.content, InputError) and self.list_row
        return self.key.source if is_bad_row else self.key.fingerprint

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
