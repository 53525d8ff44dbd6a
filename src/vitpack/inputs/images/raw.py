"""Camera raw files. Many are TIFFs in which Pillow would find only a thumbnail."""

import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import IO, Any

from PIL import ExifTags, Image, ImageFile

SIGNATURE = re.compile(
    rb"II\*\0.{4}(CR\x02|IIII)|.{4}ftypcrx |FUJIFILMCCD-RAW|IIR[OS]\x08|MMOR\0|IIU\0|\0MRM"
    rb"|II.{4}HEAPCCDR",
    re.DOTALL,
)
_SENSOR_DATA = (32803, 34892)  # photometric interpretations: a colour filter array, linear raw
_MAKERS_COMPRESSIONS = (32767, 32769, 32770, 32772, 34713, 65000, 65535)
_MOST_DIRECTORIES = 8


def is_raw_tiff(file: IO[bytes]) -> bool:
    tag = ExifTags.Base
    with suppress(Exception):  # the TIFF reader will say what is wrong
        return any(
            tag.DNGVersion in tags
            or tags.get(tag.PhotometricInterpretation) in _SENSOR_DATA
            or (tag.Make in tags and tags.get(tag.Compression) in _MAKERS_COMPRESSIONS)
            for tags in _directories(file)
        )
    return False


def _directories(file: IO[bytes]) -> Iterator[Any]:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    file.seek(0)
    header = file.read(8)
    places = [ImageFileDirectory_v2(header).next]
    for _ in range(_MOST_DIRECTORIES):
        if not places:
            return
        tags = ImageFileDirectory_v2(header)
        file.seek(places.pop(0))
        tags.load(file)
        yield tags
        below = tags.get(ExifTags.Base.SubIFDs, ())
        places += filter(None, [*(below if isinstance(below, tuple) else [below]), tags.next])


class RawImageFile(ImageFile.ImageFile):
    """Developed by LibRaw: upright, in sRGB, with the camera's white balance."""

    format = "RAW"

    def _open(self) -> None:
        self._raw = import_module("rawpy").RawPy()
        self._raw.open_buffer(self.fp)
        sizes = self._raw.sizes
        sideways = sizes.flip & 4
        self._size = (sizes.height, sizes.width) if sideways else (sizes.width, sizes.height)
        self._mode = "RGB"

    def load(self) -> Any:
        if self._raw is not None:
            with self._raw as raw:
                self._raw = None
                pixels = raw.postprocess(use_camera_wb=True, gamma=(2.4, 12.92))
            developed = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            self.im, self._size, self._mode = developed.im, developed.size, developed.mode
        return Image.Image.load(self)
