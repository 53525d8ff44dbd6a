"""A `.bin` file of PyTorch's, which only PyTorch reads safely."""

import zipfile
from pathlib import Path

import torch

from vitpack.checkpoint.files import damaged
from vitpack.dtypes import HostArray
from vitpack.errors import CheckpointError, first_line
from vitpack.interop import to_numpy


class PickleFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:  # unpickling can fail in any way
            if "zipfile format" in str(error) and _is_old_pickle(path):
                raise CheckpointError(
                    f"{path} is in the format from before PyTorch 1.6, which this PyTorch cannot "
                    "read safely; convert it to safetensors, or load it with PyTorch 2.13"
                ) from error
            raise damaged(path, "it does not load as plain tensors, with weights_only") from error
        if not isinstance(content, dict) or not all(
            isinstance(name, str) and torch.is_tensor(value) for name, value in content.items()
        ):
            raise damaged(path, "it is not a flat dictionary of tensors")
        self._content = content

    @property
    def names(self) -> list[str]:
        return list(self._content)

    def read(self, name: str) -> HostArray:
        try:
            return to_numpy(self._content[name])
        except (KeyError, TypeError, RuntimeError) as error:
            raise damaged(self._path, f"reading {name}: {first_line(error)}") from error


def _is_old_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)
