"""The one image decoder: from a file, bytes, a Pillow image or an array to upright RGB."""

import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitpack.errors import InputError, VitpackError
from vitpack.inputs.budget import Budget
from vitpack.inputs.colour import rescale_png_key, to_rgb
from vitpack.inputs.formats import identify
from vitpack.inputs.orientation import SIDEWAYS, UPRIGHT, ignore_broken_exif, read_orientation
from vitpack.spec import MAX_PIXELS, DecodeSettings, Size

ImageLike = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | NDArray[np.uint8]

PIXEL_BUDGET = Budget(MAX_PIXELS)  # for all images that this process is decoding at one time
# Pillow loads lazily and not thread-safely, and a user may pass one object twice.
_LOAD_LOCKS = [Budget(1) for _ in range(61)]


_UNLIMITED = DecodeSettings(max_pixels=sys.maxsize)


@dataclass(frozen=True)
class OpenImage:
    """An image whose header has been read."""

    image: Image.Image
    orientation: int

    @property
    def size(self) -> Size:
        width, height = self.image.size[:: -1 if self.orientation in SIDEWAYS else 1]
        return Size(width=width, height=height)

    def decode(self, at_least: Size | None = None) -> Image.Image:
        """With `at_least`, a JPEG may come out smaller than `size`."""
        # A HEIC's draft is its thumbnail, which need not show the same picture.
        if at_least is not None and self.image.format in ("JPEG", "MPO"):
            wanted = (at_least.width, at_least.height)
            self.image.draft(None, wanted[::-1] if self.orientation in SIDEWAYS else wanted)
        self.image.load()
        image = to_rgb(self.image)
        return image.transpose(UPRIGHT[self.orientation]) if self.orientation in UPRIGHT else image


@contextmanager
def open_image(source: object, settings: DecodeSettings) -> Iterator[OpenImage]:
    """Whatever goes wrong with the image, here or in the `with` block, is an InputError."""
    name = os.fsdecode(source) if isinstance(source, str | os.PathLike) else "the image"
    if len(name) > 300:
        name = f"{name[:300]}..."
    ignore_broken_exif()
    try:
        with ExitStack() as stack:
            image = _open(source, name, settings, stack)
            if not image.width or not image.height:
                raise InputError(f"{name} has no pixels")
            if image.width * image.height > settings.max_pixels:
                raise InputError(
                    f"{name} has {image.width}x{image.height} pixels, over the limit of "
                    f"{settings.max_pixels / 1e6:g} megapixels; shrink it or raise the limit"
                )
            stack.enter_context(PIXEL_BUDGET.claim(image.width * image.height))
            yield OpenImage(image, read_orientation(image))
    except VitpackError:
        raise
    except Image.DecompressionBombError as error:  # the TIFF, WebP and GIF readers check it too
        raise InputError(
            f"{name} is over Pillow's own limit of {2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6:.3g} "
            "megapixels; shrink it, or raise PIL.Image.MAX_IMAGE_PIXELS"
        ) from error
    except Exception as error:  # decoders meet damaged files with errors of every kind
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{name} cannot be read: {error.strerror}") from error
        raise InputError(
            f"{name} is cut off or damaged: {str(error).strip() or type(error).__name__}"
        ) from error


def snapshot(source: object) -> object:
    """A copy of a mutable image, for streams that reuse one buffer for every frame."""
    if isinstance(source, np.ndarray):
        return source.copy()
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    with suppress(Exception):  # it fails again when decoded, where the error gets its index
        if isinstance(source, Image.Image):
            if source.format != "TIFF":
                return source.copy()
            with open_image(source, _UNLIMITED) as opened:  # a copy would lack the file's tags
                page = opened.decode().copy()
            page.info.clear()
            return page
        if callable(read := getattr(source, "read", None)) and isinstance(content := read(), bytes):
            return content
    return source


def _open(source: object, name: str, settings: DecodeSettings, stack: ExitStack) -> Image.Image:
    if isinstance(source, Image.Image):
        stack.enter_context(_LOAD_LOCKS[id(source) % len(_LOAD_LOCKS)].claim(1))
        return source
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if callable(read := getattr(source, "read", None)):
        source = None if isinstance(source, io.TextIOBase) else read()
        if not isinstance(source, bytes):
            raise InputError("an image file must be opened in binary mode, as 'rb'")
    file: IO[bytes]
    if isinstance(source, bytes | bytearray | memoryview):
        file, size = io.BytesIO(source), len(source)
    elif isinstance(source, str | os.PathLike):
        if name.startswith(("http://", "https://", "data:")):
            raise InputError(f"{name[:80]} is a URL; fetch it, and pass its bytes")
        status = Path(source).stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{name} is not a regular file")
        file, size = stack.enter_context(Path(source).open("rb")), status.st_size  # noqa: SIM115
    else:
        raise InputError(
            "an image is a path, bytes, a Pillow image or a uint8 NumPy array, not "
            f"{type(source).__name__}; normalised tensors go in pixel_values="
        )
    settings.check_file_size(name, size)
    image = identify(file, name)
    rescale_png_key(image)
    return image


def _from_array(array: NDArray[Any]) -> Image.Image:
    channels = array.shape[2] if array.ndim == 3 else 1
    if array.dtype != np.uint8 or array.ndim not in (2, 3) or channels not in (1, 3, 4):
        raise InputError(
            f"an array must be uint8 [height, width, 3], not {array.dtype} {list(array.shape)}; "
            "normalised tensors go in pixel_values="
        )
    return Image.fromarray(array.reshape(array.shape[:2]) if channels == 1 else array)
