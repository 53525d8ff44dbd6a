"""A weight file, held open so that all of a model comes from one version of it."""

import mmap
import os
import weakref
from pathlib import Path

from vitpack.checkpoint.files import unreadable
from vitpack.errors import CheckpointError


class HeldFile:
    """It outlives being deleted or replaced by a rename. Being written to is an error."""

    def __init__(self, path: Path) -> None:
        try:
            self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        except OSError as error:
            raise unreadable(path, error) from error
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._status = os.fstat(self.descriptor)
        self.size = self._status.st_size

    def require_unchanged(self) -> None:
        """Before a mapping is touched, which could end the process, and after bytes are read."""
        try:
            now = os.fstat(self.descriptor)
        except OSError as error:  # as when another client of NFS has deleted it
            raise unreadable(self.path, error) from error
        # Not the ctime, which a rename or a new link changes too.
        if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
            raise CheckpointError(
                f"{self.path} was overwritten after the model was loaded; load the model again. "
                "To replace a file that is in use, write a new one and rename it"
            )

    def read_at(self, offset: int, size: int) -> bytes:
        """Moves no position, which threads and forked children would share."""
        if hasattr(os, "pread"):
            return os.pread(self.descriptor, size, offset)
        with mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ) as mapped:  # on Windows
            return mapped[offset : offset + size]

    def is_at_path(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), self._status)
        except OSError:
            return False
