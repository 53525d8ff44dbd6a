"""Groups of rows that are linked by cosines above a threshold, found by comparing every pair."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitpack.engine import Vectors, batches
from vitpack.store.query.blocks import Block
from vitpack.store.query.filters import Filter
from vitpack.store.query.matches import ROUNDING, Match, matches_at

_PANEL_BYTES = 512 << 20  # the vectors that are held while all later ones stream past them
_TILE_ROWS = 2048

Indices = NDArray[np.int64]


class _Tile(NamedTuple):
    first: int  # among the rows that the filter lets through
    vectors: Vectors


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


def duplicates(
    read: Callable[[], Iterable[Block]],
    min_score: float,
    wanted: Filter,
    on_progress: Callable[[int, int], None],
) -> list[list[Match]]:
    """`read` gives the same blocks each time. `on_progress` gets the pairs done, and all pairs."""

    def tiles() -> Iterator[_Tile]:
        first = 0
        for block in read():
            vectors = block.vectors[_rows_of(block, wanted)]
            for start in range(0, len(vectors), _TILE_ROWS):
                yield _Tile(first + start, vectors[start : start + _TILE_ROWS])
            first += len(vectors)

    count = sum(len(_rows_of(block, wanted)) for block in read())
    groups, passed, done = _Groups(count), 0, 0
    while panel := next(batches(islice(tiles(), passed, None), _bytes_of, _PANEL_BYTES), None):
        passed += len(panel)
        is_last = panel[-1].first + len(panel[-1].vectors) == count
        for right in panel if is_last else islice(tiles(), passed - len(panel), None):
            for left in (tile for tile in panel if tile.first <= right.first):
                groups.link(left, right, min_score - ROUNDING)
                ours, theirs = len(left.vectors), len(right.vectors)
                done += ours * theirs if left.first < right.first else ours * (ours - 1) // 2
                on_progress(done, count * (count - 1) // 2)
        del panel
        if is_last:
            break
    return _members(read(), wanted, groups)


def _bytes_of(tile: _Tile) -> int:
    return tile.vectors.nbytes


def _rows_of(block: Block, wanted: Filter) -> Indices:
    mask = wanted(block)
    return np.arange(len(block.vectors)) if mask is None else np.flatnonzero(mask)


def _members(blocks: Iterable[Block], wanted: Filter, groups: _Groups) -> list[list[Match]]:
    found: dict[int, list[Match]] = {}
    first = 0
    for block in blocks:
        rows = _rows_of(block, wanted)
        linked = np.flatnonzero(np.isfinite(groups.nearest[first : first + len(rows)]))
        scores = groups.nearest[first + linked].tolist()
        matches = matches_at(block.labels, rows[linked].tolist(), scores)
        for root, match in zip(groups.roots(first + linked).tolist(), matches, strict=True):
            found.setdefault(root, []).append(match)
        first += len(rows)
    return largest_first(sorted(group, key=lambda match: match.id) for group in found.values())


def largest_first(groups: Iterable[list[Match]]) -> list[list[Match]]:
    return sorted(groups, key=lambda group: (-len(group), group[0].id))
