"""A semaphore for bytes of memory, shared by the threads that decode."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    """Claims are served in order, but an eighth is reserved so that small ones can skip the queue.

    A claim for more than the other seven eighths waits until all of those are free.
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
