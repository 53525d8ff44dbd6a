"""The globs of `exclude`."""

import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from unicodedata import normalize

from vitpack.bulk.locations import Location, literal_location, stands_alone
from vitpack.errors import InputError, Keyword, Message
from vitpack.paths import folded, ignores_case, with_slashes


class Exclusions:
    def __init__(self, globs: Iterable[str | os.PathLike[str]] = ()) -> None:
        self._globs = [_parse(glob) for glob in globs]

    def matches(self, place: Location) -> bool:
        if not self._globs:
            return False
        names = _names(str(place))
        return any(_matches(names, glob) for glob in self._globs)

    def covers(self, place: Location, top: Location) -> bool:
        """Whether it matches, or a folder above it does that is not also above `top`."""
        while self._globs and place.name and not f"{top}/".startswith(f"{place}/"):
            if self.matches(place):
                return True
            place = place.parent
        return False


def _names(path: str) -> list[str]:
    path = folded(path) if ignores_case() else normalize("NFC", path)
    return [name for name in path.split("/") if name]


def _parse(glob: object) -> list[str]:
    if not isinstance(glob, str | os.PathLike) or not glob:
        raise InputError(Message(Keyword("exclude"), f" takes globs such as '*.gif', not {glob!r}"))
    text = with_slashes(os.fspath(glob))
    if text.startswith(("./", "../")) or stands_alone(text):
        return _names(str(literal_location(text)))
    return ["**", *_names(text)]


def _matches(names: Sequence[str], glob: Sequence[str]) -> bool:
    if not glob:
        return not names
    if glob[-1] == "**":
        return any(_matches(names[:end], glob[:-1]) for end in range(len(names) + 1))
    # A name such as "[2019] Rome" is also taken as it stands.
    same = bool(names) and (names[-1] == glob[-1] or fnmatchcase(names[-1], glob[-1]))
    return same and _matches(names[:-1], glob[:-1])
