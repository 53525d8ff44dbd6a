"""A checkpoint's tensors under their stored names, read one at a time."""

import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vitpack.checkpoint.files import Files, damaged, is_inner_path, read_json
from vitpack.errors import CheckpointError

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_FP16_FILES = (
    "model.fp16.safetensors",
    "model.safetensors.index.fp16.json",
    "model.safetensors.fp16.index.json",
    "pytorch_model.fp16.bin",
    "pytorch_model.bin.index.fp16.json",
)


class Tensors(Protocol):
    @property
    def names(self) -> Collection[str]: ...

    def read(self, name: str) -> Tensor: ...

    def release(self, names: Iterable[str]) -> None:
        """Frees what can be freed. These names are not read again."""


class FileTensors:
    """A shard is downloaded when one of its tensors is first read."""

    def __init__(self, files: Files, folder: str) -> None:
        self._files, self._folder = files, folder
        self._pickles: dict[Path, dict[str, Tensor]] = {}
        name, path = _find_weights(files, folder)
        if name.endswith(".json"):
            shards = read_json(path).get("weight_map")
            if not isinstance(shards, dict) or not all(map(is_inner_path, shards.values())):
                raise damaged(path, "it needs a weight_map that names files beside it")
            self._shards: dict[str, str] = shards
        else:
            self._shards = dict.fromkeys(self._list(path), name.removeprefix(folder))

    @property
    def names(self) -> Collection[str]:
        return self._shards.keys()

    def read(self, name: str) -> Tensor:
        path = self._files.require(self._folder + self._shards[name])
        try:
            if path.suffix != ".safetensors":
                return self._unpickle(path)[name].detach()
            # Mapped anew each time, so that a tensor's pages are given back along with it.
            with safe_open(path, "pt") as file:
                tensor: Tensor = file.get_tensor(name)
                return tensor
        except (SafetensorError, OSError, KeyError) as error:
            raise damaged(path, f"reading {name}: {error}") from error

    def release(self, names: Iterable[str]) -> None:
        self._pickles.clear()

    def _list(self, path: Path) -> list[str]:
        if path.suffix != ".safetensors":
            return list(self._unpickle(path))
        try:
            with safe_open(path, "pt") as file:
                return list(file.keys())
        except (SafetensorError, OSError) as error:
            raise damaged(path, str(error)) from error

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        if (content := self._pickles.get(path)) is not None:
            return content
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
        self._pickles[path] = content
        return content


def _is_old_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)


def _find_weights(files: Files, folder: str) -> tuple[str, Path]:
    full, fp16 = ([folder + name for name in names] for names in (_WEIGHT_FILES, _FP16_FILES))
    if not any(map(files.at_hand, full)) and any(map(files.at_hand, fp16)):
        # A commit must give the same vectors, whichever variant another program has cached.
        for name in full:
            if path := files.fetch_if_reachable(name):
                return name, path
        if not files.reachable:
            warnings.warn(
                f"only the fp16 weights of {files.name} are cached, and the hub does not answer; "
                "if it has full ones, results will change slightly once they can be downloaded",
                stacklevel=1,
            )
    if found := files.first(full + fp16):
        return found
    raise CheckpointError(
        f"{files.name} has no weights in a layout that vitpack reads: it needs "
        f"{folder}model.safetensors or {folder}pytorch_model.bin, whole or sharded"
    )


class MemoryTensors:
    """Copies of the wanted tensors of a stream, whose producer may reuse its buffers."""

    def __init__(
        self, weights: Iterable[tuple[str, Tensor]], wanted: Callable[[str], bool]
    ) -> None:
        self._tensors: dict[str, Tensor] = {}
        for entry in weights:
            match entry:
                case (str(name), Tensor() as tensor):
                    if name in self._tensors:
                        raise CheckpointError(f"the weight {name} was given twice")
                    if wanted(name):
                        self._tensors[name] = tensor.detach().to("cpu", copy=True)
                case _:
                    raise CheckpointError("weights must be pairs of a name and a PyTorch tensor")
        self.names = frozenset(self._tensors)

    def read(self, name: str) -> Tensor:
        return self._tensors[name]

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self._tensors.pop(name, None)
