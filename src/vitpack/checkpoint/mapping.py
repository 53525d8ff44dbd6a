"""A safetensors file as NumPy views. The library's own reader copies, and fails on fp8."""

import json
import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vitpack.arrays.dtypes import HostArray, named
from vitpack.arrays.tensor_files import SAFETENSORS_DTYPES
from vitpack.checkpoint.files import damaged
from vitpack.checkpoint.held import HeldFile
from vitpack.nn.builder import RowReader

_LONGEST_HEADER = 100_000_000  # the format's own limit
_MALFORMED = (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError)


class SafetensorsFile(HeldFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._reading("its header"):
            self._start, self._entries = self._read_header()
        self.names = list(self._entries)

    def read(self, name: str) -> HostArray:
        """Each array has a mapping of its own, so that its pages are given back along with it."""
        with self._reading(name):
            dtype, shape, begin, end = self._place(name)
            if begin == end:
                return np.empty(shape, dtype)
            page = begin - begin % mmap.ALLOCATIONGRANULARITY
            mapped = mmap.mmap(self.descriptor, end - page, access=mmap.ACCESS_COPY, offset=page)
            return np.ndarray(shape, dtype, mapped, begin - page)

    def row_reader(self, name: str) -> RowReader:
        """For a table that is kept: touching a mapping of a file that has shrunk is fatal."""
        return partial(self._read_rows, name)

    def release(self) -> None:
        """Only the arrays hold memory."""

    def _read_rows(self, name: str, indices: HostArray) -> HostArray:
        distinct, places = np.unique(indices, return_inverse=True)
        with self._reading(name):
            dtype, shape, begin, _ = self._place(name)
            size = shape[-1] * dtype.itemsize
            rows = [self.read_at(begin + at * size, size) for at in distinct.tolist()]
            return np.frombuffer(b"".join(rows), dtype).reshape(len(rows), shape[-1])[places]

    @contextmanager
    def _reading(self, subject: str) -> Iterator[None]:
        try:
            yield
        except _MALFORMED as error:
            raise damaged(self.path, f"reading {subject}: {error}") from error
        finally:
            self.require_unchanged()

    def _place(self, name: str) -> tuple[np.dtype[Any], list[int], int, int]:
        entry = self._entries[name]
        dtype, shape = named(SAFETENSORS_DTYPES[entry["dtype"]]), entry["shape"]
        begin, end = (self._start + offset for offset in entry["data_offsets"])
        if end - begin != math.prod(shape) * dtype.itemsize:
            raise ValueError("its size does not fit its shape")
        return dtype, shape, begin, end

    def _read_header(self) -> tuple[int, dict[str, Any]]:
        """Where the tensors start, and their entries."""
        length = int.from_bytes(self.read_at(0, 8), "little")
        if length > min(_LONGEST_HEADER, self.size - 8):
            raise ValueError("it has no safetensors header")
        entries = json.loads(self.read_at(8, length))
        entries.pop("__metadata__", None)
        covered = 0
        for begin, end in sorted(entry["data_offsets"] for entry in entries.values()):
            if begin != covered or end < begin:
                raise ValueError("its tensors overlap or leave gaps")
            covered = end
        if 8 + length + covered != self.size:
            raise ValueError(f"the file has {self.size} bytes, not {8 + length + covered}")
        return 8 + length, entries
