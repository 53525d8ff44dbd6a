"""One vector from texts, images and videos together: their rows share the text tower."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

from vitpack.arrays.interop import Array
from vitpack.engine.info import ModelInfo
from vitpack.engine.towers import Towers
from vitpack.errors import InputError
from vitpack.inputs.batching import batches
from vitpack.inputs.images.decoding import Fits
from vitpack.inputs.images.preparing import ImagePreparer
from vitpack.inputs.parts import Input, Part
from vitpack.nn.patches import Patches
from vitpack.nn.text_tower import Tokens
from vitpack.nn.transformer import split_rows

_MARKS = re.compile(r"<\|(image|video)\|>")


@dataclass(frozen=True)
class Interleaved:
    text: Tokens  # with placeholders
    images: Sequence[tuple[int, Patches]]  # each with the place of its first row


def interleave(
    info: ModelInfo, given: Input, prompt: str, prepare: ImagePreparer, fits: Fits | None
) -> Interleaved:
    texts, side, marks = info.texts, info.images, info.spec.placeholders
    tokenizer, limit = texts.tokenizer(), texts.spec.positions
    assert marks.frame and marks.image_token is not None
    ids, images = list(tokenizer.start), []
    for modality, source in _in_order(given, prompt):
        if modality == "text":
            ids += tokenizer.leading(source, limit)
        else:
            if modality == "video":
                source = side.clips()(source, None, fits)[0]
            whole = source if isinstance(source, Patches) else prepare(source, fits)
            for image in whole.split():
                images.append((len(ids) + 1, image))
                slots = [marks.image_token] * side.features_of(image.extent).area
                ids += [marks.frame[0], *slots, marks.frame[1]]
        if len(ids) >= limit:
            raise InputError(
                f"this item has over the model's {limit} tokens, and one with images is never "
                "cut; give fewer images or less text, or lower max_image_tokens"
            )
    return Interleaved(texts.from_ids([*ids, tokenizer.end], 0, pooled_only=True), images)


def joined_text(parts: Iterable[Part]) -> str:
    texts = [source for modality, source in parts if modality == "text"]
    if not all(isinstance(text, str) for text in texts):
        raise InputError("a text among an item's parts must be a str")
    return "".join(texts)


def _in_order(given: Input, prompt: str) -> Iterator[Part]:
    """Neighbouring texts are joined, since a token may span them."""
    parts = [Part("text", prompt)] * given.has("text") + _at_marks(given.parts)
    for modality, run in groupby(parts, lambda part: part.modality):
        if modality == "text":
            yield Part("text", joined_text(run))
        else:
            yield from run


def _at_marks(parts: Sequence[Part]) -> list[Part]:
    """If the text marks places for the other parts, they go there."""
    pieces = _MARKS.split(joined_text(parts))
    marks, media = pieces[1::2], [part for part in parts if part.modality != "text"]
    if not {part.modality for part in media} & set(marks):
        return list(parts)
    for kind in ("image", "video"):
        if marks.count(kind) != (count := sum(part.modality == kind for part in media)):
            raise InputError(
                f"the text marks {marks.count(kind)} places with <|{kind}|>, but the item has "
                f"{count}; give one mark for each {kind}, or none"
            )
    ordered = [Part("text", pieces[0])]
    for mark, text in zip(marks, pieces[2::2], strict=True):
        place = next(at for at, part in enumerate(media) if part.modality == mark)
        ordered += [media.pop(place), Part("text", text)]
    return ordered


def pooled(towers: Towers, items: Sequence[Interleaved]) -> Array:
    places, images, start = [], [], 0
    for item in items:
        places += [start + at for at, _ in item.images]
        images += [image for _, image in item.images]
        start += len(item.text.ids)
    some = batches(images, lambda image: image.grid.area, towers.ops.token_budget)
    rows = chain.from_iterable(_projected(towers, each) for each in some)
    return towers.text().pooled([item.text for item in items], [*zip(places, rows, strict=True)])


def _projected(towers: Towers, images: list[Patches]) -> list[Array]:
    tower = towers.image()
    layouts = tower.layouts(images)
    x = tower.hidden_states(images, layouts, [tower.transformer.depth], final_norm=False)
    x, layouts = towers.projector()(x, layouts)
    return split_rows(x, [layout.rows for layout in layouts])
