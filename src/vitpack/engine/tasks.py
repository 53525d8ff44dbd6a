"""What an engine can be asked for. Items can share a batch if their tasks are equal."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

from vitpack.arguments import as_list, is_integer
from vitpack.errors import InputError


@dataclass(frozen=True)
class EmbedImages:
    normalize: bool = True
    ignore_profiles: bool = False  # whatever the model was loaded with, as a store may require


@dataclass(frozen=True)
class EmbedTexts:
    normalize: bool = True


@dataclass(frozen=True)
class ImageFeatures:
    layers: tuple[int, ...]
    final_norm: bool
    project: bool
    select: str


@dataclass(frozen=True)
class TextStates:
    """Each result is a text's hidden states, and its pooled vector or None."""

    layers: tuple[int, ...]
    final_norm: bool


@dataclass(frozen=True)
class TokenRows:
    """Each source is a list of ids, and its result their rows of the token table."""


ImageTask = EmbedImages | ImageFeatures
Task = EmbedImages | ImageFeatures | EmbedTexts | TextStates | TokenRows


@dataclass(frozen=True)
class Item:
    """A prepared input."""

    value: Any
    cost: int  # its rows in a batch
    tokens: int  # those of them that are not padding


def resolve_layers(layers: object, depth: int) -> tuple[int, ...]:
    """Turns a user's `layers` into indices of hidden states, of which there are depth + 1."""
    if isinstance(layers, str) and layers == "all":
        return tuple(range(depth + 1))
    listed = as_list(layers)
    if isinstance(layers, Set) or not listed or not all(map(is_integer, listed)):
        raise InputError(f"layers must be 'all' or a list of whole numbers, not {layers!r}")
    for layer in listed:
        if not -depth - 1 <= layer <= depth:
            raise InputError(
                f"layer {layer} is out of range: this tower's layers are {-depth - 1} to {depth}"
            )
    return tuple(int(layer) % (depth + 1) for layer in listed)
