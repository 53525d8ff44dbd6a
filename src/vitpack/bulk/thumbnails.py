"""Small JPEGs of a store's images, for pages."""

import io

from vitpack.bulk.embedding import image_source
from vitpack.bulk.locations import Location, cause_of
from vitpack.bulk.search import Match, Store
from vitpack.bulk.sources.tracing import container_of, read_again
from vitpack.bulk.store import endpoints
from vitpack.engine import open_image
from vitpack.errors import InputError, VitpackError
from vitpack.spec import DecodeSettings, Size


def stored_image(store: Store, match: Match) -> object:
    """What the decoder takes for a row. If it cannot be found, decoding it says so."""
    return image_source(stored_input(store, match), DecodeSettings())


def stored_input(store: Store, match: Match) -> Location | bytes | str | InputError:
    """A row's file, its image's bytes or its text, or why there is none."""
    texts = store._manifest.inputs == "texts"
    try:
        place = endpoints.locate(store._location, container_of(match.source))
        content = read_again(match.source, match.fingerprint, place, texts)
    except (VitpackError, OSError) as error:
        return InputError(f"{match.source} cannot be read: {cause_of(error)}")
    if not content or isinstance(content, str) != texts:
        return InputError(f"{match.source} is gone: moved, deleted, or on a drive not mounted")
    return content


def thumbnail(source: object, side: int) -> bytes:
    """Upright and in sRGB, whatever the format. Raises InputError."""
    encoded = io.BytesIO()
    with open_image(source, DecodeSettings()) as opened:
        image, to_srgb = opened.decode_unconverted(Size(width=side, height=side))
        image.thumbnail((side, side))
        to_srgb(image).save(encoded, "JPEG", quality=85)
    return encoded.getvalue()
