"""Scores images against their captions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vitpack.bulk.sources.item import Item
from vitpack.engine import EmbedTexts, Engine, Vectors
from vitpack.errors import Keyword, Message, VitpackError


def require_text_tower(engine: Engine) -> None:
    try:
        engine.info.dim_of(EmbedTexts())
    except VitpackError as error:
        raise VitpackError(
            Message(Keyword("caption_column"), f" needs a model that embeds texts, and {error}")
        ) from error


def scored(engine: Engine, items: Sequence[Item], vectors: Vectors) -> list[Item]:
    """Each item that has a caption gives it up for the score, which is its last column."""
    items = list(items)
    captioned = [at for at, item in enumerate(items) if item.caption]
    if not captioned:
        return items
    stream = engine.stream(EmbedTexts(), [items[at].caption for at in captioned])
    texts = np.concatenate([done.results for done in stream])
    scores = np.einsum("nd,nd->n", vectors[captioned], texts)
    for at, score in zip(captioned, scores.tolist(), strict=True):
        items[at] = replace(items[at], caption="", columns=(*items[at].columns[:-1], score))
    return items
