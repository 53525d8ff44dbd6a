"""Work that is put off until it is needed."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Made = TypeVar("Made")


class Once(Generic[Made]):
    """Calls `make` on the first call, whichever threads ask. After an error it tries again."""

    def __init__(self, make: Callable[[], Made]) -> None:
        self._make, self._made, self._lock = make, list[Made](), threading.Lock()

    def __call__(self) -> Made:
        if not self._made:
            with self._lock:
                self._made = self._made or [self._make()]
        return self._made[0]
