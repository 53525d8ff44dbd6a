"""The images that a command's arguments name, for commands that write no store."""

from collections import Counter
from collections.abc import Iterator

from vitpack.cli.output import say
from vitpack.engine import Input
from vitpack.errors import InputError
from vitpack.sources import Sources, places_of
from vitpack.sources.addresses import FetchRules
from vitpack.sources.fetching import fetch, is_image
from vitpack.sources.options import SourceOptions
from vitpack.sources.passing import PassedOver, describe_passed_over
from vitpack.sources.records import Entry, Record, Tally
from vitpack.sources.splitting import rows_of
from vitpack.spec import DecodeSettings


class Images:
    """Making one refuses wrong arguments at once."""

    def __init__(self, arguments: list[str], hosts: tuple[str, ...] = ()) -> None:
        self._sources = Sources(places_of(arguments), SourceOptions(), web=FetchRules(hosts))
        self._sources.require_some()
        self.skipped = 0

    def __iter__(self) -> Iterator[tuple[str, Input]]:
        """Yields the images that can be read, each with its id."""
        passed: Counter[str] = Counter()
        for entry in fetch(map(_unless_no_image, self._sources), DecodeSettings()):
            match entry:
                case PassedOver(kind) | Record(_, PassedOver(kind)):
                    passed[kind] += 1
                case Record(_, Input()):
                    yield from self._pages(entry)
                case Record(_, InputError(reason=reason)) | Tally(error=str(reason)):
                    self.skip(reason)
        for line in describe_passed_over(passed):
            say(line)

    def _pages(self, record: Record) -> Iterator[tuple[str, Input]]:
        try:
            for key, given in rows_of(record, DecodeSettings(), lambda size: size):
                yield key.id, given
        except InputError as error:
            self.skip(error.reason)

    def skip(self, reason: str) -> None:
        say(f"skipped: {reason}")
        self.skipped += 1


def _unless_no_image(entry: Entry) -> Entry:
    if isinstance(entry, Record) and entry.file and not is_image(entry.file):
        return PassedOver.by_suffix(entry.key.source)
    return entry
