"""Exact search: every row that a filter lets through is scored."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from vitpack.bulk.query.blocks import Block
from vitpack.bulk.query.filters import Filter
from vitpack.bulk.query.matches import Match, matches_at
from vitpack.engine import Vectors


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
            scores = block.vectors @ query
            is_full = len(best) == k
            passing = (
                scores > -best[-1].negated_score if is_full else scores >= np.float64(min_score)
            )
            rows = np.flatnonzero(passing if mask is None else passing & mask)
            rows = rows[np.argsort(-scores[rows], kind="stable")[:k]]
            each = zip(rows.tolist(), scores[rows].tolist(), strict=True)
            best += [_Candidate(-score, number, row, block.labels) for row, score in each]
            if k is not None and len(rows):
                best[:] = sorted(best)[:k]
    return list(map(_matches, found))


def _matches(candidates: list[_Candidate]) -> list[Match]:
    matches: list[Match] = []
    in_order = sorted(candidates, key=lambda candidate: (candidate.block, candidate.row))
    for _, group in groupby(in_order, lambda candidate: candidate.block):
        negated, _, rows, labels = zip(*group, strict=True)
        matches += matches_at(labels[0], rows, [-score for score in negated])
    return sorted(matches, key=lambda match: -match.score)
