"""Reads a store without its lock, so perhaps while a job rewrites and merges its parts."""

import time
from collections.abc import Callable
from typing import TypeVar

from vitpack.bulk.locations import Location, cause_of
from vitpack.bulk.store.parts import UNFINISHED, Part, list_parts
from vitpack.errors import VitpackError

_ATTEMPTS = 60
_LONGEST_PAUSE_SECONDS = 2

Result = TypeVar("Result")


def read_consistently(store: Location, read: Callable[[list[Part], bool], Result]) -> Result:
    """`read` gets the parts, and whether an id may have several rows. It may run again."""
    try:
        for attempt in range(_ATTEMPTS):
            parts = list_parts(store)
            # A listing made during a merge can miss both the old parts and the new one.
            if parts == list_parts(store):
                try:
                    result = read(parts, (store / UNFINISHED).status() is not None)
                except (FileNotFoundError, VitpackError):
                    # On an object store, a part that is replaced during a read looks damaged.
                    if _are_unchanged(store, parts):
                        raise
                else:
                    if _are_unchanged(store, parts):
                        return result
            time.sleep(min(0.002 * 2**attempt, _LONGEST_PAUSE_SECONDS))
    except OSError as error:
        raise VitpackError(f"{store} cannot be read: {cause_of(error)}") from error
    raise VitpackError(f"{store} is being rewritten; try again when that is done")


def _are_unchanged(store: Location, parts: list[Part]) -> bool:
    return set(parts) <= set(list_parts(store))
