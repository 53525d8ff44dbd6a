"""Brings what an older vitpack wrote into today's form. No other module knows an older form."""

import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from vitpack.engine import FileContent, tiff_pages
from vitpack.errors import VitpackError
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import Location, escape, unescape
from vitpack.sources.shards import open_container
from vitpack.sources.suffixes import suffix_of
from vitpack.store import rewriting
from vitpack.store.index import Index
from vitpack.store.notes import KILLS, Notes
from vitpack.store.parts import Part, list_parts, read_object
from vitpack.system import paths

# Format 1's files. While the first exists, the later of two rows with one id counts.
_UNFINISHED, _MOVED = "_unfinished", "_moved-"
_SHARDS, _PASSED_OVER = "_shards.json", "_passed_over.json"
_DISTRUSTED = "distrusted"  # a fingerprint that matches nothing, so its input is embedded again


def upgrade_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """In memory, for readers and writers alike."""
    if content["format_version"] > 1:
        return content
    # The first release applied any projection that a CLIP checkpoint held, and did not say so.
    options = {"stray_projection": True} | content["load_options"]
    # No release of that format applied an adapter or any other aspect, or noted a vocabulary.
    aspects = {"vocabulary": None}
    return content | {"load_options": options, "aspects": aspects, "unmarked_parts": None}


def without_replaced_rows(store: Location, parts: list[Part]) -> list[Part]:
    """For a store in format 1, where a job that was cut short left old rows beside new ones."""
    if (store / _UNFINISHED).status() is None:
        return parts
    hidden = _replaced_rows(store, tuple(parts))
    return [replace(part, hidden=own) for part, own in zip(parts, hidden, strict=True)]


@lru_cache(4)
def _replaced_rows(store: Location, parts: tuple[Part, ...]) -> list[bytes]:
    positions, moved = Index(parts).repeats().tolist(), set[tuple[str, ...]]()
    end = sum(part.rows for part in parts)
    for part in reversed(parts):  # a part's note names the earlier rows that it replaces
        end -= part.rows
        keys = enumerate(part.row_keys() if moved else (), end)
        positions += [at for at, key in keys if (key.id, key.fingerprint) in moved]
        note = store / f"{_MOVED}{part.location.name.removesuffix('.parquet')}.json"
        with suppress(FileNotFoundError, ValueError, TypeError):
            moved |= set(map(tuple, json.loads(note.read())))
    return [part.hidden for part in rewriting.hiding(parts, np.array(positions, np.int64))]


def upgrade_files(
    store: Location, version: int, locate: Callable[[str], Location]
) -> dict[str, Any]:
    """On disk, with the lock held. Gives the manifest's new values. `locate` finds a source."""
    changes: dict[str, Any] = {}
    if version < 2:
        _from_format_1(store, locate)
        changes["unmarked_parts"] = [part.location.name for part in list_parts(store)]
    return changes


def _from_format_1(store: Location, locate: Callable[[str], Location]) -> None:
    # In order, so that a kill never uncovers an old row by dropping one that hid it.
    rewriting.drop_hidden(without_replaced_rows(store, list_parts(store)))
    notes = Notes(store)
    notes.fatal |= {row_id for row_id, reason in notes.errors.items() if reason.startswith(KILLS)}
    notes.write()
    if paths.WINDOWS:
        rewriting.change_keys(list_parts(store), _with_forward_slashes)
    # The first release stopped at a shard's first end marker, and did not count other members.
    unproven = read_object(store / _SHARDS).keys() - read_object(store / _PASSED_OVER).keys()
    wrong = _overwritten_rows(store, unproven, locate) | _first_pages(store, locate)

    def distrusted(key: RowKey) -> RowKey:
        return key._replace(fingerprint=_DISTRUSTED) if key in wrong else key

    rewriting.change_keys(list_parts(store) if wrong else [], distrusted)
    for name in store.children():
        if name.startswith((_UNFINISHED, _MOVED, _SHARDS, _PASSED_OVER)):
            (store / name).delete()


def _with_forward_slashes(key: RowKey) -> RowKey:
    """The first release kept Windows' own spelling of a path."""
    holder = key.split_source()[0]
    if "\\" not in (path := unescape(holder)) or not paths.has_windows_root(path):
        return key
    new = escape(paths.windows_spelling(path))
    row_id = new + key.id.removeprefix(holder) if key.id.startswith(holder) else key.id
    if row_id == key.id and holder.endswith(key.id):  # it is relative to a root
        row_id = escape(paths.with_slashes(unescape(key.id)))
    return RowKey(row_id, new + key.source.removeprefix(holder), key.fingerprint)


def _first_pages(store: Location, locate: Callable[[str], Location]) -> set[RowKey]:
    """Format 1 has only the first page of a TIFF file."""

    def may_have_pages(key: RowKey) -> bool:
        with suppress(OSError, VitpackError):
            return bool(tiff_pages(FileContent(key.source, locate(key.source).read())))
        return True

    keys = (key for part in list_parts(store) for key in part.row_keys())
    return {k for k in keys if suffix_of(k.source) in ("tif", "tiff") and may_have_pages(k)}


def _overwritten_rows(
    store: Location, fingerprints: set[str], locate: Callable[[str], Location]
) -> set[RowKey]:
    """Before ids had `#2`, the third member of one name took over the row of the second."""
    suspects: dict[str, set[RowKey]] = defaultdict(set)  # by shard
    for key in (key for part in list_parts(store) for key in part.row_keys()):
        if key.fingerprint in fingerprints and "." in key.id.rpartition("/")[2]:
            suspects[key.split_source()[0]].add(key)
    overwritten: set[RowKey] = set()
    for shard, keys in suspects.items():
        endings: tuple[str, ...] = ("",)  # if the shard is out of reach, any may have been
        with suppress(OSError, VitpackError):
            if status := (place := locate(shard)).status():
                ids = (each.key.id for each in open_container("", place, status).records())
                endings = tuple(name.removesuffix("#2") for name in ids if name.endswith("#2"))
        overwritten |= {key for key in keys if key.id.endswith(endings)}
    return overwritten
