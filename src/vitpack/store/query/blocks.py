"""A store's rows, a row group at a time: from memory as far as a budget allows, else from disk."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitpack.engine import Vectors
from vitpack.store.index import Index
from vitpack.store.parts import Part, vectors_of

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Block:
    vectors: Vectors
    labels: Any  # an Arrow table of the other columns
    current: Mask | None = None  # where some of its rows have been replaced by later ones


class Blocks:
    """Parts never change but by being replaced, so what is held for one cannot go stale."""

    def __init__(self, budget_bytes: float) -> None:
        self._budget = budget_bytes
        self._held: dict[Part, list[Block]] = {}
        self._outdated: tuple[Sequence[Part], dict[Part, Mask]] = ((), {})
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Blocks, (self._budget,)

    def read(self, parts: list[Part], unfinished: bool, hold: bool = True) -> Iterator[Block]:
        with self._lock:
            self._held = {part: self._held[part] for part in parts if part in self._held}
            if unfinished and self._outdated[0] != parts:
                self._outdated = parts, Index(parts).outdated
            outdated = self._outdated[1] if unfinished else {}
        for part in parts:
            start = 0
            for block in self._of(part, hold):
                end = start + len(block.vectors)
                yield replace(block, current=~outdated[part][start:end]) if outdated else block
                start = end

    def _of(self, part: Part, hold: bool) -> Iterator[Block]:
        with self._lock:  # so that two threads' first searches do not both load a part
            if hold and part not in self._held:
                self._try_to_hold(part)
            held = self._held.get(part)
        return _from_disk(part) if held is None else iter(held)

    def _try_to_hold(self, part: Part) -> None:
        room = self._budget - sum(map(_size, self._held.values()))
        if part.size > room:  # the labels only grow when they are read
            return
        blocks: list[Block] = []
        for block in _from_disk(part):
            # Arrow's buffer is larger than its content.
            blocks.append(replace(block, vectors=block.vectors.copy()))
            if (room := room - _size(blocks[-1:])) < 0:
                return
        self._held[part] = blocks


def _from_disk(part: Part) -> Iterator[Block]:
    return (Block(vectors_of(table), table.drop_columns("embedding")) for table in part.tables())


def _size(blocks: list[Block]) -> int:
    return sum(block.vectors.nbytes + block.labels.get_total_buffer_size() for block in blocks)
