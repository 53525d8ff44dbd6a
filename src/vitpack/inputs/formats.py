"""Recognises an image file by its content."""

from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import IO, Any

from PIL import Image, ImageFile

from vitpack.errors import InputError
from vitpack.installation import distribution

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

_PILLOW_SUFFIXES = (
    "jpg jpeg jpe jfif jif pjpeg pjp mpo png apng webp gif tif tiff bmp dib avif avifs "
    "jp2 j2k j2c jpc jpf jpx psd pbm pgm ppm pnm pfm qoi tga pcx dcx ico cur icns dds sgi ras"
)
# The suffixes that each optional module adds.
_OPTIONAL_SUFFIXES = {
    "pillow_heif": "heic heif heics heifs hif",
    "pillow_jxl": "jxl",
    "rawpy": "3fr arw cr2 cr3 crw dcr dng erf fff iiq kdc mef mos mrw nef nrw orf pef raf rw2 rwl "
    "sr2 srf srw",
}
_EXTRAS = {"pillow_jxl": "jxl", "rawpy": "raw"}
_UNREAD_SUFFIXES = (
    "svg svgz eps ai wmf emf exr hdr jxr wdp hdp bpg flif xcf kra ora psb dcm dicom fits fit fts "
    "pam pict pct ktx ktx2 x3f gpr jls xpm xbm wbmp"
)


@cache
def image_suffixes() -> frozenset[str]:
    """Of the formats that this installation reads: in lower case, without the dot."""
    optional = [suffixes for module, suffixes in _OPTIONAL_SUFFIXES.items() if find_spec(module)]
    return frozenset(" ".join([_PILLOW_SUFFIXES, *optional]).split())


def cure_for(suffix: str) -> str | None:
    """What to do about images that this installation cannot read. None for any other suffix."""
    for module, suffixes in _OPTIONAL_SUFFIXES.items():
        if suffix in suffixes.split() and suffix not in image_suffixes():
            return _install(module)
    return "convert them to JPEG or PNG" if suffix in _UNREAD_SUFFIXES.split() else None


@cache
def _install(module: str) -> str:
    if module in _EXTRAS:
        return f"pip install '{distribution()[0]}[{_EXTRAS[module]}]'"
    return "pip install pillow-heif"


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
