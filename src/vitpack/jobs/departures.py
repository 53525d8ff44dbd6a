"""Tells a file that has left its place from one that was copied, or whose drive is not mounted."""

import os
from pathlib import Path
from unicodedata import normalize

from vitpack.errors import VitpackError
from vitpack.sources import Sources
from vitpack.sources.fetching import digest_of_file
from vitpack.sources.locations import LocalLocation
from vitpack.store.file_rows import FileRow


def has_left(row: FileRow, is_renamed: bool, sources: Sources) -> bool:
    """When in doubt, it has not. `is_renamed`: whether the job has met its inode elsewhere."""
    file, source = row.file, row.key.source
    if not (is_renamed or sources.covers(source)):
        return False
    try:
        place = sources.locate(source).canonical_on_disk()
        if status := place.status():
            has_other_case = normalize("NFC", str(place)) != normalize("NFC", source)
            if has_other_case or (status.size, status.modified_ns) != (file.size, file.modified_ns):
                return True
            is_other_file = status.inode != file.inode
            return is_other_file and digest_of_file(place, status) not in ("", file.digest)
        if not isinstance(place, LocalLocation):
            return True
        return place.is_gone() and (is_renamed or _is_mounted(Path(place), file.device))
    except (OSError, VitpackError):
        return False


def _is_mounted(path: Path, device: int) -> bool:
    """Judged by the nearest folder that remains. An empty one may be a mount point."""
    folder = next(folder for folder in path.parents if folder.exists())
    if path.is_symlink() or folder.stat().st_dev != device:
        return False
    with os.scandir(folder) as entries:
        return any(entries)
