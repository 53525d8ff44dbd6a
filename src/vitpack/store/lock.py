"""One writer at a time."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace

import filelock
import psutil

from vitpack.errors import VitpackError
from vitpack.sources.locations import LocalLocation, Location, RemoteLocation
from vitpack.store.manifest import LOCK

_RENEW_SECONDS = 15
_EXPIRY_SECONDS = 120
_TRUSTED_SHARE = 0.5  # of that time; the rest is for an upload that has begun


def write_lock(store: Location) -> AbstractContextManager[Location]:
    """Gives the place through which the store must be written."""
    return _lease(store) if isinstance(store, RemoteLocation) else _file_lock(store)


def _busy(store: Location, more: str = "") -> VitpackError:
    return VitpackError(f"another job is writing to {store}; wait for it to end{more}")


@contextmanager
def _file_lock(store: Location) -> Iterator[Location]:
    assert isinstance(store, LocalLocation)
    lock = filelock.FileLock(store / LOCK)  # the system frees it when a process dies
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise _busy(store) from None
    try:
        yield store
    finally:
        lock.release()


class _Lease:
    """A note in the store. Once it has lapsed, it is never renewed."""

    def __init__(self, note: Location) -> None:
        self._note, self._written = note, _clocks()
        note.write(b"")

    def require_held(self) -> None:
        if self._note.status() is None or self._has_lapsed():
            raise VitpackError(
                f"this job lost its lease on {self._note.parent}, as it was paused or cut off for "
                "too long; what it committed before is safe, and the same command resumes"
            )

    def renew(self) -> None:
        began = _clocks()
        self.require_held()
        self._note.write(b"")
        if not self._has_lapsed():
            self._written = began

    def _has_lapsed(self) -> bool:
        passed = max(now - then for now, then in zip(_clocks(), self._written, strict=True))
        return passed > _TRUSTED_SHARE * _EXPIRY_SECONDS


def _clocks() -> tuple[float, float]:
    """The first stands still while a machine sleeps, and the second can be set back."""
    return time.monotonic(), time.time()


@contextmanager
def _lease(store: RemoteLocation) -> Iterator[Location]:
    """Object stores have no locks. Each writer leaves a note and then looks for other notes."""
    host = f"{LOCK}-{socket.gethostname()}-"
    own = store / f"{host}{os.getpid()}-{uuid.uuid4().hex}"
    lease, ended = _Lease(own), threading.Event()

    def renew() -> None:
        while not ended.wait(_RENEW_SECONDS):
            with suppress(OSError, VitpackError):  # the writer meets the same, and reports it
                lease.renew()

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        notes = {name: status for name, status in store.children().items() if name.startswith(LOCK)}
        now = notes.pop(own.name).modified_ns  # the store's clock, which all writers share
        for name, status in notes.items():
            expired = now - status.modified_ns > _EXPIRY_SECONDS * 1e9
            process = name.removeprefix(host).rpartition("-")[0]
            if not expired and (not process.isdigit() or psutil.pid_exists(int(process))):
                raise _busy(store, f", or if it was killed, {_EXPIRY_SECONDS} seconds")
            (store / name).delete()
        yield replace(store, guard=lease.require_held)
    finally:
        ended.set()
        renewer.join()
        own.delete()
