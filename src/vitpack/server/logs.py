"""The server's log: lines of text or of JSON on standard error."""

import json
import logging
import os
import queue
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from vitpack.server.settings import LogFormat, LogLevel

_STANDARD_ERROR = 2
_MOST_WAITING_LINES = 10_000


class _Lines(logging.Formatter):
    def __init__(self, form: LogFormat) -> None:
        super().__init__()
        self._form = form

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), super().format(record)
        fields = getattr(record, "fields", {})
        if self._form == "json":
            return json.dumps({"time": time, "level": level, "message": message, **fields})
        return " ".join([time, level, message, *(f"{k}={value}" for k, value in fields.items())])


class _Unblocking(logging.Handler):
    """Writes on a thread, and drops lines sooner than stop the server if nobody reads them."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes] = queue.Queue(_MOST_WAITING_LINES)
        self._writer = threading.Thread(target=self._write, name="vitpack-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(f"{self.format(record)}\n".encode(errors="backslashreplace"))

    def finish(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(b"")
        self._writer.join(2)

    def _write(self) -> None:
        # Not through sys.stderr, whose lock a blocked write would keep from the exit.
        with suppress(OSError):
            while line := self._lines.get():
                while line:
                    line = line[os.write(_STANDARD_ERROR, line) :]


@contextmanager
def logging_as(form: LogFormat, level: LogLevel) -> Iterator[None]:
    handler, root = _Unblocking(), logging.getLogger()
    handler.setFormatter(_Lines(form))
    # Only our own log goes below warnings: other libraries' lines may hold URLs or content.
    handler.setLevel(level.upper())
    logging.getLogger("vitpack").setLevel(level.upper())
    root.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("once", "a text was cut")
            warnings.showwarning = lambda message, *_, **__: root.warning("%s", message)
            yield
    finally:
        root.removeHandler(handler)
        handler.finish()


def announcement(form: LogFormat, message: str) -> str:
    """The line that says where the server listens, which is written at any level."""
    record = logging.makeLogRecord({"msg": message, "levelname": "INFO"})
    return _Lines(form).format(record) if form == "json" else message
