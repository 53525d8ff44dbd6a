"""Finds the files of a folder, and says which are passed over."""

import os
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path

from vitpack.bulk.locations import LocalLocation, Location, Status
from vitpack.bulk.sources.exclusions import Exclusions
from vitpack.bulk.sources.passing import (
    EXCLUDED,
    REPEATED,
    STORE,
    PassedOver,
    hidden_kind,
    suffix_of,
)
from vitpack.bulk.sources.shards import is_shard
from vitpack.engine import image_suffixes

Found = tuple[Location, Status | OSError | PassedOver]


def walk(folder: Location, exclusions: Exclusions) -> Iterator[Found]:
    """Every file below `folder`, in a stable order. A folder that is passed over is not entered."""
    return (_walk_local if isinstance(folder, LocalLocation) else _walk_remote)(folder, exclusions)


def _unwanted(place: Location, exclusions: Exclusions) -> PassedOver | None:
    return EXCLUDED if exclusions.matches(place) else hidden_kind(place.name)


def _is_store(names: Collection[str]) -> bool:
    return "_vitpack.json" in names


def _walk_remote(folder: Location, exclusions: Exclusions) -> Iterator[Found]:
    children = folder.children()
    if _is_store(children):
        yield folder, STORE
        return
    for name, status in sorted(children.items()):
        place = folder / name
        if passed := _unwanted(place, exclusions):
            yield place, passed
        elif status.is_folder:
            yield from _walk_remote(place, exclusions)
        else:
            yield place, status


def _walk_local(top: Location, exclusions: Exclusions) -> Iterator[Found]:
    # Linked folders wait until the end, so that a file gets its real name where it has one.
    waiting, visited = deque([top]), set()
    while waiting:
        folder = waiting.popleft()
        try:
            identity = Path(folder.path).stat()
            if (identity.st_dev, identity.st_ino) in visited:
                yield folder, REPEATED
                continue
            visited.add((identity.st_dev, identity.st_ino))
            with os.scandir(folder.path) as listing:
                entries = {entry.name: entry for entry in listing}
        except OSError as error:
            yield folder, error
            continue
        if _is_store(entries):
            yield folder, STORE
            continue
        below: list[Location] = []
        for name in sorted(entries):
            place, entry = folder / name, entries[name]
            try:
                if passed := _unwanted(place, exclusions):
                    yield place, passed
                elif entry.is_dir():
                    (waiting.append if entry.is_symlink() else below.append)(place)
                elif entry.is_file() or not Path(place.path).exists():
                    found = os.stat(place.path)  # noqa: PTH116 (an entry would keep the result)
                    yield place, Status.of(found)
                else:  # a pipe or a device
                    yield place, PassedOver.by_suffix(name)
            except OSError as error:
                matters = _may_hold_images(name) or not entry.is_symlink()
                yield place, error if matters else PassedOver("broken link")
        waiting.extendleft(reversed(below))


def _may_hold_images(name: str) -> bool:
    return suffix_of(name) in image_suffixes() or suffix_of(name) == "parquet" or is_shard(name)
