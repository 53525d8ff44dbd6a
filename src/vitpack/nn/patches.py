"""From patches of pixels to the first block's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from vitpack.backends.base import Rotary
from vitpack.nn.builder import Builder
from vitpack.spec import Grid, ImageTowerSpec, Packing, Preprocessing

CACHED_GRIDS = 64


@dataclass(frozen=True)
class Patches:
    """One image: a row for each patch, ordered by pixel row, pixel column and channel."""

    values: Tensor  # uint8, or floats that are already normalised
    grid: Grid


class PatchEmbedding:
    def __init__(self, build: Builder, spec: ImageTowerSpec, pixels: Preprocessing) -> None:
        self.ops = build.ops
        self.spec = spec
        width, area = spec.transformer.width, spec.patch_size**2
        self.patch = build.linear([build.dense("patch", width, 3 * area, bias=False)])
        zeros = torch.zeros(width, dtype=torch.float32, device=self.ops.device)
        self.bias = build.table("patch.bias", width) if spec.patch_bias else zeros
        if spec.positions != "rotary":
            self.table = build.table("positions", spec.class_token + spec.table_side**2, width)
            # Resized on the CPU, where that holds up no device and always gives the same bits.
            self.planes = (
                self.table[int(spec.class_token) :].T.unflatten(1, (spec.table_side, -1)).cpu()
            )
        if spec.class_token:
            self.class_row = build.table("class_token", width) + self.table[:1]
        mean, std = (zeros.new_tensor(values).repeat(area) for values in (pixels.mean, pixels.std))
        self.gain, self.offset = pixels.rescale / std, -mean / std
        self._constant_rows = lru_cache(CACHED_GRIDS)(self._compute_constant_rows)
        self._turns = lru_cache(CACHED_GRIDS)(self._compute_turns)

    def __call__(
        self, images: Sequence[Patches], padding_token: bool = False
    ) -> tuple[Tensor, Packing, Rotary | None]:
        """With `padding_token`, each image ends in one blank patch that nothing attends to."""
        visible = tuple(self.spec.class_token + image.grid.area for image in images)
        lengths = tuple(count + padding_token for count in visible)
        packing = Packing(lengths, visible, lengths)
        pixels = self._normalised([image.values for image in images])
        if self.spec.class_token or padding_token:
            # Blank rows stand in for those tokens, so one product serves the whole batch.
            blank = pixels.new_zeros(1, pixels.shape[1])
            before, after = [blank] * self.spec.class_token, [blank] * padding_token
            split = pixels.split([image.grid.area for image in images])
            pixels = torch.cat([part for rows in split for part in (*before, rows, *after)])
        if self.spec.positions == "rotary":
            cosines, sines = torch.cat([self._turns(image.grid) for image in images], dim=1)
            return self.ops.project(pixels, self.patch), packing, Rotary(cosines, sines)
        x = torch.cat([self._constant_rows(image.grid, padding_token) for image in images])
        return self.ops.project(pixels, self.patch, onto=x), packing, None

    def _normalised(self, values: list[Tensor]) -> Tensor:
        pixels = self.ops.upload(values)
        return (pixels * self.gain).add_(self.offset) if pixels.dtype == torch.uint8 else pixels

    def _compute_constant_rows(self, grid: Grid, padding_token: bool) -> Tensor:
        """All of an image's first state that does not depend on its pixels."""
        rows = self._positions(grid) + self.bias
        before = [self.class_row] if self.spec.class_token else []
        return torch.cat([*before, rows, rows[: int(padding_token)]])

    def _positions(self, grid: Grid) -> Tensor:
        side, table = self.spec.table_side, self.table[int(self.spec.class_token) :]
        if grid == Grid(side, side):
            return table
        planes = self.planes[None]
        size = (grid.rows, grid.columns)
        if self.spec.positions == "fixed":
            planes = functional.interpolate(planes, size, mode="bicubic")
        elif grid.columns == 1:  # PyTorch's antialiasing is wrong for one column, not for one row
            planes = functional.interpolate(planes.mT, size[::-1], mode="bilinear", antialias=True)
        else:
            planes = functional.interpolate(planes, size, mode="bilinear", antialias=True)
        return self.ops.upload([planes.reshape(-1, grid.area).T])

    def _compute_turns(self, grid: Grid) -> Tensor:
        """Cosines and sines: even frequencies turn with a patch's row, odd ones with its column."""
        head_width = self.spec.transformer.head_width
        exponents = torch.arange(0, head_width, 2, dtype=torch.float32, device=self.ops.device)
        frequencies = 1 / self.spec.rotary_theta ** (exponents / head_width)
        index = torch.arange(grid.area, device=self.ops.device)[:, None]
        rows, columns = index // grid.columns, index % grid.columns
        angles = torch.cat([rows * frequencies[0::2], columns * frequencies[1::2]], dim=1)
        return torch.stack([angles.cos(), angles.sin()])
