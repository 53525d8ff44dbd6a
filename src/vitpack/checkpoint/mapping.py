"""A safetensors file as NumPy views. The library's own reader copies, and fails on fp8."""

import json
import math
import mmap
import os
from pathlib import Path
from typing import IO, Any

import numpy as np

from vitpack.checkpoint.files import damaged
from vitpack.dtypes import HostArray, named
from vitpack.tensor_files import SAFETENSORS_DTYPES

_LONGEST_HEADER = 100_000_000  # the format's own limit
_MALFORMED = (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError)


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._version: tuple[int, ...] = ()
        try:
            with path.open("rb") as file:
                self._read_header(file)
        except _MALFORMED as error:
            raise damaged(path, str(error)) from error

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    def read(self, name: str) -> HostArray:
        """Each array has a mapping of its own, so that its pages are given back along with it."""
        try:
            with self._path.open("rb") as file:
                self._read_header(file)
                entry = self._entries[name]
                dtype, shape = named(SAFETENSORS_DTYPES[entry["dtype"]]), entry["shape"]
                begin, end = (self._start + offset for offset in entry["data_offsets"])
                if end - begin != math.prod(shape) * dtype.itemsize:
                    raise ValueError("its size does not fit its shape")
                if begin == end:
                    return np.empty(shape, dtype)
                page = begin - begin % mmap.ALLOCATIONGRANULARITY
                mapped = mmap.mmap(file.fileno(), end - page, access=mmap.ACCESS_COPY, offset=page)
                return np.ndarray(shape, dtype, mapped, begin - page)
        except _MALFORMED as error:
            raise damaged(self._path, f"reading {name}: {error}") from error

    def _read_header(self, file: IO[bytes]) -> None:
        """Again only if the file has been replaced."""
        status = os.fstat(file.fileno())
        if (version := (status.st_ino, status.st_size, status.st_mtime_ns)) == self._version:
            return
        length = int.from_bytes(file.read(8), "little")
        if length > min(_LONGEST_HEADER, status.st_size - 8):
            raise ValueError("it has no safetensors header")
        entries = json.loads(file.read(length))
        entries.pop("__metadata__", None)
        covered = 0
        for begin, end in sorted(entry["data_offsets"] for entry in entries.values()):
            if begin != covered or end < begin:
                raise ValueError("its tensors overlap or leave gaps")
            covered = end
        if 8 + length + covered != status.st_size:
            raise ValueError(f"it has {status.st_size} bytes, not {8 + length + covered}")
        self._entries: dict[str, Any] = entries
        self._start, self._version = 8 + length, version
