"""One writer at a time."""

import os
import socket
import threading
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import filelock
import psutil

from vitpack.errors import VitpackError
from vitpack.sources.locations import LocalLocation, Location
from vitpack.store.manifest import LOCK

_RENEW_SECONDS = 15
_EXPIRY_SECONDS = 120


def write_lock(store: Location) -> AbstractContextManager[None]:
    return _file_lock(store) if isinstance(store, LocalLocation) else _lease(store)


def _busy(store: Location, more: str = "") -> VitpackError:
    return VitpackError(f"another job is writing to {store}; wait for it to end{more}")


@contextmanager
def _file_lock(store: LocalLocation) -> Iterator[None]:
    lock = filelock.FileLock(store / LOCK)  # the system frees it when a process dies
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise _busy(store) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _lease(store: Location) -> Iterator[None]:
    """Object stores have no locks. Each writer leaves a note and then looks for other notes."""
    host = f"{LOCK}-{socket.gethostname()}-"
    own = store / f"{host}{os.getpid()}-{uuid.uuid4().hex}"
    ended = threading.Event()

    def renew() -> None:
        while not ended.wait(_RENEW_SECONDS):
            with suppress(OSError):  # the writer meets the same failure, and reports it
                own.write(b"")

    renewer = threading.Thread(target=renew, daemon=True)
    own.write(b"")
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
        yield
    finally:
        ended.set()
        renewer.join()
        own.delete()
