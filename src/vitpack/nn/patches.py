"""From patches of pixels to the first block's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from vitpack.backends.base import Rotary
from vitpack.interop import Array
from vitpack.nn.builder import Builder
from vitpack.nn.positions import build_positions
from vitpack.spec import Grid, ImageTowerSpec, Layout, Preprocessing

CACHED_GRIDS = 64


@dataclass(frozen=True)
class Patches:
    """One image: a row for each patch, ordered by pixel row, pixel column and channel."""

    values: Array  # uint8, or floats that are already normalised
    grid: Grid


class PatchEmbedding:
    def __init__(self, build: Builder, spec: ImageTowerSpec, preprocessing: Preprocessing) -> None:
        self.ops = build.ops
        width, area = spec.transformer.width, spec.patch_size**2
        self.patch = build.linear([build.dense("patch", width, 3 * area, bias=False)])
        nothing = np.zeros((1, width), np.float32)
        self.bias = build.floats("patch.bias", width) if spec.patch_bias else nothing[0]
        self.prefix = build.floats("class_token", width)[None] if spec.class_token else nothing[:0]
        self.positions = build_positions(build, spec)
        mean, std = (
            np.array(v * area, np.float32) for v in (preprocessing.mean, preprocessing.std)
        )
        self.gain, self.offset = (
            self.ops.upload([v / std]) for v in (preprocessing.rescale, -mean)
        )
        self._blank = self.ops.upload([np.zeros((1, 3 * area), np.float32)])
        self._adds = self.positions.adds or spec.patch_bias or spec.class_token
        self._constant_rows = lru_cache(CACHED_GRIDS)(self._compute_constant_rows)
        self._rotary = lru_cache(CACHED_GRIDS)(self._compute_rotary)

    def __call__(
        self, images: Sequence[Patches], layouts: Sequence[Layout]
    ) -> tuple[Array, Rotary | None]:
        pixels = self.ops.upload([image.values for image in images])
        if pixels.dtype.itemsize == 1:
            pixels = pixels * self.gain
            pixels += self.offset
        if any(layout.rows > layout.grid.area for layout in layouts):
            pixels = self._with_blank_rows(pixels, layouts)
        x = self.ops.concatenate(list(map(self._constant_rows, layouts))) if self._adds else None
        x = self.ops.output_linear(pixels, self.patch, residual=x)
        tables = [table for layout in layouts if (table := self._rotary(layout.grid)) is not None]
        return x, Rotary(*self.ops.concatenate(tables, axis=1)) if tables else None

    def _with_blank_rows(self, pixels: Array, layouts: Sequence[Layout]) -> Array:
        """They stand in for prefix and padding tokens, so one product serves the whole batch."""
        parts, start = [], 0
        for layout in layouts:
            own = pixels[start : start + layout.grid.area]
            parts += [*[self._blank] * layout.prefix, own, *[self._blank] * layout.padding]
            start += layout.grid.area
        return self.ops.concatenate(parts)

    def _compute_constant_rows(self, layout: Layout) -> Array:
        """All of an image's first state that does not depend on its pixels."""
        rows = self.positions.added(layout.grid) + self.bias
        rows = np.broadcast_to(rows, (layout.grid.area, len(self.bias)))
        prefix = self.prefix + self.positions.added_to_prefix()
        return self.ops.upload([np.concatenate([prefix, rows, *[rows[:1]] * layout.padding])])

    def _compute_rotary(self, grid: Grid) -> Array | None:
        if (angles := self.positions.angles(grid)) is None:
            return None
        return self.ops.upload([np.stack([np.cos(angles), np.sin(angles)])])
