"""Notes of the rows that a part replaces under other ids. One counts once its part exists."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import xxhash
from numpy.typing import NDArray

from vitpack.sources.identity import RowKey
from vitpack.sources.locations import Location
from vitpack.store.parts import Part

_PREFIX = "_moved-"
_KEY = "S16"
Label = tuple[str, str]  # a row's id and fingerprint


def _note_of(part: Part) -> Location:
    return part.location.parent / f"{_PREFIX}{part.location.name.removesuffix('.parquet')}.json"


def write(part: Part, rows: Sequence[RowKey]) -> None:
    _note_of(part).write(json.dumps([(key.id, key.fingerprint) for key in rows]).encode())


def mask(parts: Sequence[Part]) -> NDArray[np.bool_] | None:
    """For all rows in order, whether a later part replaces it. None if there are no notes."""
    names = parts[0].location.parent.children() if parts else {}
    noted = [part for part in parts if _note_of(part).name in names]
    if not noted:
        return None
    keys, masks = np.empty(0, _KEY), []
    for part in reversed(parts):
        own = _keys((key.id, key.fingerprint) for key in part.row_keys())
        masks.append(keys.searchsorted(own, "right") > keys.searchsorted(own))
        if part in noted:
            keys = np.sort(np.append(keys, _keys(_labels(part))), kind="stable")
    return np.concatenate(masks[::-1])


def _keys(labels: Iterable[Label]) -> NDArray[np.bytes_]:
    digests = (xxhash.xxh3_128_digest("\0".join(label).encode()) for label in labels)
    return np.frombuffer(b"".join(digests), _KEY)


def _labels(part: Part) -> set[Label]:
    # A job may just have finished with it. Damage to it leaves only rows that --prune drops.
    with suppress(FileNotFoundError, ValueError, TypeError):
        return {(row_id, mark) for row_id, mark in json.loads(_note_of(part).read())}
    return set()


def delete_all(store: Location) -> None:
    for name in store.children():
        if name.startswith(_PREFIX):
            (store / name).delete()
