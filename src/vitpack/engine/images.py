"""What a model's image side takes and gives, without running it."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from vitpack.checkpoint import Checkpoint
from vitpack.engine.config import EngineConfig
from vitpack.engine.once import Once
from vitpack.errors import InputError, VitpackError
from vitpack.families import preprocessing as settings
from vitpack.inputs.images import sizing, tiling
from vitpack.inputs.images.preparing import ImagePreparer
from vitpack.inputs.videos.clips import ClipPreparer
from vitpack.nn.stitching import stitched_rows
from vitpack.spec import (
    AreaBounds,
    Extent,
    Grid,
    Layout,
    MergePatches,
    PadToBudget,
    PatchBudget,
    Preprocessing,
    ProjectorSpec,
    Size,
    TokenBudget,
)

_PATCHES_IF_UNBOUNDED = 1024


class ImageSide:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        model = checkpoint.architecture.spec
        assert model.image is not None and model.preprocessing is not None
        self.spec = model.image
        own, doubt = checkpoint.preprocessing()
        if isinstance(usual := model.preprocessing.resize, AreaBounds) and (
            config.min_pixels or config.max_pixels
        ):
            own = replace(own, resize=own.resize or usual)  # the checkpoint may not resize at all
        self.preprocessing = _as_configured(own, config)
        self.projector = model.projector and _with_budget(model.projector, self.preprocessing)
        steps = self.projector.steps if self.projector else ()
        # The budget that the projector fills each image's rows up to, if it does.
        self.padded_patches = sum(step.patches for step in steps if isinstance(step, PadToBudget))
        table, grid = self.spec.positions, None
        if table and not table.any_grid:
            grid = Grid(table.side, table.side)
        if size := config.image_size:
            asked = sizing.grid_of(size, self.spec.patch_size)
            if not asked.area or self.features_of(Extent(asked)).area < 1:
                raise VitpackError(f"image_size {size} is too small for a single token")
            grid = grid and asked
        merge = math.prod(step.side for step in steps if isinstance(step, MergePatches))
        if isinstance(budget := model.preprocessing.resize, TokenBudget):
            merge = budget.unit // self.spec.patch_size
        self.prepare = ImagePreparer(
            self.preprocessing, self.spec.patch_size, grid, merge, config.decoding, doubt
        )
        self._clips = model.video and Once(
            lambda: ClipPreparer(checkpoint.video(), self.prepare, self.spec.frames_per_patch)
        )

    def clips(self) -> ClipPreparer:
        if not self._clips:
            raise InputError(
                "this model takes no video; Qwen's, SmolVLM2 and EmbeddingGemma 2 do. "
                "To search videos by their frames, use `vitpack embed --include video`"
            )
        return self._clips()

    def lowered(self, tiling: bool, max_pixels: int | None) -> ImagePreparer:
        """The preparer for a request that wants less than the model was loaded with."""
        rules = self.preprocessing if tiling else settings.untiled(self.preprocessing)
        if max_pixels is not None:
            if isinstance(own := rules.resize, AreaBounds) and max_pixels > own.most:
                raise InputError(f"max_pixels can only be lowered, from {own.most}")
            rules = settings.with_area_bounds(rules, None, max_pixels)
        return replace(self.prepare, preprocessing=rules)

    @cached_property
    def fixed_size(self) -> Size | None:
        return None if self.preprocessing.tiling else sizing.fixed_size(self.preprocessing)

    @cached_property
    def largest_size(self) -> Size:
        self.prepare.require_known()
        if not (sizes := self._large_sizes()):
            raise VitpackError("this checkpoint's processor does not bound the size of an image")
        if self.projector and self.projector.stitching and self.projector.stitching.most_tiles:
            # The most rows come from a map that just escapes being shrunk.
            sizes = [s for size in sizes for s in tiling.with_margins(size, self.spec.patch_size)]
        return max(sizes, key=self.feature_rows)

    @cached_property
    def most_patches(self) -> int:
        found = (self.prepare.extent(size).area for size in self._large_sizes())
        with suppress(InputError):  # each image will say what is wrong with the preprocessing
            return max(found, default=_PATCHES_IF_UNBOUNDED)
        return 1

    def _large_sizes(self) -> list[Size]:
        size, rule = sizing.largest_size(self.preprocessing), self.preprocessing.tiling
        if size is None:
            return []
        return tiling.large_sizes(rule, size) if rule else [size]

    def resized_size(self, size: Size) -> Size:
        return sizing.resized_size(size, self.preprocessing)

    def tower_rows(self, image: Extent) -> int:
        return image.area + image.tiles.count * self.spec.prefix

    def has_class_token(self, projector: ProjectorSpec | None) -> bool:
        return self.spec.class_token and bool(self._output(Grid(1, 1), projector).prefix)

    def features_of(self, image: Extent) -> Extent:
        """The default features' rows, in the image's shape where they still have it."""
        layout = self._output(image.grid, self.projector)
        grid = layout.grid if layout.rows == layout.grid.area else Grid(1, layout.rows)
        if self.projector and self.projector.stitching:
            rows = stitched_rows(self.projector.stitching, Extent(grid, image.tiles))
            return Extent(Grid(1, rows))
        return Extent(grid, image.tiles)

    def feature_rows(self, size: Size) -> int:
        return self.features_of(self.prepare.extent(size)).area

    def _output(self, grid: Grid, projector: ProjectorSpec | None) -> Layout:
        layout = Layout(grid, self.spec.prefix)
        if projector is None:
            return layout
        return projector.output(replace(layout, padding=int(self.padded_patches > 0)))


def _as_configured(preprocessing: Preprocessing, config: EngineConfig) -> Preprocessing:
    if config.image_size is not None:
        preprocessing = settings.at_size(preprocessing, config.image_size)
    if config.max_patches is not None:
        preprocessing = settings.with_patch_budget(preprocessing, config.max_patches)
    if config.max_image_tokens is not None:
        preprocessing = settings.with_token_budget(preprocessing, config.max_image_tokens)
    if config.min_pixels or config.max_pixels:
        preprocessing = settings.with_area_bounds(
            preprocessing, config.min_pixels, config.max_pixels
        )
    return preprocessing if config.tiling else settings.untiled(preprocessing)


def _with_budget(projector: ProjectorSpec, preprocessing: Preprocessing) -> ProjectorSpec:
    if not isinstance(resize := preprocessing.resize, PatchBudget):
        return projector
    steps = [PadToBudget(resize.patches) if s == PadToBudget() else s for s in projector.steps]
    return replace(projector, steps=tuple(steps))
