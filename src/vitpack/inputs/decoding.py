"""The one image decoder: from a file, bytes, a Pillow image or an array to upright RGB."""

import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitpack.errors import InputError, VitpackError
from vitpack.inputs.arrays import from_array
from vitpack.inputs.budget import Budget
from vitpack.inputs.colour import rescale_png_key, to_rgb
from vitpack.inputs.depth import tiff_tags
from vitpack.inputs.formats import identify
from vitpack.inputs.orientation import SIDEWAYS, UPRIGHT, ignore_broken_exif, read_orientation
from vitpack.inputs.profiles import Conversion
from vitpack.inputs.repairs import repaired, without_bad_metadata
from vitpack.interop import is_tensor
from vitpack.paths import for_system, local_path
from vitpack.spec import MAX_PIXELS, DecodeSettings, Size

ImageLike = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | NDArray[np.uint8]

PIXEL_BUDGET = Budget(MAX_PIXELS)  # for all images that this process is decoding at one time
# Pillow loads lazily and not thread-safely, and a user may pass one object twice.
_LOAD_LOCKS = [Budget(1) for _ in range(61)]
_UNLIMITED = DecodeSettings(max_pixels=sys.maxsize)
_UNSUPPORTED = re.compile(
    "unsupported|unimplemented|not (yet )?supported|cannot handle|no decoding plugin", re.I
)
_Result = TypeVar("_Result")


class TooManyPixels(InputError):
    pixels: int


class OpenImage:
    """An image whose header has been read."""

    def __init__(
        self, image: Image.Image, color_profiles: bool, repair: Callable[[], Image.Image] | None
    ) -> None:
        self.image, self._color_profiles, self._repair = image, color_profiles, repair
        self.orientation = self._with_repair(read_orientation)

    @property
    def size(self) -> Size:
        width, height = self.image.size[:: -1 if self.orientation in SIDEWAYS else 1]
        return Size(width=width, height=height)

    def decode(self, at_least: Size | None = None) -> Image.Image:
        """With `at_least`, a JPEG may come out smaller than `size`."""
        image, to_srgb = self.decode_unconverted(at_least)
        return to_srgb(image)

    def decode_unconverted(self, at_least: Size | None = None) -> tuple[Image.Image, Conversion]:
        """Leaves the conversion to sRGB to a caller who will first shrink the image."""
        self._with_repair(partial(self._load, at_least))
        image, to_srgb = to_rgb(self.image, self._color_profiles)
        turn = UPRIGHT.get(self.orientation)
        return image if turn is None else image.transpose(turn), to_srgb

    def _load(self, at_least: Size | None, image: Image.Image) -> None:
        # A HEIC's draft is its thumbnail, which need not show the same picture.
        if at_least is not None and image.format in ("JPEG", "MPO"):
            wanted = (at_least.width, at_least.height)
            image.draft(None, wanted[::-1] if self.orientation in SIDEWAYS else wanted)
        image.load()

    def _with_repair(self, step: Callable[[Image.Image], _Result]) -> _Result:
        try:
            return step(self.image)
        except Exception:
            if self._repair is not None:
                with suppress(Exception):  # the first error is the one that describes the file
                    self.image = self._repair()
                    return step(self.image)
            raise


@contextmanager
def open_image(source: object, settings: DecodeSettings) -> Iterator[OpenImage]:
    """Whatever goes wrong with the image, here or in the `with` block, is an InputError."""
    name = os.fsdecode(source) if isinstance(source, str | os.PathLike) else "the image"
    if len(name) > 300:
        name = f"{name[:300]}..."
    ignore_broken_exif()
    try:
        with ExitStack() as stack:
            yield _open(source, name, settings, stack)
    except VitpackError:
        raise
    except Exception as error:  # decoders meet damaged files with errors of every kind
        raise InputError(f"{name} {_fault(error)}") from error


def _fault(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):  # the TIFF, WebP and GIF readers check it
        return (
            f"is over Pillow's own limit of {2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6:.3g} "
            "megapixels; shrink it, or raise PIL.Image.MAX_IMAGE_PIXELS"
        )
    if isinstance(error, MemoryError):
        return "needs more memory than is free"
    if isinstance(error, OSError) and error.strerror:
        return f"cannot be read: {error.strerror}"
    detail = str(error).strip() or type(error).__name__
    # Pillow's readers look a file's compression and colour model up in tables.
    if isinstance(error.__cause__, KeyError) or _UNSUPPORTED.search(detail):
        return f"is a variant that is not supported ({detail}); convert it to JPEG or PNG"
    return f"is cut off or damaged: {detail}"


def snapshot(source: object) -> object:
    """A copy of a mutable image, for streams that reuse one buffer for every frame."""
    if isinstance(source, np.ndarray):
        return source.copy()
    if is_tensor(source):
        return source.clone()  # type: ignore[attr-defined]
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    with suppress(Exception):  # it fails again when decoded, where the error gets its index
        if isinstance(source, Image.Image):
            if source.format != "TIFF":
                return source.copy()
            with open_image(source, _UNLIMITED) as opened:  # a copy would lack the file's tags
                page = opened.image.copy()
            page.info = {"icc_profile": page.info.get("icc_profile")}  # it is upright already
            page.info["tiff_tags"] = dict(tiff_tags(source))
            return page
        if callable(read := getattr(source, "read", None)) and isinstance(content := read(), bytes):
            return content
    return source


def _open(source: object, name: str, settings: DecodeSettings, stack: ExitStack) -> OpenImage:
    claim = stack.enter_context(ExitStack())

    def admit(width: int, height: int) -> None:
        if not width or not height:
            raise InputError(f"{name} has no pixels")
        if width * height > settings.max_pixels:
            error = TooManyPixels(
                f"{name} has {width}x{height} pixels, over the limit of "
                f"{settings.max_pixels / 1e6:g} megapixels; shrink it or raise the limit"
            )
            error.pixels = width * height
            raise error
        claim.close()  # a thread that waited while it held a share could wait for ever
        claim.enter_context(PIXEL_BUDGET.claim(width * height))

    if isinstance(source, np.ndarray) or is_tensor(source):
        source = from_array(source)
    elif isinstance(source, Image.Image):
        stack.enter_context(_LOAD_LOCKS[id(source) % len(_LOAD_LOCKS)].claim(1))
    if isinstance(source, Image.Image):
        admit(*source.size)
        return OpenImage(source, settings.color_profiles, None)
    file = _as_file(source, name, settings, stack)

    def read(mend: Callable[[bytes], bytes] | None = None) -> Image.Image:
        file.seek(0)
        image = identify(io.BytesIO(mend(file.read())) if mend else file, name, admit)
        rescale_png_key(image)
        return image

    try:
        image = read()
    except VitpackError:
        raise
    except Exception as error:
        try:
            image = read(without_bad_metadata)
        except Exception:
            raise error from error.__cause__
    size = image.size
    admit(*size)

    def repair() -> Image.Image:
        if (mended := read(repaired)).size != size:
            raise ValueError("it has two sizes")
        return mended

    return OpenImage(image, settings.color_profiles, repair)


def _as_file(source: object, name: str, settings: DecodeSettings, stack: ExitStack) -> IO[bytes]:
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
        source = for_system(local_path(source))
        status = Path(source).stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{name} is not a regular file")
        file, size = stack.enter_context(Path(source).open("rb")), status.st_size  # noqa: SIM115
    else:
        raise InputError(
            "an image is a path, bytes, a Pillow image or a uint8 array or tensor, not "
            f"{type(source).__name__}; normalised tensors go in pixel_values="
        )
    settings.check_file_size(name, size)
    return file
