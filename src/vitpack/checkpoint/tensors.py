"""A checkpoint's tensors under their stored names, read one at a time."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash

from vitpack.arrays.dtypes import HostArray
from vitpack.arrays.interop import Array, is_tensor, to_numpy
from vitpack.checkpoint.files import Folder, Place, damaged, is_inner_path, read_json
from vitpack.checkpoint.mapping import SafetensorsFile, WeightFile
from vitpack.checkpoint.pickles import PickleFile
from vitpack.checkpoint.wrappers import without_wrappers
from vitpack.errors import CheckpointError
from vitpack.nn.builder import RowReader

Renaming = Callable[[Collection[str]], dict[str, str]]  # gives the stored name for each new one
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
OPEN_CLIP_FILES = (
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.safetensors",
    "open_clip_pytorch_model.bin",
)


class Tensors(Protocol):
    @property
    def names(self) -> Collection[str]: ...

    def read(self, name: str) -> HostArray: ...

    def row_reader(self, name: str) -> RowReader | None:
        """Where single rows can be read from a file."""

    def release(self, names: Iterable[str]) -> None:
        """Frees what can be freed, and raises if a file has changed under its arrays.

        These names are not read again.
        """


class FileTensors:
    """A shard is downloaded when one of its tensors is first read, and held from then on."""

    def __init__(self, place: Place, name: str, rename: Renaming) -> None:
        """`name` is that of the file, or of the index of its shards."""
        self._place, self._whole, self._rename = place, name, rename
        self._opened: dict[str, WeightFile] = {}
        is_index = name.endswith(".json")
        self._index = _read_index(place.files.require(place.folder + name)) if is_index else None

    @property
    def names(self) -> Collection[str]:
        return self._stored_names.keys()

    def hold(self, wanted: Callable[[str], bool]) -> None:
        """Opens the files of these tensors now. One that is at fault fails when it is read."""
        for name in filter(wanted, self.names):
            with suppress(CheckpointError):
                self._file_of(name)

    def read(self, name: str) -> HostArray:
        return self._file_of(name).read(self._stored_names[name])

    def row_reader(self, name: str) -> RowReader | None:
        return self._file_of(name).row_reader(self._stored_names[name])

    def sample(self, name: str) -> bytes:
        return _ends(self.read(name))

    def release(self, names: Iterable[str]) -> None:
        for file in list(self._opened.values()):
            file.require_unchanged()

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        return self._rename(self._open(self._whole).names if self._index is None else self._index)

    def _file_of(self, name: str) -> WeightFile:
        shard = self._whole if self._index is None else self._index[self._stored_names[name]]
        return self._open(shard)

    def _open(self, shard: str) -> WeightFile:
        if (file := self._opened.get(shard)) is None:
            path = self._place.files.require(self._place.folder + shard)
            kind = SafetensorsFile if path.suffix == ".safetensors" else PickleFile
            file = self._opened[shard] = kind(path)
        return file


def _read_index(path: Path) -> dict[str, str]:
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(map(is_inner_path, shards.values())):
        raise damaged(path, "it needs a weight_map that names files beside it")
    return shards


def _ends(array: HostArray) -> bytes:
    """Stores know a folder's weights by these bytes, so they must never change."""
    values = array.reshape(-1)
    return values[:64].tobytes() + values[-64:].tobytes()


def has_weights(place: Place, names: Iterable[str] = (*_WEIGHT_FILES, *_FP16_FILES)) -> bool:
    """Without downloading them."""
    return any(map(place.at_hand, names)) or any(
        place.files.may_have(place.folder + name) for name in names
    )


def find_weights(place: Place) -> str:
    files, folder = place
    full, fp16 = ([folder + name for name in names] for names in (_WEIGHT_FILES, _FP16_FILES))
    if not any(map(files.at_hand, full)) and any(map(files.at_hand, fp16)):
        # A commit must give the same vectors, whichever variant another program has cached.
        for name in full:
            if files.fetch_if_reachable(name):
                return name.removeprefix(folder)
        files.require_known(full)
    if found := files.first(full + fp16):
        return found[0].removeprefix(folder)
    raise CheckpointError(
        f"{files.name} has no weights in a layout that vitpack reads: it needs "
        f"{folder}model.safetensors or {folder}pytorch_model.bin, whole or sharded"
    )


def find_open_clip_weights(place: Place, is_wrapped: bool) -> str:
    # On the hub, the usual names are otherwise those of timm's copy of the image tower.
    files, folder = place
    names = OPEN_CLIP_FILES + (_WEIGHT_FILES if is_wrapped or isinstance(files, Folder) else ())
    if found := files.first([folder + name for name in names]):
        return found[0].removeprefix(folder)
    raise CheckpointError(
        f"{files.name} has no weights beside its open_clip config: it needs "
        f"{folder}open_clip_model.safetensors or {folder}open_clip_pytorch_model.bin"
    )


def digest_of(tensors: Tensors, names: Iterable[str], settings: object) -> str:
    """Of every value, for the few tensors that an adapter or a head has."""
    digest = xxhash.xxh3_64(repr(settings).encode())
    for name in sorted(names):
        digest.update(name.encode(errors="replace") + tensors.read(name).tobytes())
    return digest.hexdigest()


class MemoryTensors:
    """Copies of the wanted tensors of a stream, whose producer may reuse its buffers."""

    def __init__(self, weights: Iterable[tuple[str, Array]], wanted: Callable[[str], bool]) -> None:
        self._tensors: dict[str, HostArray] = {}
        for entry in weights:
            match entry:
                case (str(name), array) if is_tensor(array) or isinstance(array, np.ndarray):
                    if (name := without_wrappers(name)) in self._tensors:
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

    def row_reader(self, name: str) -> None:
        return None

    def sample(self, name: str) -> bytes:
        return self._samples[name]

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self._tensors.pop(name, None)
