"""A Ray actor of its own, in a module that spares its process the import of PyTorch."""

from collections import Counter


class Attempts:
    """Ray Data tries for ever a unit of work that kills its actor, so the tries are counted."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._counts: Counter[str] = Counter()

    def allow(self, unit: str) -> bool:
        self._counts[unit] += 1
        return self._counts[unit] <= self._most
