"""A `.bin` file, as `torch.save` writes it: a pickle, and the storages that it names."""

import io
import math
import struct
import zipfile
from collections.abc import Iterator
from typing import Any

from vitpack.arrays.dtypes import named
from vitpack.checkpoint.mapping import Span, WeightFile
from vitpack.checkpoint.unpickling import Forbidden, Tensor, Unpickler
from vitpack.errors import CheckpointError

_OLD_SIGNATURE = 0x1950A86A20F9469CFC6C  # of the format before PyTorch 1.6
_LONGEST_PICKLE = 64 << 20
_DEEPEST = 4  # dictionaries within dictionaries


class PickleFile(WeightFile):
    """A tensor in an inner dictionary is named by all its keys, joined by dots."""

    def _read_header(self) -> list[str]:
        self._storages: dict[str, range] = {}  # each one's bytes in the file
        try:
            content = self._read_zip() if self.read_at(0, 2) == b"PK" else self._read_old()
        except Forbidden as error:
            raise CheckpointError(
                f"{self.path} names {str(error)!r:.200}, which is no tensor or plain container and "
                "could run code; if you trust it, load it in PyTorch and save the weights alone"
            ) from None
        self._tensors = dict(_named_tensors(content, set(), _DEEPEST))
        if not self._tensors:
            raise CheckpointError(f"{self.path} holds no dictionary of tensors; save a state_dict")
        return list(self._tensors)

    def _read_zip(self) -> Any:
        with open(self.descriptor, "rb", closefd=False) as file, zipfile.ZipFile(file) as archive:
            entries = {each.filename.partition("/")[2]: each for each in archive.infolist()}

        def bytes_of(name: str) -> range:
            entry = entries[name]
            if entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it was compressed after PyTorch saved it")
            lengths = self.read_at(entry.header_offset + 26, 4).ljust(4)  # of the name and extras
            begin = entry.header_offset + 30 + sum(struct.unpack("<HH", lengths))
            return range(begin, begin + entry.file_size)

        def content_of(name: str) -> bytes:
            return self.read_at(bytes_of(name).start, min(entries[name].file_size, _LONGEST_PICKLE))

        if "byteorder" in entries and content_of("byteorder") != b"little":
            raise ValueError("its numbers are not little-endian")
        unpickler = Unpickler()
        content = unpickler.load(io.BytesIO(content_of("data.pkl")))
        self._storages = {key: bytes_of(f"data/{key}") for key in unpickler.storages}
        return content

    def _read_old(self) -> Any:
        """Five pickles, and then each storage after its count of elements."""
        file, unpickler = io.BytesIO(self.read_at(0, min(self.size, _LONGEST_PICKLE))), Unpickler()
        if unpickler.load(file) != _OLD_SIGNATURE:
            raise ValueError("torch.save did not write it")
        _, system, content, keys = (unpickler.load(file) for _ in range(4))
        if not system["little_endian"]:
            raise ValueError("its numbers are not little-endian")
        end = file.tell()
        for key in keys:
            storage = unpickler.storages[key if isinstance(key, str) else ""]
            size = int.from_bytes(self.read_at(end, 8), "little") * named(storage.dtype).itemsize
            self._storages[key] = range(end + 8, end := end + 8 + size)
        if end != self.size:
            raise ValueError(f"the file has {self.size} bytes, not {end}")
        return content

    def _span(self, name: str) -> Span:
        tensor = self._tensors[name]
        dtype, shape, whole = (
            named(tensor.dtype),
            [*tensor.shape],
            self._storages[tensor.storage.key],
        )
        strides = [stride * dtype.itemsize for stride in tensor.strides]
        begin, size = (
            whole.start + tensor.offset * dtype.itemsize,
            math.prod(shape) * dtype.itemsize,
        )
        end = begin + dtype.itemsize + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
        if size and (end > min(whole.stop, self.size) or size > len(whole)):
            raise ValueError("it is larger than its storage")
        by_rows = all(
            count == 1 or strides[axis] == math.prod(shape[axis + 1 :]) * dtype.itemsize
            for axis, count in enumerate(shape)
        )
        return Span(dtype, shape, begin, end, None if by_rows else strides)


def _named_tensors(content: object, seen: set[int], depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, dict) and depth and id(content) not in seen:
        seen.add(id(content))
        for key, value in content.items():
            if isinstance(value, Tensor):
                yield key, value
            for name, tensor in _named_tensors(value, seen, depth - 1):
                yield f"{key}.{name}", tensor
