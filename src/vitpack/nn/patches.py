"""From patches of pixels to the first block's input."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from vitpack.arrays.interop import Array
from vitpack.backends.base import Rotary
from vitpack.nn.builder import Builder
from vitpack.nn.pixels import PixelLayer
from vitpack.nn.positions import AxisTables, PositionTable, rotary_angles
from vitpack.nn.transformer import split_rows
from vitpack.spec import WHOLE, Extent, Grid, ImageTowerSpec, Layout, Preprocessing, Tiles

_CACHED_BYTES = 256 << 20


@dataclass(frozen=True)
class Patches:
    """One image: a row for each patch, ordered by pixel row, pixel column and channel.

    A clip has a tile for each moment, and a row may hold several frames in turn.
    """

    values: Array  # uint8, or floats that are already normalised
    grid: Grid  # of each tile
    tiles: Tiles = WHOLE

    @property
    def extent(self) -> Extent:
        return Extent(self.grid, self.tiles)

    def split(self) -> list["Patches"]:
        """Splits a tiled image into one item for each tile."""
        if self.tiles.count == 1:
            return [self]
        each = self.values.reshape(self.tiles.count, self.grid.area, -1)
        return [Patches(values, self.grid) for values in each]


def _cached(compute: Callable[[Any], Array]) -> Callable[[Any], Array]:
    """Bounded in bytes, since one large grid can take hundreds of megabytes."""
    held: LRUCache[Any, Array] = LRUCache(_CACHED_BYTES, lambda array: array.nbytes)
    return cached(held, lock=threading.Lock())(compute)


class PatchEmbedding:
    def __init__(self, build: Builder, spec: ImageTowerSpec, preprocessing: Preprocessing) -> None:
        self.ops, self.spec = build.ops, spec
        width, area = spec.transformer.width, spec.patch_size**2
        # By the width of a patch.
        self._layers = {
            frames * 3 * area: PixelLayer(build, name, frames * area, spec, preprocessing)
            for frames, name in {spec.frames_per_patch: "clip_patch", 1: "patch"}.items()
        }
        self.bias = np.zeros(width, np.float32)
        if spec.patch_bias:
            self.bias += build.floats("patch.bias", width)
        self.prefix = np.zeros((spec.prefix, width), np.float32)
        if spec.class_token:
            self.prefix[0] = build.floats("class_token", width)
        if spec.registers:
            self.prefix[spec.class_token :] = build.floats("registers", spec.registers, width)
        self.table: PositionTable | AxisTables | None = None
        if spec.positions:
            self.table = PositionTable(build, spec.positions, spec.class_token, width)
            self.prefix[: spec.class_token] += self.table.prefix
        elif spec.axis_positions:
            self.table = AxisTables(build, spec.axis_positions, width)
        self._adds = bool(self.table or spec.patch_bias or spec.prefix)
        self._constant_rows = _cached(self._compute_constant_rows)
        self._rotary = _cached(self._compute_rotary)

    def __call__(
        self, images: Sequence[Patches], layouts: Sequence[Layout]
    ) -> tuple[Array, list[Rotary]]:
        layer = self._layers[images[0].values.shape[1]]
        pixels = layer.levels([image.values for image in images])
        if any(layout.rows > layout.grid.area for layout in layouts):
            pixels = self._with_blank_rows(pixels, layer.blank, layouts)
        x = self.ops.concatenate(list(map(self._constant_rows, layouts))) if self._adds else None
        x = self.ops.output_linear(pixels, layer.linear, residual=x)
        tables = [self._rotary(layout.grid) for layout in layouts if self.spec.rotary]
        return x, [Rotary(*self.ops.concatenate(tables, axis=1))] if tables else []

    def _with_blank_rows(self, pixels: Array, blank: Array, layouts: Sequence[Layout]) -> Array:
        """Blank rows stand for prefix and padding tokens, so one matmul serves the whole batch."""
        parts, images = [], split_rows(pixels, [layout.grid.area for layout in layouts])
        for own, layout in zip(images, layouts, strict=True):
            parts += [*[blank] * layout.prefix, own, *[blank] * layout.padding]
        return self.ops.concatenate(parts)

    def _compute_constant_rows(self, layout: Layout) -> Array:
        """All of an image's first state that does not depend on its pixels."""
        rows = self.table.added(layout.grid) + self.bias if self.table else self.bias
        rows = np.broadcast_to(rows, (layout.grid.area, len(self.bias)))
        return self.ops.upload([np.concatenate([self.prefix, rows, *[rows[:1]] * layout.padding])])

    def _compute_rotary(self, grid: Grid) -> Array:
        assert self.spec.rotary is not None
        angles = rotary_angles(self.spec.rotary, self.spec.transformer.head_dim, grid)
        angles = np.pad(angles, ((self.spec.prefix, 0), (0, 0)))
        return self.ops.upload([np.stack([np.cos(angles), np.sin(angles)])])
