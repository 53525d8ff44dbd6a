"""What open_clip does to a text before it is split into tokens."""

import html
import string
import unicodedata

from vitpack.errors import InputError
from vitpack.spec import Cleaning

# ftfy's time can grow with the square of a line's length, as on "&amp;amp;amp;...".
_MOST_REPAIRED, _LONGEST_LINE = 16384, 4096
_CANONICAL = str.maketrans("_", " ", string.punctuation.replace("_", ""))


def compose(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def clean(text: str, kind: Cleaning) -> str:
    try:
        text = html.unescape(html.unescape(_repair(text)))
    except ValueError:  # Python converts no more than some thousands of digits
        raise InputError("the text has an HTML character reference that is far too long") from None
    if kind == "canonicalize":
        text = text.translate(_CANONICAL)
    return " ".join((text if kind == "whitespace" else text.lower()).split())


def _repair(text: str) -> str:
    # Within ASCII, ftfy changes only control characters and HTML entities.
    if text.isascii() and text.isprintable() and "&" not in text:
        return text
    import ftfy

    head, tail = text[:_MOST_REPAIRED], text[_MOST_REPAIRED:]
    return ftfy.fix_text(head, max_decode_length=_LONGEST_LINE) + compose(tail)
