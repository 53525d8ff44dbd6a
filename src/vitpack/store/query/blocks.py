"""A store's rows, a row group at a time: from memory as far as a budget allows, else from disk."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitpack.engine import Vectors
from vitpack.sources.identity import has_fragments, input_ids
from vitpack.store.index import Keys, keys_for
from vitpack.store.parts import Part, vectors_of

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Block:
    vectors: Vectors
    labels: Any  # an Arrow table of the other columns

    @cached_property
    def inputs(self) -> Keys | None:
        """A key for each row's input. None if no input here has several rows."""
        return keys_for(input_ids(self.labels)) if has_fragments(self.labels) else None


class Blocks:
    """Parts never change but by being replaced, so what is held for one cannot go stale."""

    def __init__(self, budget_bytes: float) -> None:
        self._budget = budget_bytes
        self._held: dict[Part, list[Block]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Blocks, (self._budget,)

    def read(self, parts: list[Part], hold: bool = True) -> Iterator[Block]:
        present = set(parts)
        with self._lock:
            self._held = {part: self._held[part] for part in self._held if part in present}
        for part in parts:
            yield from self._of(part, hold)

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
        self._held[replace(part)] = blocks  # a copy, which has not read its file into memory


def _from_disk(part: Part) -> Iterator[Block]:
    return (Block(vectors_of(table), table.drop_columns("embedding")) for table in part.tables())


def _size(blocks: list[Block]) -> int:
    return sum(block.vectors.nbytes + block.labels.get_total_buffer_size() for block in blocks)
