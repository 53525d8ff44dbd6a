"""From a call's arguments to a stream of prepared items."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vitpack.arguments import is_integer
from vitpack.backends.hardware import usable_cores
from vitpack.errors import InputError
from vitpack.inputs import sizing
from vitpack.inputs.batching import map_ahead
from vitpack.inputs.decoding import content_digest, snapshot
from vitpack.inputs.tensors import split_pixel_values
from vitpack.model.image_encoder import ImageEncoder
from vitpack.model.text_encoder import TextEncoder
from vitpack.nn.patches import Patches
from vitpack.nn.text_tower import Tokens
from vitpack.spec import Grid, Size

_MOST_WAITING_BYTES = 1 << 30
_PIXEL_KEYWORDS = ("pixel_values", "image_sizes", "spatial_shapes", "pixel_attention_mask")
_TOKEN_KEYWORDS = ("input_ids", "attention_mask", "position_ids", "inputs_embeds")


@dataclass(frozen=True)
class Undecoded:
    """An image that has been measured, and that perhaps another rank will decode."""

    grid: Grid
    digest: int
    decode: Callable[[], Patches | InputError]


def is_one_image(images: object) -> bool:
    if isinstance(images, np.ndarray):
        return images.ndim < 4 and images.dtype.kind not in "OUS"
    return isinstance(
        images, str | os.PathLike | bytes | bytearray | memoryview | io.IOBase | Image.Image | Size
    )


def list_of_images(images: Any) -> Iterable[object]:
    if is_one_image(images):
        return [images]
    if isinstance(images, Tensor | Mapping) or not isinstance(images, Iterable):
        raise InputError(
            f"images must be an image or an iterable of images, not {type(images).__name__}; "
            "normalised tensors go in pixel_values="
        )
    return images


def grids_of(encoder: ImageEncoder, images: Any) -> list[Grid]:
    grids = []
    for index, image in enumerate(list_of_images(images)):
        parts = image if isinstance(image, tuple | list) else [image]
        try:
            if parts and all(map(is_integer, parts)):
                raise InputError(
                    "a bare pair is ambiguous; use vitpack.Size(width=..., height=...)"
                )
            grids.append(encoder.feature_grid(encoder.prepare.measure(image)))
        except InputError as error:
            raise InputError(error.reason, index) from error.__cause__
    return grids


def image_stream(
    encoder: ImageEncoder, images: Any, tensors: Mapping[str, Any]
) -> Iterator[Patches | Undecoded | InputError]:
    """An input that cannot be decoded takes its place in the stream as an error."""
    _check_keywords(images, "images", tensors, (*_PIXEL_KEYWORDS, "interpolate"))
    if images is None:
        return split_pixel_values(encoder.prepare, **tensors)

    def decode(entry: tuple[int, object]) -> Patches | InputError:
        try:
            return encoder.prepare(entry[1])
        except InputError as error:
            return InputError(error.reason, entry[0])

    def measure(entry: tuple[int, object]) -> Undecoded | InputError:
        index, source = entry
        try:
            source = source.read() if hasattr(source, "read") else source
            grid = encoder.prepare.measure(source)
            return Undecoded(grid, content_digest(source), partial(decode, (index, source)))
        except InputError as error:
            return InputError(error.reason, index)

    prepare: Callable[[tuple[int, object]], Patches | Undecoded | InputError]
    prepare = measure if encoder.context.runner.decodes_late else decode
    sources = list_of_images(images)
    if not isinstance(sources, list | tuple):
        sources = map(snapshot, sources)
    elif len(sources) <= 1:
        return map(prepare, enumerate(sources))
    largest = sizing.largest_size(encoder.prepare.pixels)
    patches = sizing.grid_of(largest, encoder.spec.patch_size).area if largest else 1024
    workers = usable_cores()
    window = 2 * max(workers, encoder.context.ops.token_budget // max(1, patches))
    share = lambda entry: max(1 / window, _held_bytes(entry[1]) / _MOST_WAITING_BYTES)  # noqa: E731
    return map_ahead(prepare, enumerate(sources), workers, share)


def _held_bytes(source: object) -> int:
    if isinstance(source, Image.Image):
        return 4 * source.width * source.height
    return len(source) if isinstance(source, bytes) else getattr(source, "nbytes", 0)


def text_stream(
    encoder: TextEncoder, texts: Any, tensors: Mapping[str, Any], pooled_only: bool
) -> Iterable[Tokens]:
    _check_keywords(texts, "texts", tensors, _TOKEN_KEYWORDS)
    if texts is None:
        ids, mask, positions, embeddings = (tensors.get(name) for name in _TOKEN_KEYWORDS)
        return encoder.from_tensors(ids, mask, positions, embeddings, pooled_only)
    listed = [texts] if isinstance(texts, str | bytes) or not isinstance(texts, Iterable) else texts
    return encoder.from_texts(listed, pooled_only)


def _check_keywords(
    inputs: object, name: str, tensors: Mapping[str, Any], known: Sequence[str]
) -> None:
    if unknown := [keyword for keyword in tensors if keyword not in known]:
        raise InputError(f"the keyword {unknown[0]}= is unknown; tensors go in {', '.join(known)}")
    given = [
        keyword for keyword, value in tensors.items() if value is not None and value is not False
    ]
    if inputs is None and known[0] not in given:
        raise InputError(f"give either {name} or {known[0]}=")
    if inputs is not None and given:
        raise InputError(f"{given[0]}= cannot be combined with {name}; give one or the other")
