"""Exact search: every row that a filter lets through is scored."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitpack.engine import Vectors
from vitpack.store.query.blocks import Block, Mask
from vitpack.store.query.filters import Filter
from vitpack.store.query.matches import ROUNDING, Match, matches_at


class _Candidate(NamedTuple):
    """These sort best first, and in the store's order where they tie."""

    negated_score: float
    block: int
    row: int
    labels: Any


def nearest(
    blocks: Iterable[Block], queries: Vectors, k: int | None, min_score: float, wanted: Filter
) -> list[list[Match]]:
    """For each query, its `k` best rows of those that reach `min_score`."""
    found: list[list[_Candidate]] = [[] for _ in queries]
    for number, block in enumerate(blocks):
        mask = wanted(block)
        if mask is not None and not mask.any():
            continue
        for query, best in zip(queries, found, strict=True):
            least = -best[-1].negated_score if len(best) == k else min_score - ROUNDING
            rows = _promising(block.vectors @ query, mask, k, least)
            # BLAS rounds a row by its place in the block, and equal vectors must tie.
            scores = np.einsum("nd,d->n", block.vectors[rows], query).tolist()
            each = zip(rows.tolist(), scores, strict=True)
            best += [_Candidate(-s, number, row, block.labels) for row, s in each if s >= least]
            if k is not None and len(rows):
                best[:] = sorted(best)[:k]
    return list(map(_matches, found))


def _promising(scores: Vectors, mask: Mask | None, k: int | None, least: float) -> NDArray[np.intp]:
    passing = scores >= least - ROUNDING
    rows = np.flatnonzero(passing if mask is None else passing & mask)
    if k is None or len(rows) <= k:
        return rows
    return rows[scores[rows] >= np.partition(scores[rows], -k)[-k] - ROUNDING]


def _matches(candidates: list[_Candidate]) -> list[Match]:
    matches: list[Match] = []
    in_order = sorted(candidates, key=lambda candidate: (candidate.block, candidate.row))
    for _, group in groupby(in_order, lambda candidate: candidate.block):
        negated, _, rows, labels = zip(*group, strict=True)
        matches += matches_at(labels[0], rows, [-score for score in negated])
    return sorted(matches, key=lambda match: -match.score)
