"""A row's identity: its id, source and fingerprint. No other module builds or splits them.

docs/reference/store-format.md defines their forms.
"""

import re
from typing import Any, NamedTuple, Self
from unicodedata import normalize

import numpy as np
import pyarrow
import xxhash
from numpy.typing import NDArray

from vitpack.sources.locations import Location, Status
from vitpack.sources.suffixes import LIST_SUFFIXES, is_container, suffix_of

WEB = "web"  # the version of every address, which says nothing of its content
_INSIDE = "::"  # in a source, between a container or list and the place within it
_AFTER_READING = "+@"  # in a fingerprint, before what is known only once the input has been read
_FINGERPRINT = re.compile(
    r"([^+#]*)(?:\+([\w.]+))?(?:\+~([\w=-]+))?(?:\+@(\w*):(\d+):(\d+))?(#.*)?", re.ASCII
)
# Only what fits 64 bits, which leaves out times after the year 2255.
_SIZE_AND_TIME = r"^(?P<size>\d{1,18}):(?P<time>-?[0-8]?\d{1,18})(?:[+:]|$)"
_FILE_NAME = rf"(?s)(\.\w+){_INSIDE}.*$|/[^/]*$"  # a container or a list counts as a folder


def digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def short_digest(value: object) -> str:
    """Empty for an empty value."""
    return xxhash.xxh3_64_hexdigest(ascii(value).encode()) if value else ""


class Labels(NamedTuple):
    """Short digests of what a list or a shard says of an input."""

    columns: str = ""
    caption: str = ""
    text: str = ""  # which is embedded together with the image
    origin: str = ""  # the list's id

    def __str__(self) -> str:
        return ".".join(self) if any(self) else ""


class Fingerprint(NamedTuple):
    version: str  # a file's size and time, or the digest of a list's bytes or text
    labels: Labels = Labels()
    stamp: str = ""  # a file's change time, or an address's validator
    digest: str = ""  # of the content. Like the next two, it is absent until that has been read.
    device: int = 0
    inode: int = 0
    fragment: str = ""  # as in "#page=3", if the input has several rows

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _FINGERPRINT.fullmatch(text)):
            return cls(text)
        version, labels, stamp, content, device, inode, fragment = found.groups("")
        numbers = int(device or 0), int(inode or 0)
        return cls(version, Labels(*labels.split(".")[:4]), stamp, content, *numbers, fragment)

    def __str__(self) -> str:
        labels = str(self.labels)
        read = self.digest and f"{_AFTER_READING}{self.digest}:{self.device}:{self.inode}"
        found = (labels and f"+{labels}") + (self.stamp and f"+~{self.stamp}")
        return self.version + found + read + self.fragment

    @property
    def size_and_time(self) -> tuple[int, int] | None:
        """Of the file or the container."""
        size, time, *_ = *self.version.split(":"), ""
        return (int(size), int(time)) if time else None

    @property
    def container(self) -> str:
        """A digest of the id of a member's container."""
        return "".join(self.version.split(":")[2:])


class RowKey(NamedTuple):
    id: str
    source: str  # where to read the input again
    fingerprint: str = ""  # changes when the input does; empty if it could not be looked at

    @classmethod
    def of_file(cls, row_id: str, place: Location, status: Status) -> Self:
        stamp = f"+~{status.changed_ns}" if status.changed_ns else ""
        return cls(row_id, str(place), f"{status.size}:{status.modified_ns}{stamp}")

    @classmethod
    def of_container(
        cls, row_id: str, place: Location, status: Status, caption: str, kept: tuple[str, ...]
    ) -> Self:
        """All its rows, and no others, have its fingerprint: counting them shows if it is whole."""
        named = f"{row_id}\0{caption}" if caption else row_id
        version = f"{status.size}:{status.modified_ns}:{digest(named.encode())[:16]}"
        labels = Labels(short_digest(kept), short_digest(caption))
        return cls(row_id, str(place), str(Fingerprint(version, labels, str(status.changed_ns))))

    @property
    def parsed(self) -> Fingerprint:
        return Fingerprint.parse(self.fingerprint)

    def having(self, **fields: Any) -> "RowKey":
        """With these fields of its fingerprint changed."""
        return RowKey(self.id, self.source, str(self.parsed._replace(**fields)))

    def member(self, name_in_id: str, name: str) -> "RowKey":
        return RowKey(f"{self.id}/{name_in_id}", f"{self.source}{_INSIDE}{name}", self.fingerprint)

    def cell(self, column: str, row: int) -> "RowKey":
        return self.member(str(row), f"{column}/{row}")

    def holds_id(self, row_id: str) -> bool:
        """Whether that could be the id of a member."""
        return row_id.startswith(f"{self.id}/")

    def with_content(self, content: bytes) -> "RowKey":
        return RowKey(self.id, self.source, digest(content))

    def with_labels(self, labels: Labels) -> "RowKey":
        """For a key that has none yet."""
        version, plus, rest = self.fingerprint.partition("+")
        return RowKey(self.id, self.source, f"{version}+{'.'.join(labels)}{plus}{rest}")

    def after_reading(self, content_digest: str, status: Status | None = None) -> "RowKey":
        place = f"{status.device}:{status.inode}" if status else "0:0"
        read = f"{_AFTER_READING}{content_digest}:{place}" if content_digest else ""
        return RowKey(self.id, self.source, self.before_reading + read)

    @property
    def before_reading(self) -> str:
        """The fingerprint as a walk would find it."""
        return self.fingerprint.partition("#")[0].partition(_AFTER_READING)[0]

    def says_more_than(self, old: "RowKey") -> bool:
        """Whether a list has given the input other columns or another caption since."""
        ours, theirs = (key.fingerprint.partition("+")[2].split(".")[:-2] for key in (self, old))
        return bool(theirs) and ours != theirs

    def at(self, fragment: str, in_id: bool = True) -> "RowKey":
        """The key of one moment or page of this input."""
        return RowKey(self.id + fragment * in_id, self.source, self.fingerprint + fragment)

    def like(self, row: "RowKey") -> "RowKey":
        """This input's key for the moment or page that `row` is of another."""
        _, mark, rest = row.fingerprint.partition("#")
        return self.at(mark + rest, row.id.endswith(mark + rest)) if mark else self

    @property
    def whole(self) -> "RowKey":
        """The key of the input that this row is of."""
        plain, mark, rest = self.fingerprint.partition("#")
        return RowKey(self.id.removesuffix(mark + rest), self.source, plain) if mark else self

    @property
    def is_first_row(self) -> bool:
        return self.fingerprint.partition("#")[2] in ("", "t=0.0", "page=1")

    def position(self, name: str) -> float | None:
        """The number in a fragment, by its name: "t" or "page"."""
        number = self.fingerprint.partition(f"#{name}=")[2]
        return float(number) if number else None

    def describes(self, holder: Status, content_digest: str) -> bool:
        """Whether the input is what it was: by its digest if that was noted, else by its file."""
        own = self.parsed
        if own.digest or own.size_and_time is None:
            return content_digest == (own.digest or own.version)
        return own.size_and_time == (holder.size, holder.modified_ns)

    @property
    def plain_source(self) -> str:
        """Equal for two spellings of one name."""
        return self.source if self.source.isascii() else normalize("NFC", self.source)

    @property
    def is_web(self) -> bool:
        return self.fingerprint.startswith(WEB)

    def split_source(self) -> tuple[str, str]:
        """The file that holds the input, and the place within it, which a plain file lacks."""
        pieces = [] if self.is_web else self.source.split(_INSIDE)
        for count in range(1, len(pieces)):
            holder = _INSIDE.join(pieces[:count])
            if is_container(holder) or suffix_of(holder) in LIST_SUFFIXES:
                return holder, _INSIDE.join(pieces[count:])
        return self.source, ""

    def split_cell(self) -> tuple[str, int]:
        """The column and the row of a list."""
        column, _, row = self.split_source()[1].rpartition("/")
        return column, int(row)

    @property
    def folder(self) -> str:
        """The folder, container or list that holds the input, with a final slash."""
        return re.sub(_FILE_NAME, r"\1", self.source) + "/"


def without_columns(fingerprint: bytes) -> bytes:
    """`RowKey.before_reading`, less the digest of a list's kept columns."""
    version, _, rest = fingerprint.partition(b"+")
    return version + b"+" + (rest.partition(b".")[2] or rest)


def keeping_digests(new: Any, old: Any) -> Any:
    """For Arrow columns of fingerprints: a new one that was not read ends as the old one does."""
    endings = ("".join(each.partition(_AFTER_READING)[1:]) for each in old.to_pylist())
    pairs = zip(new.to_pylist(), endings, strict=True)
    return pyarrow.array([own if _AFTER_READING in own else own + end for own, end in pairs])


def source_prefixes(folder: str) -> list[str]:
    """How the sources begin that lie in a folder, a container or a list."""
    return [folder.rstrip("/") + end for end in ("/", _INSIDE)]


# The same for whole Arrow columns. pyarrow.compute is slow to import.


def folders_of(sources: Any) -> Any:
    """`RowKey.folder` for each source, without the final slash."""
    from pyarrow import compute

    return compute.replace_substring_regex(sources, _FILE_NAME, r"\1")


def has_fragments(table: Any) -> bool:
    """Looks at the bytes, so that a search need not import pyarrow.compute for it."""
    return any(b"#" in chunk.buffers()[2].to_pybytes() for chunk in table["fingerprint"].chunks)


def input_ids(table: Any) -> list[bytes]:
    """`RowKey.whole.id` for each row, in UTF-8."""
    ids: list[bytes] = table["id"].cast(pyarrow.binary()).to_pylist()
    if not has_fragments(table):
        return ids
    fingerprints = table["fingerprint"].cast(pyarrow.binary()).to_pylist()
    fragments = (b"".join(each.partition(b"#")[1:]) for each in fingerprints)
    return list(map(bytes.removesuffix, ids, fragments))


def before_reading(table: Any) -> tuple[Any, NDArray[np.uint64], NDArray[np.bool_]]:
    """For each row: `RowKey.before_reading`, its inode or 0, and whether it has a fragment."""
    from pyarrow import compute

    fingerprints, is_part = table["fingerprint"].combine_chunks(), np.zeros(len(table), bool)
    if has_fragments(table):
        is_part[positions_of(compute.match_substring(fingerprints, "#"))] = True
        fingerprints = compute.list_element(compute.split_pattern(fingerprints, "#"), 0)
    halves = compute.split_pattern(fingerprints, _AFTER_READING, max_splits=1)
    was_read = compute.match_substring(fingerprints, _AFTER_READING)
    ends = compute.split_pattern(fingerprints.filter(was_read), ":", max_splits=1, reverse=True)
    inodes = np.zeros(len(table), np.uint64)
    inodes[positions_of(was_read)] = _numbers(compute.list_element(ends, 1), pyarrow.uint64())
    return compute.list_element(halves, 0), inodes, is_part


def sizes_and_times(column: Any) -> tuple[NDArray[np.int64], ...]:
    """The positions of the rows of files and containers, their sizes and their times."""
    from pyarrow import compute

    found = compute.extract_regex(column.combine_chunks(), _SIZE_AND_TIME)
    numbers = (_numbers(field, pyarrow.int64()) for field in found.drop_null().flatten())
    return positions_of(found.is_valid()), *numbers


def positions_of(mask: Any) -> NDArray[np.int64]:
    return np.flatnonzero(_numbers(mask, pyarrow.uint8()))


def _numbers(values: Any, kind: Any) -> NDArray[Any]:
    """Not by `to_numpy`, which imports pandas."""
    return np.from_dlpack(values.cast(kind))
