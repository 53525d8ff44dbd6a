"""Matches, or groups of duplicates, as one HTML page that needs no other file."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from pathlib import Path

from vitpack.errors import VitpackError
from vitpack.sources.identity import RowKey
from vitpack.sources.locations import LocalLocation
from vitpack.store.originals import Originals, thumbnail
from vitpack.store.query.matches import Match, key_of
from vitpack.system.paths import is_absolute

_SIDE = 400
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
section {{ display: grid; gap: 1.5rem; grid-template-columns: repeat(auto-fill, minmax(210px, 1fr));
  margin-bottom: 3rem }}
figure {{ margin: 0 }}
img, .absent {{ width: 100%; height: 200px; object-fit: contain; background: #8882 }}
.absent {{ display: grid; place-items: center }}
.query img, .best img {{ outline: 3px solid Highlight }}
figcaption {{ overflow-wrap: anywhere; font-size: .85rem }}
figcaption b {{ display: block; font-size: 1rem }}
</style>
<main>
{sections}
</main>
</html>
"""


@dataclass(frozen=True)
class Section:
    heading: str
    matches: Sequence[Match]
    query_image: str | None = None
    are_copies: bool = False  # then the first is the best


def contact_sheet(originals: Originals, title: str, sections: Sequence[Section]) -> str:
    parts = [] if sections else [f"<h1>{escape(title)}</h1><p>There are none.</p>"]
    for section in sections:
        ranked = enumerate(section.matches, 1)
        figures = [_figure(originals, rank, match, section.are_copies) for rank, match in ranked]
        if section.query_image is not None:
            picture, caption = (
                _picture(partial(str, section.query_image), "the query"),
                "<b>The query</b>",
            )
            figures.insert(
                0, f'<figure class="query">{picture}<figcaption>{caption}</figcaption></figure>'
            )
        parts += [f"<h1>{escape(section.heading)}</h1>", "<section>", *figures, "</section>"]
    return _PAGE.format(title=escape(title), sections="\n".join(parts))


def _figure(originals: Originals, rank: int, match: Match, is_copy: bool) -> str:
    picture = ""
    if not originals.are_texts:
        picture = _picture(lambda: originals.image(key_of(match)), match.id)
        if original := _address(originals, key_of(match)):
            picture = f'<a href="{escape(original)}">{picture}</a>'
    kept = "".join(f"<br>{escape(f'{k}: {v}')}" for k, v in match.columns.items())
    label, style = f"#{rank} &middot; {match.score:.3f}", ""
    if is_copy:
        label, style = ("Best", ' class="best"') if rank == 1 else ("Copy", "")
    caption = f"<b>{label}</b>{escape(match.id)}{kept}"
    return f"<figure{style}>{picture}<figcaption>{caption}</figcaption></figure>"


def _address(originals: Originals, key: RowKey) -> str | None:
    """A browser can open only a plain file on this machine."""
    if key.split_source()[1] or not is_absolute(key.source):
        return None
    place = originals.holder(key)
    return Path(place.path).as_uri() if isinstance(place, LocalLocation) else None


def _picture(find: Callable[[], object], name: str) -> str:
    try:
        data = base64.b64encode(thumbnail(find(), _SIDE)).decode()
    except VitpackError:
        return '<div class="absent">no longer readable</div>'
    return f'<img alt="{escape(name)}" src="data:image/jpeg;base64,{data}">'
