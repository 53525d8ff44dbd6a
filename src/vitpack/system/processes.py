"""Signals and pipes, where Windows differs."""

import errno
import signal
import sys


def ignore_interrupts() -> None:
    """For a child process: Ctrl-C reaches every process on a console, and the parent decides."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)


def interrupt_when_asked_to_stop() -> None:
    """So that finished work is kept, as on Ctrl-C. Windows' services ask by Ctrl-Break."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.default_int_handler)


def is_broken_pipe(error: OSError) -> bool:
    """Windows reports a broken pipe as an invalid argument, with no file name."""
    is_invalid = error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and is_invalid)
