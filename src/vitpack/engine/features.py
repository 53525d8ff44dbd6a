"""The tasks that give hidden states, for VLMs and diffusion models."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Self, get_args

from vitpack.arguments import as_list, is_integer
from vitpack.arrays.interop import Array
from vitpack.engine.info import ModelInfo
from vitpack.engine.prompts import clip_layout
from vitpack.engine.tasks import Prepared, Task, prepare_image, require_finite
from vitpack.engine.towers import Towers
from vitpack.errors import InputError
from vitpack.inputs.batching import batches
from vitpack.inputs.images.decoding import Fits
from vitpack.inputs.parts import Input, Modality
from vitpack.nn.patches import Patches
from vitpack.nn.transformer import split_rows
from vitpack.spec import Extent, Layout, Selection

_SELECTIONS = get_args(Selection)


@dataclass(frozen=True)
class ImageFeatures(Task):
    layers: tuple[int, ...]
    final_norm: bool
    project: bool
    select: str
    # What one request may lower, and a video's rate. They change only how inputs are prepared.
    tiling: bool = True
    max_pixels: int | None = None
    fps: float | None = None

    @property
    def for_batching(self) -> Task:
        return ImageFeatures(self.layers, self.final_norm, self.project, self.select)

    def require(self, info: ModelInfo, modality: Modality) -> None:
        info.images.lowered(self.tiling, self.max_pixels)
        if modality == "video":
            info.images.clips()

    @classmethod
    def of(
        cls,
        info: ModelInfo,
        layers: object = None,
        select: str = "all",
        final_norm: bool | None = None,
    ) -> Self:
        """Checks the options of `image_features`, and fills in their defaults."""
        spec, projector = info.images.spec, info.images.projector if layers is None else None
        if projector is not None:
            layers, normed = projector.layers, projector.final_norm
        elif layers is None:
            layers, normed = [-1], spec.final_norm == "tokens"
        else:
            normed = False
        if final_norm and spec.final_norm is None:
            raise InputError("this tower has no final norm; leave final_norm out")
        if select not in _SELECTIONS:
            raise InputError(f"select must be one of {', '.join(_SELECTIONS)}, not {select!r}")
        wanted = resolve_layers(layers, spec.transformer.depth)
        if select == "class" and not info.images.has_class_token(projector):
            raise InputError('these features have no class token; use select="mean"')
        normed = normed if final_norm is None else final_norm
        return cls(wanted, normed, projector is not None, select)

    def prepare(self, info: ModelInfo, given: Input, fits: Fits | None = None) -> Prepared:
        modality, source = given.only_part()
        if modality != "video":
            lowered = info.images.lowered(self.tiling, self.max_pixels)
            return prepare_image(info, source, fits, lowered)
        patches, sampling = info.images.clips()(source, self.fps, fits)
        clip = clip_layout(info, patches.extent, sampling)
        return replace(prepare_image(info, patches, None), modality="video", clip=clip)

    def compute(self, towers: Towers, batch: list[Prepared]) -> list[Array]:
        images: list[Patches] = [item.value for item in batch]
        tiles, side = (tile for image in images for tile in image.split()), towers.info.images
        parts = batches(tiles, lambda tile: side.tower_rows(tile.extent), towers.ops.token_budget)
        found = chain.from_iterable(self._of_tiles(towers, part) for part in parts)
        features = []
        for image in images:
            own, layouts = zip(*islice(found, image.tiles.count), strict=True)
            rows = own[0] if len(own) == 1 else towers.ops.concatenate(own)
            if self.select == "mean":
                rows = rows.mean(0)[None]
            elif self.project and self.select == "all" and (stitch := towers.projector().stitch):
                rows = stitch(rows, Extent(layouts[0].grid, image.tiles))
            features.append(towers.as_features(rows))
        return features

    def finish(self, info: ModelInfo, results: list[Any], indices: Sequence[int]) -> list[Any]:
        require_finite(results, indices)
        return results

    def _of_tiles(self, towers: Towers, tiles: list[Patches]) -> list[tuple[Array, Layout]]:
        budget = towers.info.images.padded_patches if self.project and self.select == "all" else 0
        if any(0 < budget < tile.grid.area for tile in tiles):
            raise InputError(f"an image has more than {budget} patches; raise max_patches")
        layouts = towers.image().layouts(tiles, padding=int(budget > 0))
        x = towers.image().hidden_states(tiles, layouts, self.layers, self.final_norm)
        if self.project:
            x, layouts = towers.projector()(x, layouts)
        each = zip(split_rows(x, [layout.rows for layout in layouts]), layouts, strict=True)
        return [(self._selected(rows, layout), layout) for rows, layout in each]

    def _selected(self, rows: Array, layout: Layout) -> Array:
        if self.select == "class":
            return rows[:1]
        return rows if self.select == "all" else rows[layout.prefix :]


@dataclass(frozen=True)
class TextStates(Task):
    """Each result is a text's hidden states, and its pooled vector or None."""

    layers: tuple[int, ...]
    final_norm: bool
    prompt: str = ""

    def prepare(self, info: ModelInfo, given: Input, fits: Fits | None = None) -> Prepared:
        text, own = info.texts(given.only_part().source, pooled_only=False, prompt=self.prompt)
        return Prepared("text", text, len(text.ids), own)

    def compute(self, towers: Towers, batch: list[Prepared]) -> list[tuple[Array, Array]]:
        texts, depth = [item.value for item in batch], towers.info.texts.spec.transformer.depth
        whole = towers.loaded_blocks(depth) == depth
        states, pooled = towers.text().hidden_states(texts, self.layers, self.final_norm, whole)
        hidden = split_rows(towers.as_features(states), [len(text.ids) for text in texts])
        vectors = [None] * len(texts) if pooled is None else towers.as_features(pooled)
        each = zip(texts, hidden, vectors, strict=True)
        return [(rows, vector if text.can_pool else None) for text, rows, vector in each]


@dataclass(frozen=True)
class TokenRows(Task):
    """Each text is a list of ids, and its result their rows of the token table."""

    def prepare(self, info: ModelInfo, given: Input, fits: Fits | None = None) -> Prepared:
        ids = given.only_part().source
        return Prepared("text", ids, len(ids), len(ids))

    def compute(self, towers: Towers, batch: list[Prepared]) -> list[Array]:
        lookup = towers.text().token_rows
        return [towers.as_features(lookup(item.value)) for item in batch]


def resolve_layers(layers: object, depth: int) -> tuple[int, ...]:
    """Turns a user's `layers` into indices of hidden states, of which there are depth + 1."""
    if isinstance(layers, str) and layers == "all":
        return tuple(range(depth + 1))
    listed = as_list(layers)
    if isinstance(layers, Set) or not listed or not all(map(is_integer, listed)):
        raise InputError(f"layers must be 'all' or a list of whole numbers, not {layers!r}")
    for layer in listed:
        if not -depth - 1 <= layer <= depth:
            raise InputError(
                f"layer {layer} is out of range: this tower's layers are {-depth - 1} to {depth}"
            )
    return tuple(int(layer) % (depth + 1) for layer in listed)
