"""A model's weights on a back end. Each tower is read when it is first used."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from vitpack.arrays.interop import Array
from vitpack.backends.base import Backend
from vitpack.checkpoint import Checkpoint
from vitpack.engine.info import ModelInfo
from vitpack.engine.once import Once
from vitpack.nn.builder import Builder
from vitpack.nn.image_tower import ImageTower
from vitpack.nn.projector import Projector
from vitpack.nn.text_tower import TextTower

Module = TypeVar("Module")


class Towers:
    def __init__(
        self, info: ModelInfo, checkpoint: Checkpoint, ops: Backend[Any], builder: type[Builder]
    ) -> None:
        self.info, self.ops = info, ops
        self._checkpoint, self._builder, self._reading = checkpoint, builder, threading.Lock()
        self.image, self.text = Once(self._read_images), Once(self._read_texts)
        self.projector = Once(self._read_projector)

    def read_weights(self) -> None:
        with self.ops.computing():  # it may hold a lock, which a batch too takes before a tower's
            if self.info.has_images:
                self.image()
                if self.info.spec.projector:
                    self.projector()
            if self.info.has_texts:
                self.text()

    def as_features(self, rows: Array) -> Array:
        return self.ops.cast(rows, self.info.feature_dtype)

    def loaded_blocks(self, depth: int) -> int:
        wanted = self.info.config.num_layers
        return depth if wanted is None else min(depth, wanted)

    def _read_images(self) -> ImageTower:
        preprocessing, spec = self.info.images.preprocessing, self.info.image_tower()
        depth = spec.transformer.depth
        blocks = self.loaded_blocks(depth)
        return self._read("image", lambda b: ImageTower(b, spec, preprocessing, blocks), depth)

    def _read_texts(self) -> TextTower:
        depth, spec = self.info.texts.spec.transformer.depth, self.info.text_tower()
        return self._read("text", lambda b: TextTower(b, spec, self.loaded_blocks(depth)), depth)

    def _read_projector(self) -> Projector:
        spec, width = self.info.images.projector, self.info.images.spec.transformer.width
        assert spec is not None
        return self._read("projector", lambda build: Projector(build, spec, width))

    def _read(self, name: str, make: Callable[[Builder], Module], depth: int = 0) -> Module:
        with self._reading, self.ops.computing():
            parameters = self._checkpoint.parameters(name)
            module = make(self._builder(parameters, self.ops))
            parameters.finish(unread_blocks=range(self.loaded_blocks(depth), depth))
        return module
