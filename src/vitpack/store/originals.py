"""A row's input, found again, and small JPEGs of it for pages."""

import io
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from vitpack.engine import FileContent, open_image
from vitpack.errors import InputError, VitpackError
from vitpack.sources.addresses import Address, FetchRules
from vitpack.sources.fetching import digest_of_file, read_file
from vitpack.sources.identity import RowKey, digest
from vitpack.sources.locations import LocalLocation, Location, Status, cause_of
from vitpack.sources.options import SourceOptions
from vitpack.sources.records import Deleted, File
from vitpack.sources.splitting import part_of
from vitpack.sources.suffixes import medium_of, suffix_of
from vitpack.sources.tracing import read_again
from vitpack.spec import DecodeSettings, Size
from vitpack.store import endpoints
from vitpack.store.history import read_history
from vitpack.store.manifest import Manifest
from vitpack.store.query.matches import Match

_digest_of_file = lru_cache(256)(digest_of_file)  # a video is asked for frame after frame


class Changed(InputError):
    """The input is no longer what was embedded."""


class Original(NamedTuple):
    """A whole input: for a moment or a page, its file."""

    identity: Hashable  # equal for all names of one file
    digest: str
    size: int
    content: File | FileContent | str  # a file only if it is local, or no image

    @property
    def image(self) -> Any:
        """What the decoder takes. None for a text, a video or a PDF."""
        content = self.content
        if isinstance(content, File):
            return content.place.path if content.medium == "image" else None
        return None if isinstance(content, str) else content

    def picture(self, key: RowKey, side: int) -> Any:
        """What the decoder takes for one row, to be shown at about this size."""
        if isinstance(content := self.content, str) or not key.parsed.fragment:
            return self.image
        if isinstance(content, File) and content.medium == "image":
            content = read_file(content.place, content.status, DecodeSettings())
        return part_of(key, content, lambda size: _within(size, side))


@dataclass(frozen=True)
class Originals:
    store: Location
    manifest: Manifest
    web: FetchRules

    @property
    def are_texts(self) -> bool:
        return self.manifest.inputs == "texts"

    def holder(self, key: RowKey) -> Location:
        """A row's file, or the container or list that it lies in."""
        return endpoints.locate(self.store, key.split_source()[0])

    def find(self, key: RowKey) -> Original:
        """Raises Deleted, Changed, or InputError if the input is out of reach."""
        try:
            found, status = self._from_web(key) if key.is_web else self._from_storage(key)
        except (Deleted, Changed):
            raise
        except (VitpackError, OSError) as error:
            raise InputError(f"{key.source} cannot be read: {cause_of(error)}") from error
        if not key.describes(status, found.digest):
            raise Changed(f"{key.source} has changed since it was embedded")
        return found

    def _from_web(self, key: RowKey) -> tuple[Original, Status]:
        from vitpack.sources.downloading import download

        content = download(Address(key.source, self.web)).content or b""
        file = FileContent(key.source, content)
        return Original(key.source, digest(content), len(content), file), Status(False, 0, 0)

    def _from_storage(self, key: RowKey) -> tuple[Original, Status]:
        holder, inside = self.holder(key), key.split_source()[1]
        options = SourceOptions(texts=self.are_texts, encoding=self._encodings.get(str(holder)))
        found = read_again(key, holder, options)
        content = found.parts[0].source if found and found.has("text") == self.are_texts else None
        status = content.status if isinstance(content, File) else holder.status()
        if status is None or content is None:
            raise Deleted(f"{key.source} is gone: moved, deleted, or on a drive not mounted")
        identity = (status.device, status.inode) if status.inode else str(holder), inside
        if isinstance(content, File):
            content = content._replace(medium=medium_of(suffix_of(holder.name)) or "image")
            if isinstance(holder, LocalLocation) or content.medium != "image":
                return Original(identity, _digest(key, content), status.size, content), status
            content = read_file(holder, status, DecodeSettings())
        elif isinstance(content, bytes):
            content = FileContent(key.source, content)
        encoded = content.encode() if isinstance(content, str) else content.content
        return Original(identity, digest(encoded), len(encoded), content), status

    @cached_property
    def _encodings(self) -> dict[str, str | None]:
        history = read_history(self.store, self.manifest.root) if self.are_texts else []
        return {each.name: each.options.encoding for each in history}


OriginalsOf = Callable[[Match], Originals]  # for rows that may come from several stores


def _digest(key: RowKey, file: File) -> str:
    """The stored one, unless the file shows a sign of change."""
    stored, now = key.parsed, RowKey.of_file("", file.place, file.status).parsed
    is_untouched = (stored.version, stored.stamp, stored.inode) == (
        now.version,
        now.stamp,
        file.status.inode,
    )
    if file.medium == "image":
        DecodeSettings().check_file_size(key.source, file.status.size or 1)
    return (is_untouched and stored.digest) or _digest_of_file(file.place, file.status)


def _within(size: Size, side: int) -> Size:
    longest = max(size.width, size.height)
    width, height = (max(1, length * side // longest) for length in (size.width, size.height))
    return Size(width=width, height=height)


def thumbnail(source: object, side: int) -> bytes:
    """Upright and in sRGB, whatever the format. Raises InputError."""
    encoded = io.BytesIO()
    with open_image(source, DecodeSettings()) as opened:
        image, to_srgb = opened.decode_unconverted(Size(width=side, height=side))
        image.thumbnail((side, side))
        to_srgb(image).save(encoded, "JPEG", quality=85)
    return encoded.getvalue()


def describe_absence(error: VitpackError) -> str:
    """A few words for the place of a picture."""
    if isinstance(error, Changed):
        return "changed since it was embedded"
    return "missing" if isinstance(error, Deleted) else "cannot be read"
