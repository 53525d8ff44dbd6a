"""A `.bin` file of PyTorch's, which only PyTorch reads safely."""

import io
import mmap
import zipfile
from functools import cached_property
from pathlib import Path

from vitpack.arrays.dtypes import HostArray
from vitpack.arrays.interop import Array, require_torch, to_numpy
from vitpack.checkpoint.files import damaged
from vitpack.checkpoint.held import HeldFile
from vitpack.errors import CheckpointError, first_line


class PickleFile(HeldFile):
    @property
    def names(self) -> list[str]:
        return list(self._content)

    def read(self, name: str) -> HostArray:
        self.require_unchanged()
        try:
            return to_numpy(self._content[name])
        except (KeyError, TypeError, RuntimeError) as error:
            raise damaged(self.path, f"reading {name}: {first_line(error)}") from error

    def row_reader(self, name: str) -> None:
        """PyTorch does not tell where in the file a tensor lies."""

    def release(self) -> None:
        vars(self).pop("_content", None)

    @cached_property
    def _content(self) -> dict[str, Array]:
        require_torch(f"reading {self.path}")
        import torch

        self.require_unchanged()
        try:
            if self.is_at_path():
                mappable = zipfile.is_zipfile(self.path)
                content = torch.load(self.path, "cpu", weights_only=True, mmap=mappable)
            else:  # PyTorch maps a file only by its name
                with mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ) as mapped:
                    content = torch.load(io.BytesIO(mapped), "cpu", weights_only=True)
        except Exception as error:  # unpickling can fail in any way
            if "zipfile format" in str(error) and _is_old_pickle(self.path):
                raise CheckpointError(
                    f"{self.path} is in the format from before PyTorch 1.6, which this PyTorch "
                    "cannot read safely; convert it to safetensors, or load it with PyTorch 2.13"
                ) from error
            problem = "it does not load as plain tensors, with weights_only"
            raise damaged(self.path, problem) from error
        if not isinstance(content, dict) or not all(
            isinstance(name, str) and torch.is_tensor(value) for name, value in content.items()
        ):
            raise damaged(self.path, "it is not a flat dictionary of tensors")
        return content


def _is_old_pickle(path: Path) -> bool:
    from torch.serialization import MAGIC_NUMBER

    with path.open("rb") as file:
        return MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)
