"""Groups of rows that are linked by cosines above a threshold, found by comparing every pair."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitpack.engine import Vectors, batches
from vitpack.store.index import Keys
from vitpack.store.query.blocks import Block
from vitpack.store.query.filters import Filter
from vitpack.store.query.matches import ROUNDING, Match, matches_at

_PANEL_BYTES = 512 << 20  # the vectors that are held while all later ones stream past them
_TILE_ROWS = 2048

Indices = NDArray[np.int64]


class _Tile(NamedTuple):
    first: int  # among the rows that the filter lets through
    vectors: Vectors
    inputs: Keys | None  # as a block has them


class _Groups:
    """Union-find on arrays. A group's root is its first row."""

    def __init__(self, rows: int) -> None:
        self.parents = np.arange(rows)
        self.nearest = np.full(rows, -np.inf, np.float32)  # of the rows that are linked to any

    def roots(self, rows: Indices) -> Indices:
        roots = self.parents[rows]
        while ((above := self.parents[roots]) != roots).any():
            self.parents[roots] = self.parents[above]
            roots = self.parents[above]
        self.parents[rows] = roots
        return roots

    def link(self, left: _Tile, right: _Tile, min_score: float) -> None:
        scores = left.vectors @ right.vectors.T
        if left.first == right.first:
            np.fill_diagonal(scores, -np.inf)
        if left.inputs is not None and right.inputs is not None:  # a file does not repeat itself
            numbers = np.unique(np.append(left.inputs, right.inputs), return_inverse=True)[1]
            scores[numbers[: len(scores), None] == numbers[len(scores) :]] = -np.inf
        rows = np.flatnonzero(scores.max(1) >= min_score)
        if not len(rows):
            return
        columns = np.flatnonzero((scores := scores[rows]).max(0) >= min_score)
        scores, rows, columns = scores[:, columns], rows + left.first, columns + right.first
        for axis, indices in enumerate((columns, rows)):
            self.nearest[indices] = np.maximum(self.nearest[indices], scores.max(axis))
        # A round for each doubling of the groups, however many pairs there are.
        linked = scores >= min_score
        while True:
            ours, theirs = self.roots(rows), self.roots(columns)
            apart = linked & (ours[:, None] != theirs)
            across, down = np.flatnonzero(apart.any(1)), np.flatnonzero(apart.any(0))
            if not len(across):
                return
            ends = (
                np.concatenate([ours[across], ours[apart.argmax(0)[down]]]),
                np.concatenate([theirs[apart.argmax(1)[across]], theirs[down]]),
            )
            np.minimum.at(self.parents, np.maximum(*ends), np.minimum(*ends))


class Rows(NamedTuple):
    """A store's rows that are to be compared."""

    read: Callable[[], Iterable[Block]]  # it gives the same blocks each time
    wanted: Filter
    name: str | None = None  # for its matches

    def chosen(self) -> Iterator[tuple[Block, Indices]]:
        return ((block, _rows_of(block, self.wanted)) for block in self.read())

    def tiles(self, first: int) -> Iterator[_Tile]:
        for block, rows in self.chosen():
            for start in range(0, len(rows), _TILE_ROWS):
                own, inputs = rows[start : start + _TILE_ROWS], block.inputs
                yield _Tile(
                    first + start, block.vectors[own], None if inputs is None else inputs[own]
                )
            first += len(rows)


def duplicates(
    ours: Rows, against: Rows | None, min_score: float, on_progress: Callable[[int, int], None]
) -> list[list[Match]]:
    """With `against`, only pairs across the two. `on_progress` gets the pairs done, and all."""
    sides = [ours] if against is None else [ours, against]
    count, *others = (sum(len(rows) for _, rows in side.chosen()) for side in sides)
    pairs = count * others[0] if others else count * (count - 1) // 2
    groups, passed, done = _Groups(count + sum(others)), 0, 0
    while panel := next(
        batches(islice(ours.tiles(0), passed, None), _bytes_of, _PANEL_BYTES), None
    ):
        passed += len(panel)
        is_last = panel[-1].first + len(panel[-1].vectors) == count
        later: Iterable[_Tile] = (
            panel if is_last else islice(ours.tiles(0), passed - len(panel), None)
        )
        for right in later if against is None else against.tiles(count):
            for left in (tile for tile in panel if tile.first <= right.first):
                groups.link(
                    left,
                    right if against is None else right._replace(inputs=None),
                    min_score - ROUNDING,
                )
                high, wide = len(left.vectors), len(right.vectors)
                done += high * wide if left.first < right.first else high * (high - 1) // 2
                on_progress(done, pairs)
        del panel, later
        if is_last:
            break
    return _members(sides, groups)


def _bytes_of(tile: _Tile) -> int:
    return tile.vectors.nbytes


def _rows_of(block: Block, wanted: Filter) -> Indices:
    mask = wanted(block)
    return np.arange(len(block.vectors)) if mask is None else np.flatnonzero(mask)


def _members(sides: list[Rows], groups: _Groups) -> list[list[Match]]:
    found: dict[int, list[Match]] = {}
    first = 0
    for name, block, rows in ((side.name, *each) for side in sides for each in side.chosen()):
        linked = np.flatnonzero(np.isfinite(groups.nearest[first : first + len(rows)]))
        scores = groups.nearest[first + linked].tolist()
        matches = matches_at(block.labels, rows[linked].tolist(), scores)
        for root, match in zip(groups.roots(first + linked).tolist(), matches, strict=True):
            found.setdefault(root, []).append(replace(match, store=name) if name else match)
        first += len(rows)
    return largest_first(sorted(group, key=lambda match: match.id) for group in found.values())


def largest_first(groups: Iterable[list[Match]]) -> list[list[Match]]:
    return sorted(groups, key=lambda group: (-len(group), group[0].id))
