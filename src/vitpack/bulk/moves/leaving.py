"""Tells a file that has left its place from one that was copied, or whose drive is not mounted."""

import os
from pathlib import Path
from unicodedata import normalize

from vitpack.bulk.fingerprints import digest_of_file
from vitpack.bulk.locations import LocalLocation, Location, Status, unescape
from vitpack.bulk.moves.rows import Row
from vitpack.bulk.sources import Sources
from vitpack.errors import VitpackError
from vitpack.paths import folded, ignores_case, with_slashes


def has_left(row: Row, near: Location, new: Status, sources: Sources) -> bool:
    """Whether the row's file may have become the one at `near`. When in doubt, it has not."""
    if _is_other_spelling(unescape(row.source), near):
        return True
    file = row.file
    is_renamed = bool(file.inode) and file.inode == new.inode  # a device's number may change
    if not (is_renamed or sources.covers(row.source)):
        return False
    try:
        place = sources.locate(row.source).respelt()
        if status := place.status():
            if (status.size, status.modified_ns) != (file.size, file.modified_ns):
                return True
            is_replaced = file.digest and status.inode != file.inode
            return bool(is_replaced) and digest_of_file(place, status) not in ("", file.digest)
        if not isinstance(place, LocalLocation):
            return True
        return place.is_gone() and (is_renamed or _is_mounted(Path(place), row, near))
    except (OSError, VitpackError):
        return False


def _is_other_spelling(source: str, place: Location) -> bool:
    """In another letter case, or with the backslashes that older rows from Windows have."""
    return (
        ignores_case()
        and folded(with_slashes(source)) == folded(place.path)
        and normalize("NFC", source) != normalize("NFC", place.path)
        and place.resolve(source).respelt() == place  # this disk may tell cases apart
    )


def _is_mounted(path: Path, row: Row, new: Location) -> bool:
    if path.is_symlink():
        return False
    folder = next(folder for folder in path.parents if folder.exists())
    found = folder.stat()
    if row.file.inode and found.st_dev != row.file.device:
        return False
    with os.scandir(folder) as entries:
        if any(entries):
            return True
    # An empty folder may be a mount point. An old row has no inode to show a renaming, but then
    # the folder was emptied no earlier than the file arrived.
    if row.file.digest or not isinstance(new, LocalLocation):
        return False
    return found.st_mtime_ns >= Path(new).stat().st_ctime_ns
