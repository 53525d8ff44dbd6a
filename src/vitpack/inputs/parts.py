"""An input: what one result is computed from. Its parts are images, texts or videos."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from PIL import Image

from vitpack.errors import InputError

Modality = Literal["image", "text", "video"]


class Part(NamedTuple):
    modality: Modality
    source: Any  # what that modality's preparer takes, or what a caller will turn into that


class Input(NamedTuple):
    parts: tuple[Part, ...]

    @classmethod
    def image(cls, source: object) -> "Input":
        return cls((Part("image", source),))

    @classmethod
    def text(cls, source: object) -> "Input":
        return cls((Part("text", source),))

    def only_part(self) -> Part:
        if len(self.parts) != 1:
            kinds = " and ".join(f'"{part.modality}"' for part in self.parts[:3])
            raise InputError(
                f"this item has {kinds}, but here one vector stands for one image or one text, as "
                "this model does not combine them; send each as an item of its own, or use "
                "google/embeddinggemma-2"
            )
        return self.parts[0]

    def has(self, modality: Modality) -> bool:
        return any(part.modality == modality for part in self.parts)

    @property
    def heaviest(self) -> Modality:
        return "video" if self.has("video") else "image" if self.has("image") else "text"

    def map(self, change: Callable[[Any], object]) -> "Input":
        return Input(tuple(Part(modality, change(source)) for modality, source in self.parts))

    @property
    def held_bytes(self) -> int:
        """An estimate of the memory that its parts take."""
        return sum(_held_bytes(part.source) for part in self.parts)


class FileContent(NamedTuple):
    """An image file that has been read, with its name for messages."""

    name: str
    content: bytes


def _held_bytes(source: object) -> int:
    if isinstance(source, Image.Image):
        return 4 * source.width * source.height
    source = source.content if isinstance(source, FileContent) else source
    return len(source) if isinstance(source, bytes | str) else getattr(source, "nbytes", 0)
