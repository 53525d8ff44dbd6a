"""Lets one thread call off the work that another is doing."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar

from vitpack.errors import VitpackError

Signal = Future[None]  # whoever no longer wants the work cancels it
_signal: ContextVar[Signal | None] = ContextVar("signal", default=None)


class Cancelled(VitpackError):
    pass


@contextmanager
def cancelled_by(signal: Signal) -> Iterator[None]:
    """Within this, long computations of this thread raise Cancelled soon after the signal."""
    token = _signal.set(signal)
    try:
        yield
    finally:
        _signal.reset(token)


def current_signal() -> Signal | None:
    return _signal.get()


def raise_if_cancelled() -> None:
    if (signal := _signal.get()) and signal.cancelled():
        raise Cancelled("the work was cancelled")
