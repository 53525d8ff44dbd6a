"""Photoshop files, whose channels beyond the colours are mostly saved selections."""

import struct
from itertools import accumulate
from typing import IO

import numpy as np
from PIL import PsdImagePlugin

_VERSION_INFO = 1057  # the resource that says whether the merged picture was saved


class PsdImageFile(PsdImagePlugin.PsdImageFile):
    """Pillow takes any fourth channel for alpha, and misplaces packed rows if it skips one."""

    def _open(self) -> None:
        super()._open()
        if any(kind == _VERSION_INFO and data[4:5] == b"\0" for kind, _, data in self.resources):
            raise OSError("a PSD saved without Maximize Compatibility is not supported")
        file = self.fp
        assert file is not None
        file.seek(12)
        channels = int.from_bytes(file.read(2))
        file.seek(26)
        _, _, layers = (_pass_section(file) for _ in range(3))
        # A negative count of layers says that the first extra channel is the transparency.
        transparent = int.from_bytes(layers[4:], signed=True) < 0 and any(layers[:4])
        bands = [tile.args for tile in self.tile]
        if self.mode in ("RGB", "RGBA"):
            self._mode = "RGBA" if transparent and channels > 3 else "RGB"
            bands = list(self.mode)
        if int.from_bytes(file.read(2)):  # packed: the length of each row of each channel is first
            rows = (np.frombuffer(file.read(2 * self.height), ">u2") for _ in range(channels))
            lengths = [int(row.sum()) for row in rows]
        else:
            lengths = [self.width * self.height] * channels
        starts = accumulate(lengths, initial=file.tell())
        self.tile = [
            self.tile[0]._replace(offset=start, args=band)
            for band, start in zip(bands, starts, strict=False)
        ]


def _pass_section(file: IO[bytes]) -> bytes:
    """Gives the section's first six bytes."""
    (length,) = struct.unpack(">I", file.read(4))
    start = file.read(min(length, 6))
    file.seek(length - len(start), 1)
    return start
