"""Shares a limited amount among threads."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    """Claims take turns in order. An eighth is kept for small ones, which pass a long queue.

    A claim larger than the rest waits until it has all of that.
    """

    def __init__(self, total: int) -> None:
        self._spare = total // 8
        self._main = total - self._spare
        self._reset()
        if hasattr(os, "register_at_fork"):  # the threads that had claims are not in the child
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._free = {"main": self._main, "spare": self._spare}
        self._queue: list[object] = []
        self._changed = threading.Condition()

    @contextmanager
    def claim(self, amount: int) -> Iterator[None]:
        amount, ticket = min(amount, self._main), object()

        def part_with_room() -> str:
            if self._queue[0] is ticket and self._free["main"] >= amount:
                return "main"
            return "spare" if self._free["spare"] >= amount else ""

        with self._changed:
            self._queue.append(ticket)
            try:
                part = self._changed.wait_for(part_with_room)
                self._free[part] -= amount
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._free[part] += amount
                self._changed.notify_all()
