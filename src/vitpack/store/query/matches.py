"""A stored row as a user gets it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vitpack.sources.arrow_values import python_values
from vitpack.sources.identity import RowKey

ROUNDING = 1e-5  # of a float32 product: equal vectors must count as 1
_FEW = 32  # for more rows than this, converting a whole block is quicker


@dataclass(frozen=True)
class Match:
    id: str
    score: float  # the cosine
    source: str
    fingerprint: str
    columns: dict[str, Any] = field(default_factory=dict)  # those kept from a list


def key_of(match: Match) -> RowKey:
    return RowKey(match.id, match.source, match.fingerprint)


def matches_at(labels: Any, rows: Sequence[int], scores: Sequence[float]) -> list[Match]:
    if len(rows) > _FEW:
        columns = list(map(python_values, labels.columns))
        cells = [[column[row] for column in columns] for row in rows]
    else:
        cells = [[python_values(c.slice(row, 1))[0] for c in labels.columns] for row in rows]
    names = labels.column_names[3:]
    return [
        Match(row_id, score, source, fingerprint, dict(zip(names, kept, strict=True)))
        for score, (row_id, source, fingerprint, *kept) in zip(scores, cells, strict=True)
    ]
