"""Exit statuses, and messages on standard error."""

import sys

FAILED = 1
SOME_SKIPPED = 3


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def printable(text: str) -> str:
    """One line with no control characters, which a file's name could hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
