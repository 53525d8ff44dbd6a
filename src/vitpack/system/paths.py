"""Paths as people type them, in the one spelling that ids use.

On Windows that has forward slashes too, as in `C:/photos/a.jpg` and `//nas/photos/a.jpg`, so
whatever reads ids treats all systems alike.
"""

import ntpath
import os
import posixpath
import re
import sys
from functools import lru_cache
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

WINDOWS = sys.platform == "win32"
MACOS = sys.platform == "darwin"

_FILE_URI = re.compile(r"file:(?://localhost(?=/)|//|(?=/))(.*)", re.IGNORECASE | re.DOTALL)
_URI_OF_DRIVE = re.compile(r"file:(?://localhost)?/*([a-z])(?::|\||%3a)(/|$)", re.IGNORECASE)
_URI_OF_SHARE = re.compile(r"file:(?://(?!localhost/)|/{4,})(?=[^/.])", re.IGNORECASE)
_WINDOWS_ROOT = re.compile(r"[a-z]:[/\\]|[/\\]{2}[^/\\]", re.IGNORECASE)
_EXTENDED = re.compile(r"//[?.]/(?:(UNC/)|(?=[a-z]:))", re.IGNORECASE)


def ignores_case() -> bool:
    """Whether this system's disks ignore letter case by default."""
    return WINDOWS or MACOS


def with_slashes(path: str) -> str:
    """Converts backslashes on Windows only. Elsewhere they are part of a name."""
    return path.replace("\\", "/") if WINDOWS else path


def has_windows_root(path: str) -> bool:
    """Whether it starts with a drive or a share."""
    return bool(_WINDOWS_ROOT.match(path))


def is_absolute(path: str) -> bool:
    return with_slashes(path).startswith("/") or (WINDOWS and has_windows_root(path))


def absolute(path: str, folder: str = "") -> str:
    """Resolves against `folder`, or else the working directory. Links are not followed."""
    if WINDOWS:
        return windows_spelling(ntpath.abspath(ntpath.join(folder, _unextended(path))))
    return posixpath.abspath(posixpath.join(folder, path))


def windows_spelling(path: str) -> str:
    """Normalises an absolute Windows path, on any system. A drive or share gets one case."""
    drive, rest = ntpath.splitdrive(ntpath.normpath(_unextended(path)))
    spelt = drive.upper() + rest if len(drive) == 2 else (drive.lower() + rest).rstrip("\\")
    return spelt.replace("\\", "/")


def _unextended(path: str) -> str:
    path = path.replace("\\", "/")
    prefix = _EXTENDED.match(path)
    return ("//" if prefix[1] else "") + path[prefix.end() :] if prefix else path


def for_system(path: str) -> str:
    """The spelling that opens a path: on Windows the extended form, which has no length limit."""
    if not (WINDOWS and has_windows_root(f"{path}/")) or path[2:4] in ("?/", "./", "?\\", ".\\"):
        return path
    drive, rest = ntpath.splitdrive(ntpath.normpath(path))
    return "\\\\?\\" + (drive if len(drive) == 2 else f"UNC{drive[1:]}") + (rest or "\\")


def for_shell(path: str) -> str:
    """To Windows' own commands, a slash starts an option."""
    return path.replace("/", "\\") if WINDOWS and has_windows_root(path) else path


def volume_of(path: str) -> str:
    """The folder that is there only while an absolute path's drive is, as far as its name tells."""
    if WINDOWS:
        return ntpath.splitdrive(path)[0] + "/"
    return found[0] if MACOS and (found := re.match("/Volumes/[^/]+", path)) else "/"


def local_path(given: str | os.PathLike[str]) -> str:
    """A path or a `file://` URI, in the Unicode normal form that the names have on the disk."""
    path = with_slashes(os.fsdecode(given))
    if (written := _path_in_uri(path)) is None:
        return _in_form_on_disk(path)
    # People also put the scheme before a path as it is, whose % then means itself.
    readings = [*map(_in_form_on_disk, (unquote(written, errors="surrogateescape"), written))]
    return next(filter(_exists, readings), readings[0])


def _path_in_uri(uri: str) -> str | None:
    if WINDOWS and (drive := _URI_OF_DRIVE.match(uri)):
        return f"{drive[1]}:/{uri[drive.end() :]}"
    if WINDOWS and (share := _URI_OF_SHARE.match(uri)):
        return f"//{uri[share.end() :]}"
    return found[1] if (found := _FILE_URI.fullmatch(uri)) else None


def other_normal_forms(text: str) -> list[str]:
    return [other for form in ("NFC", "NFD") if (other := normalize(form, text)) != text]


def as_on_disk(path: str) -> str:
    """An absolute path with the normal form and the letter case that its folders list."""
    path = _in_form_on_disk(path)
    return _in_case_on_disk(path) if ignores_case() else path


def _exists(path: str) -> bool:
    return os.path.lexists(for_system(path))


def _in_form_on_disk(path: str) -> str:
    if path.isascii() or _exists(path):
        return path
    folder, slash, name = path.rpartition("/")
    folder = _in_form_on_disk(folder) + slash
    for spelling in (name, *other_normal_forms(name)):
        if _exists(folder + spelling):
            return folder + spelling
    # A name that was edited on two systems may mix the forms.
    return folder + _names_in(folder).get(normalize("NFC", name), name)


def _in_case_on_disk(path: str) -> str:
    folder, slash, name = path.rpartition("/")
    if not name or (WINDOWS and path == ntpath.splitdrive(path)[0]):
        return path
    folder = _in_case_on_disk(folder) + slash
    names = _names_in(folder)
    listed = names.get(name) or names.get(folded(name), name)
    # This disk may be one that tells cases apart.
    return folder + (listed if listed == name or _exists(folder + name) else name)


def folded(name: str) -> str:
    return normalize("NFC", name).lower()


def _names_in(folder: str) -> dict[str, str]:
    try:
        place = Path(for_system(folder)).absolute()
        return _names_by_spelling(place, place.stat().st_mtime_ns, ignores_case())
    except (OSError, ValueError):
        return {}


@lru_cache(maxsize=64)  # a list may name many files in one large folder
def _names_by_spelling(folder: Path, modified_ns: int, any_case: bool) -> dict[str, str]:
    names = os.listdir(folder)  # noqa: PTH208 (pathlib is slow)
    forms = {normalize("NFC", name): name for name in names if not name.isascii()}
    return {folded(n): n for n in names} | forms | {n: n for n in names} if any_case else forms
