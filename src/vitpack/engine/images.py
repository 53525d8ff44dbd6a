"""What a model's image side takes and gives, without running it."""

import math
from dataclasses import replace
from typing import get_args

from vitpack.checkpoint import Checkpoint
from vitpack.engine.tasks import ImageFeatures, resolve_layers
from vitpack.errors import InputError, VitpackError
from vitpack.families.preprocessing import at_size, read_preprocessing, with_patch_budget
from vitpack.inputs import sizing
from vitpack.inputs.images import ImagePreparer
from vitpack.spec import (
    DecodeSettings,
    Grid,
    Layout,
    LearnedPositions,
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


class ImageSide:
    def __init__(
        self,
        checkpoint: Checkpoint,
        size: Size | None,
        max_patches: int | None,
        decoding: DecodeSettings,
    ) -> None:
        model = checkpoint.architecture.spec
        assert model.image is not None and model.preprocessing is not None
        self.spec = model.image
        preprocessing = read_preprocessing(model.preprocessing, checkpoint.processor_config())
        positions, grid = self.spec.positions, None
        if isinstance(positions, LearnedPositions) and not positions.any_grid:
            grid = Grid(positions.side, positions.side)
        if size is not None:
            if grid is None:
                raise VitpackError("image_size applies to fixed-size towers only; leave it out")
            preprocessing = at_size(preprocessing, size)
            grid = sizing.grid_of(size, self.spec.patch_size)
        if max_patches is not None:
            preprocessing = with_patch_budget(preprocessing, max_patches)
        self.preprocessing, self.decoding = preprocessing, decoding
        self.projector = model.projector and _with_budget(model.projector, preprocessing)
        if size and grid and (not grid.area or self.feature_grid(grid).area < 1):
            raise VitpackError(f"image_size {size} is too small for a single token")
        steps = self.projector.steps if self.projector else ()
        merge = math.prod(step.side for step in steps if isinstance(step, MergePatches))
        self.prepare = ImagePreparer(preprocessing, self.spec.patch_size, grid, merge, decoding)

    @property
    def fixed_size(self) -> Size | None:
        return sizing.fixed_size(self.preprocessing)

    @property
    def largest_size(self) -> Size:
        if (size := sizing.largest_size(self.preprocessing)) is None:
            raise VitpackError("this checkpoint's processor does not bound the size of an image")
        return size

    @property
    def most_patches(self) -> int:
        if (size := sizing.largest_size(self.preprocessing)) is None:
            return _PATCHES_IF_UNBOUNDED
        return max(1, sizing.grid_of(size, self.spec.patch_size).area)

    @property
    def most_feature_rows(self) -> int:
        return self.feature_grid(self.prepare.measure(self.largest_size)).area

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

    def feature_grid(self, grid: Grid) -> Grid:
        """The default features' rows, in the image's shape where they still have it."""
        layout = self._output(grid, self.projector)
        return layout.grid if layout.rows == layout.grid.area else Grid(1, layout.rows)

    def _output(self, grid: Grid, projector: ProjectorSpec | None) -> Layout:
        layout = Layout(grid, int(self.spec.class_token))
        if projector is None:
            return layout
        return projector.output(replace(layout, padding=int(self.padded_patches > 0)))


def _with_budget(projector: ProjectorSpec, preprocessing: Preprocessing) -> ProjectorSpec:
    if not isinstance(resize := preprocessing.resize, PatchBudget):
        return projector
    steps = [PadToBudget(resize.patches) if s == PadToBudget() else s for s in projector.steps]
    return replace(projector, steps=tuple(steps))
