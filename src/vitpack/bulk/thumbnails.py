"""Small JPEGs of a store's images, for pages."""

import io

from vitpack.bulk.embedding import image_source
from vitpack.bulk.search import Match, Store
from vitpack.bulk.sources.tracing import read_again
from vitpack.engine import open_image
from vitpack.errors import InputError, VitpackError
from vitpack.spec import DecodeSettings, Size


def stored_image(store: Store, match: Match) -> object:
    """What the decoder takes for a row. If it cannot be found, decoding it says so."""
    try:
        content = read_again(match.source, match.fingerprint, store._location)
    except (VitpackError, OSError):
        content = None
    return image_source(content or InputError(f"{match.source} is gone"), DecodeSettings())


def thumbnail(source: object, side: int) -> bytes:
    """Upright and in sRGB, whatever the format. Raises InputError."""
    encoded = io.BytesIO()
    with open_image(source, DecodeSettings()) as opened:
        image, to_srgb = opened.decode_unconverted(Size(width=side, height=side))
        image.thumbnail((side, side))
        to_srgb(image).save(encoded, "JPEG", quality=85)
    return encoded.getvalue()
