"""A row's input, found again, and small JPEGs of it for pages."""

import io
from typing import TYPE_CHECKING

from vitpack.bulk.embedding import image_source
from vitpack.bulk.fingerprints import FileFingerprint, digest_of_file
from vitpack.bulk.locations import LocalLocation, Location, cause_of
from vitpack.bulk.query.copies import Input
from vitpack.bulk.query.matches import Match
from vitpack.bulk.sources.item import digest
from vitpack.bulk.sources.shards import is_shard
from vitpack.bulk.sources.tracing import container_of, read_again
from vitpack.bulk.store import endpoints
from vitpack.engine import open_image
from vitpack.errors import InputError, VitpackError
from vitpack.spec import DecodeSettings, Size

if TYPE_CHECKING:
    from vitpack.bulk.search import Store


def stored_image(store: "Store", match: Match) -> object:
    """What the decoder takes for a row. If it cannot be found, decoding it says so."""
    return image_source(stored_input(store, match), DecodeSettings())


def stored_input(store: "Store", match: Match) -> Location | bytes | str | InputError:
    """A row's file, its image's bytes or its text, or why there is none."""
    texts = store._manifest.inputs == "texts"
    try:
        content = read_again(match.source, match.fingerprint, stored_file(store, match), texts)
    except (VitpackError, OSError) as error:
        return InputError(f"{match.source} cannot be read: {cause_of(error)}")
    if not content or isinstance(content, str) != texts:
        return InputError(f"{match.source} is gone: moved, deleted, or on a drive not mounted")
    return content


def stored_file(store: "Store", match: Match) -> Location:
    """A row's file, or the shard or list that it lies in."""
    return endpoints.locate(store._location, container_of(match.source))


def unchanged_input(store: "Store", match: Match) -> Input:
    """Raises InputError or OSError unless the input is still what was embedded."""
    if isinstance(content := stored_input(store, match), InputError):
        raise content
    changed = InputError(f"{match.source} has changed since it was embedded")
    file, container = stored_file(store, match), container_of(match.source)
    if (status := file.status()) is None:
        raise changed
    place = (status.device, status.inode) if status.inode else str(file)
    identity = place, match.source.removeprefix(container)
    if isinstance(content, str):
        return Input(identity, digest(encoded := content.encode()), len(encoded), None)
    if isinstance(content, bytes):  # a list's are found by their digest, a shard's only by name
        if is_shard(container) and not match.fingerprint.startswith(f"{status.fingerprint}:"):
            raise changed
        return Input(identity, digest(content), len(content), content)
    DecodeSettings().check_file_size(match.source, status.size)
    if isinstance(file, LocalLocation):
        found = Input(identity, digest_of_file(file, status), status.size, file.path)
    else:
        found = Input(identity, digest(content := file.read()), status.size, content)
    if not found.digest:
        raise InputError(f"{match.source} cannot be read")
    noted = FileFingerprint.parse(match.fingerprint)
    if noted and noted.digest:
        is_same = noted.digest == found.digest
    else:
        is_same = match.fingerprint.partition("+")[0] == status.fingerprint
    if not is_same:
        raise changed
    return found


def thumbnail(source: object, side: int) -> bytes:
    """Upright and in sRGB, whatever the format. Raises InputError."""
    encoded = io.BytesIO()
    with open_image(source, DecodeSettings()) as opened:
        image, to_srgb = opened.decode_unconverted(Size(width=side, height=side))
        image.thumbnail((side, side))
        to_srgb(image).save(encoded, "JPEG", quality=85)
    return encoded.getvalue()
