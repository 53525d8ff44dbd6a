"""What a job has met, in 16 to 24 bytes for each, where a dictionary needs 150."""

import threading

import numpy as np
from numpy.typing import NDArray

from vitpack.sources.identity import RowKey
from vitpack.store.index import KEY, Keys, content_name, find_sorted, keys_for

_MOST_RECENT = 200_000
_adding = threading.Lock()  # not an instance's own, since those are sent to other machines


class SeenIds:
    """Each has 64 bits that the job gave for it."""

    def __init__(self) -> None:
        self._keys, self._marks = keys_for([]), np.empty(0, np.uint64)
        self._recent: dict[bytes, int] = {}

    def add(self, keys: Keys, marks: NDArray[np.uint64]) -> list[int | None]:
        """None for each that is new. For the others, the mark that they have."""
        earlier = self.marks_of(keys)
        for at, (key, mark) in enumerate(zip(keys.tolist(), marks.tolist(), strict=True)):
            if earlier[at] is None:
                earlier[at] = self._recent.get(key)  # it may have come earlier in this batch
                self._recent.setdefault(key, mark)
        if len(self._recent) >= _MOST_RECENT:
            self._merge_recent()
        return earlier

    def marks_of(self, keys: Keys) -> list[int | None]:
        marks = list(map(self._recent.get, keys.tolist()))
        places = find_sorted(self._keys, keys)
        for at in np.flatnonzero(places >= 0).tolist():
            marks[at] = self._marks.item(places[at])
        return marks

    def contains(self, keys: Keys) -> NDArray[np.bool_]:
        return np.array([mark is not None for mark in self.marks_of(keys)], bool)

    def _merge_recent(self) -> None:
        keys = np.array(list(self._recent), KEY)
        order, marks = keys.argsort(), np.fromiter(self._recent.values(), np.uint64)
        places = self._keys.searchsorted(keys[order])
        self._keys = np.insert(self._keys, places, keys[order])
        self._marks = np.insert(self._marks, places, marks[order])
        self._recent = {}


class KnownContents:
    """What the store has, and what the job has sent to the model."""

    def __init__(self, stored: Keys | None = None) -> None:
        self._keys = keys_for([]) if stored is None else np.sort(stored)
        self._recent: set[bytes] = set()

    def meet(self, row: RowKey) -> bool:
        """Whether it was known already. From now on it is."""
        keys = keys_for([content_name(row.fingerprint, row.fps)])
        with _adding:
            if (key := keys.item()) in self._recent or find_sorted(self._keys, keys)[0] >= 0:
                return True
            self._recent.add(key)
            if len(self._recent) >= _MOST_RECENT:
                recent = np.array(sorted(self._recent), KEY)
                self._keys = np.insert(self._keys, self._keys.searchsorted(recent), recent)
                self._recent = set()
        return False
