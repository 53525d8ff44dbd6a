"""Recognises an image file by its content."""

from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import IO, Any

from PIL import Image, ImageFile

from vitpack.errors import InputError

# None of these runs an outside program, as Pillow's EPS reader does.
_PLUGINS = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "WEBP": "WebP",
    "GIF": "Gif",
    "TIFF": "Tiff",
    "BMP": "Bmp",
    "AVIF": "Avif",
}
FORMATS = "JPEG, PNG, WebP, GIF, TIFF, BMP, AVIF or HEIC"


@cache
def _pillow_reader(kind: str) -> tuple[Callable[..., ImageFile.ImageFile], Any]:
    import_module(f"PIL.{_PLUGINS[kind]}ImagePlugin")
    return Image.OPEN[kind]


def _readers(start: bytes) -> Iterator[Callable[..., ImageFile.ImageFile]]:
    for kind in _PLUGINS:
        reader, accepts = _pillow_reader(kind)
        if accepts(start) is True:
            yield reader
    if start[4:8] == b"ftyp" and import_module("pillow_heif").is_supported(start):
        yield import_module("pillow_heif").HeifImageFile


def looks_like_image(start: bytes) -> bool:
    """Judges by a file's first 32 bytes."""
    return next(_readers(start), None) is not None


def identify(file: IO[bytes], name: str) -> ImageFile.ImageFile:
    # Not Image.open: its pixel limit and list of formats are global settings of the application.
    failure: Exception = InputError(f"{name} is not an image: expected {FORMATS}")
    for reader in _readers(file.read(32)):
        file.seek(0)
        try:
            return reader(file, "")
        except Exception as error:  # AVIF and HEIC can begin alike
            failure = error
    raise failure
