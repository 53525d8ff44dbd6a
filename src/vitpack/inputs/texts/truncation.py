"""The first ids of a text of any length, at a cost that follows their number."""

import re
from collections.abc import Callable
from functools import cache

# A token has up to about 32 characters, so a window reaches far past the tokens that are kept.
_WINDOW_PER_TOKEN = 128
_EDGE = 16  # of a run: these may belong to a literal token beside it, such as </s>


def leading_ids(split: Callable[[str], list[int]], text: str, count: int) -> list[int]:
    """`split(text)[:count]`, unless a word among those goes on for thousands of characters."""
    window = count * _WINDOW_PER_TOKEN
    if len(text) <= window:
        return split(text)[:count]
    is_blank = cache(lambda character: not split(character))
    head, read = "", 0
    while True:
        while len(head) < window and read < len(text):
            head = _shorten_blanks(head + text[read : read + window], is_blank)
            read += window
        # The last ids may change with what follows, so as many again are needed.
        if len(ids := split(head)) >= 2 * count or read >= len(text):
            return ids[:count]
        window *= 2


def _shorten_blanks(text: str, is_blank: Callable[[str], bool]) -> str:
    """Blanks give no token: white space for CLIP, and punctuation too for SigLIP."""
    blanks = re.escape("".join(sorted(filter(is_blank, set(text)))))
    return re.sub(f"[{blanks}]{{{4 * _EDGE},}}", _shorten, text) if blanks else text


def _shorten(match: re.Match[str]) -> str:
    """Which blanks a run has, and in what order, decides whether it parts two words."""
    run = match[0]
    kept = {*range(_EDGE), *range(len(run) - _EDGE, len(run))}
    kept |= {find(blank) for blank in set(run) for find in (run.find, run.rfind)}
    return "".join(run[at] for at in sorted(kept))
