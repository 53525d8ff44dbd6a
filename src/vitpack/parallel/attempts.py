"""The one policy for a worker that dies: another does its work again, but not for ever."""

from collections import Counter
from collections.abc import Hashable


class Attempts:
    """The work may be what kills. The default loses at most two workers to it."""

    def __init__(self, most: int = 2) -> None:
        self._most = most
        self._counts: Counter[Hashable] = Counter()

    def allow(self, work: Hashable) -> bool:
        self._counts[work] += 1
        return self._counts[work] <= self._most
