"""A checkpoint's tensors under their stored names, read one at a time."""

import warnings
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Protocol

import numpy as np

from vitpack.checkpoint.files import Files, damaged, is_inner_path, read_json
from vitpack.checkpoint.mapping import SafetensorsFile
from vitpack.dtypes import HostArray
from vitpack.errors import CheckpointError
from vitpack.interop import Array, is_tensor, require_torch, to_numpy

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


class Readable(Protocol):
    @property
    def names(self) -> Collection[str]: ...

    def read(self, name: str) -> HostArray: ...


class Tensors(Readable, Protocol):
    def release(self, names: Iterable[str]) -> None:
        """Frees what can be freed. These names are not read again."""


class FileTensors:
    """A shard is downloaded when one of its tensors is first read."""

    def __init__(self, files: Files, folder: str) -> None:
        self._files, self._folder = files, folder
        self._opened: dict[str, Readable] = {}
        name, path = _find_weights(files, folder)
        if name.endswith(".json"):
            shards = read_json(path).get("weight_map")
            if not isinstance(shards, dict) or not all(map(is_inner_path, shards.values())):
                raise damaged(path, "it needs a weight_map that names files beside it")
            self._shards: dict[str, str] = shards
        else:
            shard = name.removeprefix(folder)
            self._shards = dict.fromkeys(self._open(shard).names, shard)

    @property
    def names(self) -> Collection[str]:
        return self._shards.keys()

    def read(self, name: str) -> HostArray:
        return self._open(self._shards[name]).read(name)

    def sample(self, name: str) -> bytes:
        return _ends(self.read(name))

    def release(self, names: Iterable[str]) -> None:
        self._opened.clear()

    def _open(self, shard: str) -> Readable:
        if (file := self._opened.get(shard)) is None:
            file = self._opened[shard] = _open_file(self._files.require(self._folder + shard))
        return file


def _open_file(path: Path) -> Readable:
    if path.suffix == ".safetensors":
        return SafetensorsFile(path)
    require_torch(f"reading {path}")
    from vitpack.checkpoint.pickles import PickleFile

    return PickleFile(path)


def _ends(array: HostArray) -> bytes:
    """Stores know a folder's weights by these bytes, so they must never change."""
    values = array.reshape(-1)
    return values[:64].tobytes() + values[-64:].tobytes()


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

    def __init__(self, weights: Iterable[tuple[str, Array]], wanted: Callable[[str], bool]) -> None:
        self._tensors: dict[str, HostArray] = {}
        for entry in weights:
            match entry:
                case (str(name), array) if is_tensor(array) or isinstance(array, np.ndarray):
                    if name in self._tensors:
                        raise CheckpointError(f"the weight {name} was given twice")
                    if wanted(name):
                        self._tensors[name] = to_numpy(array).copy()
                case _:
                    raise CheckpointError(
                        "weights must be pairs of a name and a PyTorch tensor or NumPy array"
                    )
        self.names = frozenset(self._tensors)
        self._samples = {name: _ends(array) for name, array in self._tensors.items()}

    def read(self, name: str) -> HostArray:
        return self._tensors[name]

    def sample(self, name: str) -> bytes:
        return self._samples[name]

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self._tensors.pop(name, None)
