"""Exit statuses, and text that is safe for a terminal."""

import io
import json
import os
import re
import sys
from typing import Any

from vitpack.arguments import plain_json

FAILED = 1
SOME_SKIPPED = 3
# Controls, line breaks, marks that reorder a line, and bytes that are no text.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def print_json(value: Any) -> None:
    print(json.dumps(plain_json(value), indent=2))
