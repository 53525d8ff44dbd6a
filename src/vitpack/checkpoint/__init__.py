"""Finds a checkpoint, and streams its weights to the towers that are used."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from vitpack.arrays.interop import Array
from vitpack.checkpoint.files import Files, Folder, damaged, is_inner_path, read_json
from vitpack.checkpoint.hub import HubRepository
from vitpack.checkpoint.layouts import MODULES, OPEN_CLIP_CONFIG, choose_config, encoder_folder
from vitpack.checkpoint.parameters import RenamedParameters, belongs_to
from vitpack.checkpoint.quantized import ExpandedTensors
from vitpack.checkpoint.tensors import FileTensors, MemoryTensors, Tensors
from vitpack.errors import CheckpointError
from vitpack.families import foreign_layout, open_clip, read_architecture
from vitpack.families.base import Config
from vitpack.nn.projector import last_linear
from vitpack.spec import AttentionPooling, ImageTowerSpec, Projection, TextTowerSpec
from vitpack.system.paths import with_slashes

_OTHER_LAYOUTS = {
    "model_index.json": "this is a diffusers pipeline; choose an encoder with subfolder=, "
    "such as 'text_encoder' or 'image_encoder'",
    "params.json": foreign_layout("Mistral's native"),
}


class Checkpoint:
    def __init__(self, config: Config, files: Files | None = None, folder: str = "") -> None:
        self.config = config
        self.architecture = read_architecture(config)
        self.files = files
        self.folder = folder  # within `files`: empty, or ending in a slash

    @classmethod
    def open(
        cls, model: str | os.PathLike[str], revision: str | None, subfolder: str | None
    ) -> "Checkpoint":
        files, folder = _open_files(model, revision), _as_prefix(subfolder)
        found = files.first([f"{folder}config.json", folder + MODULES, folder + OPEN_CLIP_CONFIG])
        if found and found[0] == folder + MODULES:
            folder += _as_prefix(encoder_folder(found[1]))
            found = files.first([f"{folder}config.json"])
        if found:
            checkpoint = cls(choose_config(files, folder, *found), files, folder)
            if isinstance(files, Folder):  # the files of a commit on the hub never change
                checkpoint._hold_weights()
            return checkpoint
        if other := files.first([folder + name for name in _OTHER_LAYOUTS]):
            raise CheckpointError(f"{files.name}: {_OTHER_LAYOUTS[other[0].removeprefix(folder)]}")
        raise CheckpointError(files.lacks(f"{folder}config.json"))

    @classmethod
    def from_weights(
        cls, config: Config, weights: Iterable[tuple[str, Array]] | Mapping[str, Array]
    ) -> "Checkpoint":
        if not isinstance(config, Mapping):
            raise CheckpointError("the config must be a dictionary, as from config.to_dict()")
        checkpoint = cls(config)
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        checkpoint._stored = MemoryTensors(pairs, checkpoint._is_wanted)
        return checkpoint

    def image_tower(self) -> ImageTowerSpec:
        """The spec, with what only the weights tell: which heads the tower has, and how wide."""
        spec = self.architecture.spec.image
        assert spec is not None
        optional = isinstance(spec.pooling, AttentionPooling) and spec.pooling.optional
        if optional and not self.parameters("image").has("head.probe"):
            return replace(spec, pooling=None)
        return replace(spec, projection=self._projection(spec.projection, "image"))

    def text_tower(self) -> TextTowerSpec:
        spec = self.architecture.spec.text
        assert spec is not None
        return replace(spec, projection=self._projection(spec.projection, "text"))

    def projector_width(self) -> int:
        spec, parameters = self.architecture.spec.projector, self.parameters("projector")
        assert spec is not None
        names = [f"{last_linear(steps).name}.weight" for steps in (spec.steps, *spec.branches)]
        return sum(len(parameters.take(name, None, None)) for name in names)

    def has_stray_projection(self) -> bool:
        """Whether it holds a CLIP projection that its class has no place for."""
        spec = self.architecture.spec
        towers = {"image": spec.image, "text": spec.text} if spec.family == "CLIP" else {}
        plain = [name for name, tower in towers.items() if tower and tower.projection is None]
        return any(self.parameters(name).has("projection.weight") for name in plain)

    def use_stray_projection(self) -> None:
        """Lets the weights decide, as they do where the config names no class."""
        if self.has_stray_projection():
            self.architecture = read_architecture({**self.config, "architectures": None})

    def parameters(self, part: str) -> RenamedParameters:
        return RenamedParameters(self._tensors, self.architecture.names[part], part)

    def processor_config(self) -> Config:
        """The image processor's settings; empty where the checkpoint has none."""
        if self.architecture.processor is not None or self.files is None:
            return self.architecture.processor or {}
        siblings = ("feature_extractor", "image_processor")
        folders = [self.folder, *(f for s in siblings for f in self._beside("image_encoder", s))]
        combined = f"{self.folder}processor_config.json"
        if settings := self._image_settings_at_hand(combined):
            return settings
        found = self.files.first([f"{f}preprocessor_config.json" for f in folders], [combined])
        return self._image_settings_at_hand(combined) or (read_json(found[1]) if found else {})

    def tokenizer_folders(self) -> list[str]:
        return [*self._beside("text_encoder", "tokenizer"), self.folder]

    def revision(self) -> str:
        """The hub's commit; for a folder, a digest of the config and a sample of every tensor."""
        if self.files is not None and self.files.revision:
            return self.files.revision
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True, default=str).encode())
        for name in sorted(filter(self._is_wanted, self._stored.names)):
            digest.update(self._stored.sample(name))
        return f"sample-{digest.hexdigest()[:32]}"

    def _projection(self, spec: Projection | None, part: str) -> Projection | None:
        if spec is None:
            return None
        parameters = self.parameters(part)
        if spec.optional and not parameters.has("projection.weight"):
            return None
        return Projection(spec.bias, width=len(parameters.take("projection.weight", None, None)))

    def _is_wanted(self, stored_name: str) -> bool:
        return any(belongs_to(names, stored_name) for names in self.architecture.names.values())

    def _hold_weights(self) -> None:
        """A tower that is first used later must not come from files that were saved since."""
        with suppress(CheckpointError):  # a model that only counts tokens needs no weights
            assert isinstance(self._stored, FileTensors)
            self._stored.hold(self._is_wanted)

    @cached_property
    def _stored(self) -> FileTensors | MemoryTensors:
        assert self.files is not None  # `from_weights` sets this attribute itself
        return FileTensors(self.files, self.folder, open_clip.describes(self.config))

    @cached_property
    def _tensors(self) -> Tensors:
        quantization = self.config.get("quantization_config")
        return ExpandedTensors(self._stored, quantization) if quantization else self._stored

    def _image_settings_at_hand(self, name: str) -> Config | None:
        path = self.files.at_hand(name) if self.files else None
        if path is None:
            return None
        settings = read_json(path).get("image_processor")
        if not isinstance(settings, dict | None):
            raise damaged(path, "its image_processor is not a JSON object")
        return settings

    def _beside(self, encoder: str, sibling: str) -> list[str]:
        """In a diffusers pipeline, `text_encoder_2/` has `tokenizer_2/` beside it."""
        match = re.fullmatch(rf"(.*/)?{encoder}(_\d+)?/", self.folder)
        return [f"{match[1] or ''}{sibling}{match[2] or ''}/"] if match else []


def _open_files(model: str | os.PathLike[str], revision: str | None) -> Files:
    if isinstance(model, str):
        model = re.sub("^(hf-hub|local-dir):", "", model)  # as open_clip spells the two
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise CheckpointError(f"a model is a hub name or a folder, not {model!r}")
    # pathlib raises on an unknown user, and on a name that is too long.
    path = os.path.expanduser(model)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return Folder(Path(path))
    if os.path.exists(path):  # noqa: PTH110
        raise CheckpointError(f"{model} is a file; give the folder that holds its config.json")
    if not isinstance(model, str):
        raise CheckpointError(f"there is no folder {path}")
    return HubRepository(model, revision)


def _as_prefix(subfolder: str | os.PathLike[str] | None) -> str:
    """In the one spelling under which the hub's cache, and a store, know it."""
    name = Path(subfolder).as_posix() if isinstance(subfolder, os.PathLike) else subfolder or ""
    if not isinstance(name, str) or not is_inner_path(name := with_slashes(name).lstrip("/")):
        raise CheckpointError(f"subfolder must be a path within the checkpoint, not {subfolder!r}")
    return "".join(f"{part}/" for part in PurePosixPath(name).parts)
