"""A row's input, found again, and small JPEGs of it for pages."""

import io
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from vitpack.engine import open_image
from vitpack.errors import InputError, VitpackError
from vitpack.sources.fetching import digest_of_file, read_file
from vitpack.sources.identity import RowKey, digest
from vitpack.sources.locations import LocalLocation, Location, cause_of
from vitpack.sources.records import File
from vitpack.sources.tracing import read_again
from vitpack.spec import DecodeSettings, Size
from vitpack.store import endpoints


class Original(NamedTuple):
    identity: Hashable  # equal for all names of one file
    digest: str
    size: int
    image: object  # what the decoder takes; None for a text


@dataclass(frozen=True)
class Originals:
    """Each method raises InputError if the input is out of reach."""

    store: Location
    are_texts: bool

    def holder(self, key: RowKey) -> Location:
        """A row's file, or the container or list that it lies in."""
        return endpoints.locate(self.store, key.split_source()[0])

    def find(self, key: RowKey) -> File | bytes | str:
        try:
            found = read_again(key, self.holder(key), self.are_texts)
        except (VitpackError, OSError) as error:
            raise InputError(f"{key.source} cannot be read: {cause_of(error)}") from error
        if found is None or found.has("text") != self.are_texts:
            raise InputError(f"{key.source} is gone: moved, deleted, or on a drive not mounted")
        return found.only_part().source

    def image(self, key: RowKey) -> Any:
        """What the decoder takes."""
        return for_decoder(self.find(key))

    def unchanged(self, key: RowKey) -> Original:
        """Also raises, InputError or OSError, unless the input is still what was embedded."""
        content, holder = self.find(key), self.holder(key)
        changed = InputError(f"{key.source} has changed since it was embedded")
        if (status := content.status if isinstance(content, File) else holder.status()) is None:
            raise changed
        place = (status.device, status.inode) if status.inode else str(holder)
        if not isinstance(content, File):
            encoded = content.encode() if isinstance(content, str) else content
            image, found, size = None if self.are_texts else content, digest(encoded), len(encoded)
        elif isinstance(holder, LocalLocation):
            DecodeSettings().check_file_size(key.source, status.size)
            image, found, size = for_decoder(content), digest_of_file(holder, status), status.size
        else:
            image = for_decoder(content)
            found, size = digest(image.content), status.size
        if not found:
            raise InputError(f"{key.source} cannot be read")
        if not key.describes(status, found):
            raise changed
        return Original((place, key.split_source()[1]), found, size, image)


def for_decoder(content: File | bytes | str) -> Any:
    if not isinstance(content, File):
        return content
    if isinstance(content.place, LocalLocation):
        return content.place.path  # of which a caller may need only the header
    return read_file(content.place, content.status, DecodeSettings())


def thumbnail(source: object, side: int) -> bytes:
    """Upright and in sRGB, whatever the format. Raises InputError."""
    encoded = io.BytesIO()
    with open_image(source, DecodeSettings()) as opened:
        image, to_srgb = opened.decode_unconverted(Size(width=side, height=side))
        image.thumbnail((side, side))
        to_srgb(image).save(encoded, "JPEG", quality=85)
    return encoded.getvalue()
