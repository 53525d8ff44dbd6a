"""Shares a limited amount among threads."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    """Turns are taken in order. A claim larger than the whole waits until it is alone."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._reset()
        if hasattr(os, "register_at_fork"):  # the threads that had claims are not in the child
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._free = self._total
        self._turn = threading.Lock()
        self._returned = threading.Condition()

    @contextmanager
    def claim(self, amount: int) -> Iterator[None]:
        amount = min(amount, self._total)
        with self._turn, self._returned:
            self._returned.wait_for(lambda: self._free >= amount)
            self._free -= amount
        try:
            yield
        finally:
            with self._returned:
                self._free += amount
                self._returned.notify()
