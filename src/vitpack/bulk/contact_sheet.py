"""A search's matches as one HTML page that needs no other file."""

import base64
import io
from collections.abc import Sequence
from html import escape

from vitpack.bulk.embedding import image_source
from vitpack.bulk.search import Match, Store
from vitpack.bulk.sources.tracing import read_again
from vitpack.engine import open_image
from vitpack.errors import VitpackError
from vitpack.spec import DecodeSettings, Size

_THUMBNAIL = Size(width=400, height=400)
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }}
body {{ margin: 2rem }}
h1 {{ font-size: 1.4rem; overflow-wrap: anywhere }}
main {{ display: grid; gap: 1.5rem; grid-template-columns: repeat(auto-fill, minmax(210px, 1fr)) }}
figure {{ margin: 0 }}
img, .absent {{ width: 100%; height: 200px; object-fit: contain; background: #8882 }}
.absent {{ display: grid; place-items: center }}
figcaption {{ overflow-wrap: anywhere; font-size: .85rem }}
figcaption b {{ display: block; font-size: 1rem }}
</style>
<h1>{title}</h1>
<main>
{figures}
</main>
</html>
"""


def contact_sheet(store: Store, query: str, matches: Sequence[Match]) -> str:
    figures = []
    for rank, match in enumerate(matches, 1):
        picture = _picture(store, match) if store._manifest.inputs == "images" else ""
        kept = "".join(f"<br>{escape(f'{k}: {v}')}" for k, v in match.columns.items())
        caption = f"<b>#{rank} &middot; {match.score:.3f}</b>{escape(match.id)}{kept}"
        figures.append(f"<figure>{picture}<figcaption>{caption}</figcaption></figure>")
    return _PAGE.format(title=escape(f"Matches for {query}"), figures="\n".join(figures))


def _picture(store: Store, match: Match) -> str:
    settings, encoded = DecodeSettings(), io.BytesIO()
    try:
        content = read_again(match.source, match.fingerprint, store._location)
        with open_image(image_source(content, settings), settings) as opened:
            image, to_srgb = opened.decode_unconverted(_THUMBNAIL)
            image.thumbnail((_THUMBNAIL.width, _THUMBNAIL.height))
            to_srgb(image).save(encoded, "JPEG", quality=85)
    except (VitpackError, OSError):
        return '<div class="absent">no longer readable</div>'
    data = base64.b64encode(encoded.getvalue()).decode()
    return f'<img alt="{escape(match.id)}" src="data:image/jpeg;base64,{data}">'
