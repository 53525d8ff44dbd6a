"""What a store knows of its inputs' folders: enough to tell a drive that is not mounted."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from vitpack.sources.locations import LocalLocation, unescape

FOLDERS = "_folders.json"


class _Folder(NamedTuple):
    inode: int
    is_mount: bool
    is_link: bool


class Folders:
    """Each as it was when it last held something."""

    def __init__(self, noted: dict[str, Any]) -> None:
        self._noted = noted

    def note(self, folders: Iterable[LocalLocation], unreachable: Iterable[str]) -> None:
        """With the folders above them."""
        done = set(unreachable)
        for folder in folders:
            while folder.name and str(folder) not in done:
                done.add(str(folder))
                with suppress(OSError):
                    if not _is_empty(path := Path(folder)):
                        found = [path.stat().st_ino, os.path.ismount(path), path.is_symlink()]
                        self._noted[str(folder)] = found
                folder = folder.parent

    def unmounted(self, missing: LocalLocation, device: int) -> str | None:
        """The mount point that the file may lie behind. `device` is the file's, if it is known."""
        while (folder := missing.parent).name and folder.status() is None:
            if (was := self._get(folder)) and was.is_mount:
                return str(folder)
            missing = folder
        if (now := folder.status()) is None or not folder.name:
            return None
        if (was := self._get(folder)) and was.is_mount and not os.path.ismount(folder):
            return str(folder)
        # Emptying a folder leaves it the same folder.
        is_same = was.inode == Path(folder).stat().st_ino if was else device == now.device
        return str(folder) if not is_same and _is_empty(Path(folder)) else None

    def links(self) -> Iterator[LocalLocation]:
        places = (LocalLocation(unescape(name)) for name in self._noted)
        return (place for place in places if (was := self._get(place)) and was.is_link)

    def _get(self, folder: LocalLocation) -> _Folder | None:
        with suppress(KeyError, TypeError):
            return _Folder(*self._noted[str(folder)])
        return None


def _is_empty(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return all(entry.name.startswith(".") for entry in entries)
