"""The engine that computes in this process. Each tower is read when it is first used."""

import threading
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any, TypeVar

from vitpack.backends.base import Backend
from vitpack.checkpoint import Checkpoint
from vitpack.engine.info import ModelInfo
from vitpack.engine.interface import Done, Engine, Entry
from vitpack.engine.once import Once
from vitpack.engine.tasks import (
    EmbedImages,
    EmbedTexts,
    ImageFeatures,
    ImageTask,
    Item,
    Task,
    TextStates,
    TokenRows,
)
from vitpack.errors import InputError, VitpackError
from vitpack.inputs.batching import batches
from vitpack.interop import Array
from vitpack.nn.builder import Builder
from vitpack.nn.image_tower import ImageTower
from vitpack.nn.patches import Patches
from vitpack.nn.projector import Projector
from vitpack.nn.text_tower import TextTower, Tokens
from vitpack.nn.transformer import split_rows
from vitpack.spec import Extent, Layout

Part = TypeVar("Part")


class LocalEngine(Engine):
    def __init__(
        self, info: ModelInfo, checkpoint: Checkpoint, ops: Backend[Any], builder: type[Builder]
    ) -> None:
        self.info, self.ops, self.runs_ahead = info, ops, ops.runs_ahead
        self._checkpoint, self._builder, self._reading = checkpoint, builder, threading.Lock()
        self.image_tower, self.text_tower = Once(self._read_images), Once(self._read_texts)
        self.projector = Once(self._read_projector)

    @property
    def token_budget(self) -> int:
        return self.ops.token_budget

    def read_weights(self) -> None:
        with self.ops.computing():  # it may hold a lock, which `run` too takes before a tower's
            if self.info.has_images:
                self.image_tower()
                if self.info.spec.projector:
                    self.projector()
            if self.info.has_texts:
                self.text_tower()

    def prepare(self, task: Task, source: Any) -> Item:
        if isinstance(task, TokenRows):
            return Item(source, len(source), len(source))
        if isinstance(task, ImageTask):
            side = self.info.images
            plain = isinstance(task, EmbedImages) and task.ignore_profiles
            prepare = side.prepare.without_profiles() if plain else side.prepare
            patches = source if isinstance(source, Patches) else prepare(source)
            rows = side.tower_rows(patches.extent)
            return Item(patches, rows, rows)
        text, own = self.info.texts(source, pooled_only=isinstance(task, EmbedTexts))
        return Item(text, len(text.ids), own)

    def run(self, task: Task, items: list[Item]) -> Iterable[Any]:
        """When the device runs out of memory, the batch is halved until it fits."""
        results, done = [], 0
        budget = usual = self.ops.token_budget
        while done < len(items):
            batch = next(batches(items[done:], lambda item: item.cost, budget))
            try:
                with self.ops.computing():
                    results.append(self._compute(task, [item.value for item in batch]))
                done += len(batch)
            except self.ops.out_of_memory:
                tokens = sum(item.cost for item in batch)
                if len(batch) == 1:
                    raise VitpackError(
                        f"{self.info.device} has no memory for one input of {tokens} tokens; free "
                        "some, or use a narrower precision or smaller images"
                    ) from None
                budget = tokens // 2
                # Later calls come down a step at a time, as the shortage may be a passing one.
                self.ops.token_budget = max(budget, usual // 2)
        return chain.from_iterable(results)

    def _finish(self, task: Task, batch: list[Entry], results: Iterable[Any], skip: bool) -> Done:
        with self.ops.computing():  # features are checked on their device
            return super()._finish(task, batch, results, skip)

    def _compute(self, task: Task, values: list[Any]) -> Iterable[Any]:
        match task:
            case EmbedImages():
                return self.ops.download(self.image_tower().pooled(values))
            case EmbedTexts():
                return self.ops.download(self.text_tower().pooled(values))
            case ImageFeatures():
                return self._image_features(task, values)
            case TextStates():
                return self._text_states(task, values)
            case TokenRows():
                lookup = self.text_tower().token_rows
                return [self._feature(lookup(self.ops.indices(ids))) for ids in values]

    def _image_features(self, task: ImageFeatures, images: list[Patches]) -> list[Array]:
        tiles, side = (tile for image in images for tile in image.split()), self.info.images
        parts = batches(tiles, lambda tile: side.tower_rows(tile.extent), self.ops.token_budget)
        found = chain.from_iterable(self._tile_features(task, part) for part in parts)
        features = []
        for image in images:
            own, layouts = zip(*islice(found, image.tiles.count), strict=True)
            rows = own[0] if len(own) == 1 else self.ops.concatenate(own)
            if task.select == "mean":
                rows = rows.mean(0)[None]
            elif task.project and task.select == "all" and (stitch := self.projector().stitch):
                rows = stitch(rows, Extent(layouts[0].grid, image.tiles))
            features.append(self._feature(rows))
        return features

    def _tile_features(
        self, task: ImageFeatures, tiles: list[Patches]
    ) -> list[tuple[Array, Layout]]:
        budget = self.info.images.padded_patches if task.project and task.select == "all" else 0
        if any(0 < budget < tile.grid.area for tile in tiles):
            raise InputError(f"an image has more than {budget} patches; raise max_patches")
        tower = self.image_tower()
        layouts = tower.layouts(tiles, padding=int(budget > 0))
        x = tower.hidden_states(tiles, layouts, task.layers, task.final_norm)
        if task.project:
            x, layouts = self.projector()(x, layouts)
        each = zip(split_rows(x, [layout.rows for layout in layouts]), layouts, strict=True)
        return [(_select(rows, layout, task.select), layout) for rows, layout in each]

    def _text_states(self, task: TextStates, texts: list[Tokens]) -> list[tuple[Array, Array]]:
        tower, depth = self.text_tower(), self.info.texts.spec.transformer.depth
        whole = self._blocks(depth) == depth
        states, pooled = tower.hidden_states(texts, task.layers, task.final_norm, pool=whole)
        hidden = split_rows(self._feature(states), [len(text.ids) for text in texts])
        vectors = [None] * len(texts) if pooled is None else self._feature(pooled)
        each = zip(texts, hidden, vectors, strict=True)
        return [(rows, vector if text.can_pool else None) for text, rows, vector in each]

    def _feature(self, rows: Array) -> Array:
        return self.ops.cast(rows, self.info.feature_dtype)

    def _blocks(self, depth: int) -> int:
        wanted = self.info.options.get("num_layers")
        return depth if wanted is None else min(depth, wanted)

    def _read_images(self) -> ImageTower:
        preprocessing, spec = self.info.images.preprocessing, self.info.image_tower()
        depth = spec.transformer.depth
        blocks = self._blocks(depth)
        return self._read("image", lambda b: ImageTower(b, spec, preprocessing, blocks), depth)

    def _read_texts(self) -> TextTower:
        depth, spec = self.info.texts.spec.transformer.depth, self.info.text_tower()
        return self._read("text", lambda build: TextTower(build, spec, self._blocks(depth)), depth)

    def _read_projector(self) -> Projector:
        spec, width = self.info.images.projector, self.info.images.spec.transformer.width
        assert spec is not None
        return self._read("projector", lambda build: Projector(build, spec, width))

    def _read(self, name: str, make: Callable[[Builder], Part], depth: int = 0) -> Part:
        with self._reading, self.ops.computing():
            parameters = self._checkpoint.parameters(name)
            part = make(self._builder(parameters, self.ops))
            parameters.finish(unread_blocks=range(self._blocks(depth), depth))
        return part


def _select(rows: Array, layout: Layout, select: str) -> Array:
    if select == "class":
        return rows[:1]
    return rows if select == "all" else rows[layout.prefix :]
