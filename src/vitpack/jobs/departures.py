"""Tells a file that has left its place from one that was copied, or whose drive is not mounted."""

import os
from collections.abc import Callable
from pathlib import Path
from unicodedata import normalize

from vitpack.errors import VitpackError
from vitpack.sources import Sources
from vitpack.sources.fetching import digest_of_file
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import LocalLocation, Location


def has_left(
    key: RowKey,
    is_renamed: bool,
    is_met: Callable[[Location], bool],
    is_in_reach: Callable[[LocalLocation], bool],
    sources: Sources,
) -> bool:
    """When in doubt, it has not. `is_renamed`: whether the job has met its inode elsewhere.

    `is_met` tells whether a link leads from a place to a file that the job has met instead.
    """
    file, source = key.parsed, key.source
    try:
        if is_met(place := sources.locate(source)):
            return True
        if not (is_renamed or sources.covers(source)):
            return False
        if status := (place := place.canonical_on_disk()).status():
            has_other_case = normalize("NFC", str(place)) != normalize("NFC", source)
            if has_other_case or (status.size, status.modified_ns) != file.size_and_time:
                return True
            return status.inode != file.inode and digest_of_file(place, status) != file.digest
        if not isinstance(place, LocalLocation):
            return True
        return is_in_reach(place.parent) and (is_renamed or _is_mounted(Path(place), file.device))
    except (OSError, VitpackError):
        return False


def _is_mounted(path: Path, device: int) -> bool:
    """Judged by the nearest folder that remains. An empty one may be a mount point."""
    folder = next(folder for folder in path.parents if folder.exists())
    if path.is_symlink() or folder.stat().st_dev != device:
        return False
    with os.scandir(folder) as entries:
        return any(entries)
