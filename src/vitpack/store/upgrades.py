"""Brings what an older vitpack wrote into today's form. No other module knows an older form."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vitpack.errors import VitpackError
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import Location, escape, unescape
from vitpack.sources.shards import open_container
from vitpack.store import rewriting
from vitpack.store.notes import KILLS, Notes
from vitpack.store.parts import list_parts
from vitpack.system import paths


def upgrade_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """In memory, for readers and writers alike."""
    # The first release applied any projection that a CLIP checkpoint held, and did not say so.
    options = {"stray_projection": True} | content["load_options"]
    return content | {"load_options": options}


def upgrade_files(store: Location, locate: Callable[[str], Location]) -> None:
    """On disk, before a job that holds the lock. `locate` finds a row's source."""
    notes = Notes(store)
    notes.fatal |= {row_id for row_id, reason in notes.errors.items() if reason.startswith(KILLS)}
    # The first release stopped at a shard's first end marker, and did not count other members.
    if unproven := notes.record_counts.keys() - notes.passed_over.keys():
        _distrust_overwritten_rows(store, unproven, locate)
        notes.record_counts = {k: n for k, n in notes.record_counts.items() if k not in unproven}
    notes.write()
    if paths.WINDOWS:
        rewriting.change_keys(list_parts(store), _with_forward_slashes)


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


def _distrust_overwritten_rows(
    store: Location, fingerprints: set[str], locate: Callable[[str], Location]
) -> None:
    """Before ids had `#2`, the third member of one name took over the row of the second.

    Such a row gets a fingerprint that matches nothing, so its image is embedded again.
    """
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

    def distrusted(key: RowKey) -> RowKey:
        return key._replace(fingerprint="overwritten") if key in overwritten else key

    rewriting.change_keys(list_parts(store) if overwritten else [], distrusted)
