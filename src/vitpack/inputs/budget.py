"""Shares a limited amount among threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    """Turns are taken in order. A claim larger than the whole waits until it is alone."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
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
