"""One input of a bulk job."""

from dataclasses import dataclass
from typing import Any

import xxhash

from vitpack.bulk.locations import Location, Status
from vitpack.errors import InputError

INSIDE = "::"  # in a source, between a shard or list and the place within it
CAPTION_SCORE = "caption_score"


@dataclass(frozen=True)
class Item:
    id: str
    source: str
    fingerprint: str  # empty if the input could not be looked at
    content: Location | bytes | str | InputError  # a file, an image's bytes, a text, or what failed
    columns: tuple[Any, ...] = ()
    doubtful: bool = False  # found in a folder, under a name that does not say it is an image
    gone: bool = False  # named by a list, but not there
    excluded: bool = False  # named by a list, but matched by a glob of `exclude`
    row_id: str = ""  # the list and the row that it comes from
    status: Status | None = None  # of a file
    caption: str = ""  # yet to be scored


def digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def failure(item_id: str, source: str, reason: str) -> Item:
    return Item(item_id, source, "", InputError(reason))
