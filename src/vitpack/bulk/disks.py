"""Syncs, renames and deletes a store's files, which each system does in its own way."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_IN_USE = (5, 32)  # Windows' "access is denied" and "sharing violation"
_PATIENCE_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 0.1  # short, to fall between a reader's passes


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):  # not every file system has it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every system can open or sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def replace(source: Path, target: Path) -> None:
    _when_closed(target, lambda: source.replace(target))


def delete(path: Path) -> None:
    _when_closed(path, lambda: path.unlink(missing_ok=True))


def _when_closed(path: Path, change: Callable[[], object]) -> None:
    """Windows refuses while a search, an indexer or a virus scanner has the file open."""
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.001
    while True:
        try:
            change()
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE:
                raise
            if time.monotonic() > deadline:
                cause = f"{path.name} is open in another program, or is read-only"
                raise PermissionError(error.errno, cause) from error
        time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
