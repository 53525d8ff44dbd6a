"""The forms in which a user's arguments may come."""

import os
import re
from functools import lru_cache
from numbers import Integral
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

_FILE_URI = re.compile(r"file:(?://localhost(?=/)|//|(?=/))(.*)", re.IGNORECASE | re.DOTALL)


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def as_list(values: Any) -> list[Any]:
    """An argument that is one bare value, or any iterable of them."""
    bare = isinstance(values, str | bytes)
    try:
        each = iter([values] if bare else values)
    except TypeError:
        return [values]
    return list(each)


def local_path(given: str | os.PathLike[str]) -> str:
    """A path or a `file://` URI, in the Unicode normal form that the names have on the disk."""
    path = os.fsdecode(given)
    if not (uri := _FILE_URI.fullmatch(path)):
        return _as_on_disk(path)
    # People also put the scheme before a path as it is, whose % then means itself.
    readings = [_as_on_disk(unquote(uri[1], errors="surrogateescape")), _as_on_disk(uri[1])]
    return next(filter(os.path.lexists, readings), readings[0])


def other_normal_forms(text: str) -> list[str]:
    return [other for form in ("NFC", "NFD") if (other := normalize(form, text)) != text]


def _as_on_disk(path: str) -> str:
    if path.isascii() or os.path.lexists(path):
        return path
    folder, slash, name = path.rpartition("/")
    folder = _as_on_disk(folder) + slash
    for spelling in (name, *other_normal_forms(name)):
        if os.path.lexists(folder + spelling):
            return folder + spelling
    try:  # a name that was edited on two systems may mix the forms
        names = _names_by_normal_form(Path(folder).absolute(), Path(folder).stat().st_mtime_ns)
    except (OSError, ValueError):
        return folder + name
    return folder + names.get(normalize("NFC", name), name)


@lru_cache(maxsize=16)  # a list may name many missing files in one large folder
def _names_by_normal_form(folder: Path, modified_ns: int) -> dict[str, str]:
    names = (path.name for path in folder.iterdir())
    return {normalize("NFC", name): name for name in names if not name.isascii()}
