"""What a model's image side takes and gives, without running it."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

from vitpack.checkpoint import Checkpoint
from vitpack.engine.tasks import ImageFeatures, resolve_layers
from vitpack.errors import InputError, VitpackError
from vitpack.families import preprocessing as settings
from vitpack.inputs import sizing, tiling
from vitpack.inputs.images import ImagePreparer
from vitpack.nn.stitching import stitched_rows
from vitpack.spec import (
    AreaBounds,
    DecodeSettings,
    Extent,
    Grid,
    Layout,
    MergePatches,
    PadToBudget,
    PatchBudget,
    Preprocessing,
    ProjectorSpec,
    Selection,
    Size,
)

_SELECTIONS = get_args(Selection)
_PATCHES_IF_UNBOUNDED = 1024


@dataclass(frozen=True)
class SizeOptions:
    """The keywords of `load` that change the size at which a tower sees an image."""

    image_size: Size | None = None
    max_patches: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    tiling: bool = True

    def applied_to(self, preprocessing: Preprocessing) -> Preprocessing:
        if self.image_size is not None:
            preprocessing = settings.at_size(preprocessing, self.image_size)
        if self.max_patches is not None:
            preprocessing = settings.with_patch_budget(preprocessing, self.max_patches)
        if self.min_pixels or isinstance(preprocessing.resize, AreaBounds):
            bounds = self.min_pixels, self.max_pixels
            preprocessing = settings.with_area_bounds(preprocessing, *bounds)
        return preprocessing if self.tiling else settings.untiled(preprocessing)


class ImageSide:
    def __init__(
        self, checkpoint: Checkpoint, sizes: SizeOptions, decoding: DecodeSettings
    ) -> None:
        model = checkpoint.architecture.spec
        assert model.image is not None and model.preprocessing is not None
        self.spec, self.decoding = model.image, decoding
        own = settings.read_preprocessing(model.preprocessing, checkpoint.processor_config())
        if isinstance(usual := model.preprocessing.resize, AreaBounds) and (
            sizes.min_pixels or sizes.max_pixels
        ):
            own = replace(own, resize=own.resize or usual)  # the checkpoint may not resize at all
        self.preprocessing = sizes.applied_to(own)
        self.projector = model.projector and _with_budget(model.projector, self.preprocessing)
        table, grid = self.spec.positions, None
        if table and not table.any_grid:
            grid = Grid(table.side, table.side)
        if size := sizes.image_size:
            asked = sizing.grid_of(size, self.spec.patch_size)
            if not asked.area or self.features_of(Extent(asked)).area < 1:
                raise VitpackError(f"image_size {size} is too small for a single token")
            grid = grid and asked
        steps = self.projector.steps if self.projector else ()
        merge = math.prod(step.side for step in steps if isinstance(step, MergePatches))
        self.prepare = ImagePreparer(
            self.preprocessing, self.spec.patch_size, grid, merge, decoding
        )

    @property
    def fixed_size(self) -> Size | None:
        return None if self.preprocessing.tiling else sizing.fixed_size(self.preprocessing)

    @cached_property
    def largest_size(self) -> Size:
        if not (sizes := self._large_sizes()):
            raise VitpackError("this checkpoint's processor does not bound the size of an image")
        if self.projector and self.projector.stitching and self.projector.stitching.most_tiles:
            # The most rows come from a map that just escapes being shrunk.
            sizes = [s for size in sizes for s in tiling.with_margins(size, self.spec.patch_size)]
        return max(sizes, key=self._feature_rows)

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

    @property
    def most_feature_rows(self) -> int:
        return self._feature_rows(self.largest_size)

    def tower_rows(self, image: Extent) -> int:
        return image.area + image.tiles.count * self.spec.prefix

    @property
    def padded_patches(self) -> int:
        """The budget that the projector fills each image's rows up to, if it does."""
        steps = self.projector.steps if self.projector else ()
        return sum(step.patches for step in steps if isinstance(step, PadToBudget))

    def features(
        self, layers: object = None, select: str = "all", final_norm: bool | None = None
    ) -> ImageFeatures:
        """Checks the options of `image_features`, and fills in their defaults."""
        projector = self.projector if layers is None else None
        if projector is not None:
            layers, normed = projector.layers, projector.final_norm
        elif layers is None:
            layers, normed = [-1], self.spec.final_norm == "tokens"
        else:
            normed = False
        if final_norm and self.spec.final_norm is None:
            raise InputError("this tower has no final norm; leave final_norm out")
        if select not in _SELECTIONS:
            raise InputError(f"select must be one of {', '.join(_SELECTIONS)}, not {select!r}")
        wanted = resolve_layers(layers, self.spec.transformer.depth)
        if select == "class" and not self._output(Grid(1, 1), projector).prefix:
            raise InputError('these features have no class token; use select="mean"')
        normed = normed if final_norm is None else final_norm
        return ImageFeatures(wanted, normed, projector is not None, select)

    def features_of(self, image: Extent) -> Extent:
        """The default features' rows, in the image's shape where they still have it."""
        layout = self._output(image.grid, self.projector)
        grid = layout.grid if layout.rows == layout.grid.area else Grid(1, layout.rows)
        if self.projector and self.projector.stitching:
            rows = stitched_rows(self.projector.stitching, Extent(grid, image.tiles))
            return Extent(Grid(1, rows))
        return Extent(grid, image.tiles)

    def _feature_rows(self, size: Size) -> int:
        return self.features_of(self.prepare.extent(size)).area

    def _output(self, grid: Grid, projector: ProjectorSpec | None) -> Layout:
        layout = Layout(grid, self.spec.prefix)
        if projector is None:
            return layout
        return projector.output(replace(layout, padding=int(self.padded_patches > 0)))


def _with_budget(projector: ProjectorSpec, preprocessing: Preprocessing) -> ProjectorSpec:
    if not isinstance(resize := preprocessing.resize, PatchBudget):
        return projector
    steps = [PadToBudget(resize.patches) if s == PadToBudget() else s for s in projector.steps]
    return replace(projector, steps=tuple(steps))
