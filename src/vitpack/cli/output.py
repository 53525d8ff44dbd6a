"""Exit statuses, and messages on standard error."""

import io
import os
import sys

FAILED = 1
SOME_SKIPPED = 3


def prepare_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Windows would give a pipe or a file a code page that lacks most names, and CRLF.
            if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
                stream.reconfigure(encoding="utf-8", newline="\n")
            stream.reconfigure(errors="backslashreplace")  # a name may not fit the encoding


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def printable(text: str) -> str:
    """One line with no control characters, which a file's name could hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
