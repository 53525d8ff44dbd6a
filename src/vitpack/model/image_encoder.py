"""The image side of a model: one packed batch at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from vitpack.errors import InputError, VitpackError
from vitpack.families.preprocessing import at_size, read_preprocessing, with_patch_budget
from vitpack.inputs import sizing
from vitpack.inputs.decoding import DecodeSettings
from vitpack.inputs.images import ImagePreparer
from vitpack.model.context import Context
from vitpack.model.results import Vectors
from vitpack.nn.image_tower import ImageTower
from vitpack.nn.patches import Patches
from vitpack.nn.projector import Projector
from vitpack.nn.transformer import resolve_layers
from vitpack.spec import Grid, PatchBudget, Selection, Size

_SELECTIONS = get_args(Selection)


@dataclass(frozen=True)
class FeatureRequest:
    layers: tuple[int, ...]
    final_norm: bool
    project: bool
    select: str


class ImageEncoder:
    def __init__(
        self, context: Context, size: Size | None, max_patches: int | None, decoding: DecodeSettings
    ) -> None:
        model = context.checkpoint.architecture.spec
        assert model.image is not None and model.preprocessing is not None
        self.context = context
        self.spec = model.image
        self.projector_spec = model.projector
        self.depth = self.spec.transformer.depth
        pixels = read_preprocessing(model.preprocessing, context.checkpoint.processor_config())
        side = self.spec.table_side
        grid = Grid(side, side) if self.spec.positions == "fixed" else None
        if size is not None:
            if grid is None:
                raise VitpackError("image_size applies to fixed-size towers only; leave it out")
            pixels, grid = at_size(pixels, size), sizing.grid_of(size, self.spec.patch_size)
            if min(grid.rows, grid.columns) < self._reduction:
                raise VitpackError(f"image_size {size} is too small for a single token")
        if max_patches is not None:
            pixels = with_patch_budget(pixels, max_patches)
        merge = model.projector.merge or 1 if model.projector else 1
        self.prepare = ImagePreparer(pixels, self.spec.patch_size, grid, merge, decoding)

    @property
    def tower(self) -> ImageTower:
        pixels, blocks = self.prepare.pixels, self.context.blocks(self.depth)
        return self.context.part(
            "image", lambda build: ImageTower(build, self.spec, pixels, blocks), self.depth
        )

    @property
    def projector(self) -> Projector | None:
        if (spec := self.projector_spec) is None:
            return None
        width = self.spec.transformer.width
        return self.context.part("projector", lambda build: Projector(build, spec, width))

    @property
    def dim(self) -> int | None:
        def has_head() -> bool:
            return self.context.checkpoint.parameters("image").has("head.probe")

        if self.spec.pooling is None:
            return None
        if self.spec.optional_head and not self.context.once("has head", has_head):
            return None
        projected = self.spec.projection and self.context.output_width("image", "projection")
        return projected or self.spec.transformer.width

    @property
    def feature_width(self) -> int:
        spec = self.projector_spec
        projected = spec and self.context.output_width("projector", f"linears.{spec.linears - 1}")
        return projected or self.spec.transformer.width

    def require_pooling(self) -> int:
        if (dim := self.dim) is None:
            raise VitpackError(
                "this image tower has no pooled output that vitpack implements; for one vector an "
                'image, use image_features(images, select="mean")'
            )
        return dim

    def cost(self, image: Patches) -> int:
        return image.grid.area + self.spec.class_token

    def embed(self, images: Sequence[Patches]) -> Iterable[Vectors]:
        with self.context.computing():
            return self.context.ops.download(self.tower.pooled(images))

    def request(self, layers: object, select: str, final_norm: bool | None) -> FeatureRequest:
        """Checks the options of `image_features`, and fills in their defaults."""
        projector = self.projector_spec if layers is None else None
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
        request = FeatureRequest(
            resolve_layers(layers, self.depth),
            normed if final_norm is None else final_norm,
            projector is not None,
            select,
        )
        if select == "class" and not self._class_rows(request.project):
            raise InputError('these features have no class token; use select="mean"')
        return request

    def features(self, images: Sequence[Patches], request: FeatureRequest) -> list[Tensor]:
        padded_rows = self._padded_rows if request.project and request.select == "all" else 0
        for image in images:
            if 0 < padded_rows < image.grid.area:
                raise InputError(f"an image has more than {padded_rows} patches; raise max_patches")
        with self.context.computing():
            states, packing = self.tower.hidden_states(
                images, request.layers, request.final_norm, padding_token=padded_rows > 0
            )
            results = list(states.split(list(packing.lengths)))
            if request.project and (projector := self.projector) is not None:
                results = projector(results, [image.grid for image in images])
        if padded_rows:  # all of the reference's padding rows equal the one padding token's
            results = [
                torch.cat([rows[:-1], rows[-1:].expand(padded_rows - len(rows) + 1, -1)])
                for rows in results
            ]
        first_patch = self._class_rows(request.project)
        selected = [_select(rows, request.select, first_patch) for rows in results]
        return [rows.to(self.context.ops.dtype, copy=True) for rows in selected]

    def feature_grid(self, grid: Grid) -> Grid:
        """The default features' rows, in the image's shape where they still have it."""
        grid = Grid(grid.rows // self._reduction, grid.columns // self._reduction)
        dropped = self.projector_spec is not None and self.projector_spec.drop_first
        count = self._padded_rows or grid.area + self.spec.class_token - dropped
        return grid if count == grid.area else Grid(1, count)

    def _class_rows(self, projected: bool) -> int:
        dropped = projected and self.projector_spec is not None and self.projector_spec.drop_first
        return int(self.spec.class_token and not dropped)

    @property
    def _reduction(self) -> int:
        spec = self.projector_spec
        return 1 if spec is None else spec.average * (spec.merge or 1)

    @property
    def _padded_rows(self) -> int:
        resize, spec = self.prepare.pixels.resize, self.projector_spec
        return resize.patches if spec and spec.padded and isinstance(resize, PatchBudget) else 0


def _select(rows: Tensor, select: str, first_patch: int) -> Tensor:
    if select == "class":
        return rows[:1]
    if select == "mean":
        return rows[first_patch:].mean(0, keepdim=True)
    return rows[first_patch:] if select == "patches" else rows
