"""Counts the tries at each piece of work, on a cluster that restarts its workers itself."""

from collections import Counter
from collections.abc import Hashable


class Attempts:
    """The work may be what kills, so it is not tried for ever."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._counts: Counter[Hashable] = Counter()

    def allow(self, work: Hashable) -> bool:
        self._counts[work] += 1
        return self._counts[work] <= self._most
