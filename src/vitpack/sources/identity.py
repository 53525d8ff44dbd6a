"""What a store notes of each row, besides its vector and its kept columns.

docs/reference/store-format.md describes these fields as columns.
"""

import re
from typing import Any, NamedTuple, Self
from unicodedata import normalize

import xxhash

from vitpack.sources.addresses import is_url, without_query
from vitpack.sources.locations import Status
from vitpack.sources.suffixes import LIST_SUFFIXES, SHARD_ENDINGS, is_shard, suffix_of

INSIDE = "::"  # in a source, between a shard or a list and the place within it
FRAGMENT = r"#(page|t)=[^#]*$"  # how the id of a page or a moment ends
_FILE_NAME = rf"(?s)(\.\w+){INSIDE}.*$|/[^/]*$"  # a shard or a list counts as a folder


def digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def short_digest(value: object) -> str | None:
    """None for an empty value."""
    return xxhash.xxh3_64_hexdigest(ascii(value).encode()) if value else None


def fingerprint_of(content_digest: str, text_digest: str | None) -> str:
    """A text that is embedded together with a picture is part of the row's content."""
    if text_digest is None:
        return content_digest
    return digest(f"{content_digest}.{text_digest}".encode())


class RowKey(NamedTuple):
    id: str
    source: str  # where to read the input again
    fingerprint: str | None = None  # the digest of the content, once that has been read
    input_id: str = ""  # the same as `id`, but for a moment or a page
    origin: str | None = None  # the id of the list or the shard that gave the input
    size: int | None = None  # of the file that the input is, or of its shard; so are the times
    modified_ns: int | None = None
    changed_ns: int | None = None
    validator: str | None = None  # a web address's ETag, tied to the address that gave it
    text: str | None = None  # a digest of the text that is embedded together with the picture
    caption: str | None = None  # a digest of the caption that is scored
    page: int | None = None
    seconds: float | None = None
    fps: float | None = None  # at which a video was sampled
    sketch: bytes | None = None  # of the picture, once that has been embedded

    @classmethod
    def of(cls, input_id: str, source: str, status: Status | None = None) -> Self:
        if status is None:
            return cls(input_id, source, None, input_id)
        size, modified, changed = status.size, status.modified_ns, status.changed_ns
        return cls(input_id, source, None, input_id, None, size, modified, changed)

    @property
    def version(self) -> tuple[int | None, ...]:
        """What the file system says of the input. It only decides whether that is read."""
        return self.size, self.modified_ns, self.changed_ns

    @property
    def fragment(self) -> str:
        """A moment or a page, as a web address names it. Empty for a whole input."""
        if self.seconds is not None:
            return f"#t={self.seconds}"
        return "" if self.page is None else f"#page={self.page}"

    @property
    def plain_source(self) -> str:
        """Equal for two spellings of one name."""
        return normalize("NFC", self.source)

    @property
    def is_web(self) -> bool:
        return is_url(self.source)

    def split_source(self) -> tuple[str, str]:
        """The file that holds the input, and the place within it, which a plain file lacks."""
        pieces = self.source.split(INSIDE)
        for count in range(1, len(pieces)):
            holder = INSIDE.join(pieces[:count])
            is_list = suffix_of(holder) in LIST_SUFFIXES and not self.is_web
            if is_list or is_shard(without_query(holder)):
                return holder, INSIDE.join(pieces[count:])
        return self.source, ""

    @property
    def folder(self) -> str:
        """The folder, shard or list that holds the input, with a final slash."""
        return re.sub(_FILE_NAME, r"\1", self.source) + "/"


def has_same_content(stored: RowKey, read: RowKey) -> bool:
    if stored.fingerprint:
        return stored.fingerprint == read.fingerprint
    # The first release noted no digests.
    is_same_file = stored.plain_source == read.plain_source
    return is_same_file and (stored.size, stored.modified_ns) == (read.size, read.modified_ns)


def source_prefixes(folder: str) -> list[str]:
    """How the sources begin that lie in a folder, a shard or a list."""
    return [folder.rstrip("/") + end for end in ("/", INSIDE)]


def folders_of(sources: Any) -> Any:
    """`RowKey.folder` for an Arrow column of sources, without the final slash."""
    from pyarrow import compute  # slow to import

    return compute.replace_substring_regex(sources, _FILE_NAME, r"\1")


def shards_of(sources: Any) -> Any:
    """For an Arrow column of members' sources."""
    from pyarrow import compute

    endings = "|".join(map(re.escape, SHARD_ENDINGS))
    return compute.replace_substring_regex(sources, rf"(?is)({endings}){INSIDE}.*$", r"\1")
