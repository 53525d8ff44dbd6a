"""Cuts an image into tiles, as the VLMs that see more pixels than their tower takes do."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitpack.inputs.images.fast_resize import resize
from vitpack.spec import AspectTiling, CanvasTiling, Grid, LongSideTiling, Size, Tiles, Tiling

_LONGEST_SIDE = 4096  # Idefics3's processor allows no more


def arrange(size: Size, rule: Tiling, tile: Size) -> Tiles:
    match rule:
        case LongSideTiling():
            grid = _covering(_at_long_side(size, rule), tile.width) if rule.split else Grid(1, 1)
        case AspectTiling():
            grid = _nearest_in_shape(size, rule, tile)
        case CanvasTiling(canvases):
            canvas = max(canvases, key=lambda canvas: _merit(size, canvas))
            grid = Grid(canvas.height // tile.height, canvas.width // tile.width)
    return Tiles(grid, grid.area > 1 or isinstance(rule, CanvasTiling), size)


def canvas_of(tiles: Tiles, tile: Size) -> Size:
    return Size(width=tiles.grid.columns * tile.width, height=tiles.grid.rows * tile.height)


def cut(
    image: Image.Image, tiles: Tiles, rule: Tiling, tile: Size, resample: Image.Resampling
) -> NDArray[np.uint8]:
    """`[tiles, height, width, 3]`."""
    size, whole = tiles.image, canvas_of(tiles, tile)
    assert size is not None
    match rule:
        case LongSideTiling():
            image = resize(image, _at_long_side(size, rule), resample)
            image = canvas = resize(image, whole, resample)
        case AspectTiling():
            canvas = resize(image, whole, resample)
        case CanvasTiling():
            fitted = _fitted(size, whole)
            corner = (whole.width - fitted.width) // 2, (whole.height - fitted.height) // 2
            canvas = Image.new("RGB", (whole.width, whole.height))
            canvas.paste(resize(image, fitted, resample), corner)
    plane = np.asarray(canvas).reshape(tiles.grid.rows, tile.height, -1, tile.width, 3)
    parts = [plane.swapaxes(1, 2).reshape(-1, tile.height, tile.width, 3)]
    if tiles.overview:
        overview = np.asarray(resize(image, tile, resample))[None]
        parts.insert(0 if isinstance(rule, CanvasTiling) else 1, overview)
    return np.concatenate(parts)


def large_sizes(rule: Tiling, tile: Size) -> list[Size]:
    """One of these gives the most tiles. There are none if nothing bounds them."""
    match rule:
        case LongSideTiling(long_side, split):
            return [Size(width=side, height=side) for side in [long_side if split else 1] if side]
        case AspectTiling():
            return [canvas_of(Tiles(grid), tile) for grid in _grids(rule)]
        case CanvasTiling(canvases):
            return list(canvases)


def with_margins(canvas: Size, step: int) -> list[Size]:
    """Sizes that fill a canvas in one direction only."""
    wide = [replace(canvas, height=height) for height in range(canvas.height, 0, -step)]
    return wide + [replace(canvas, width=width) for width in range(canvas.width, 0, -step)]


def _at_long_side(size: Size, rule: LongSideTiling) -> Size:
    if rule.long_side is None:
        return size
    width, height = _scaled(size, rule.long_side)
    if size.width >= size.height:
        size = Size(width=width, height=max(1, height + height % 2))
    else:
        size = Size(width=max(1, width + width % 2), height=height)
    if max(size.width, size.height) <= _LONGEST_SIDE:
        return size
    width, height = _scaled(size, _LONGEST_SIDE)
    return Size(width=max(1, width), height=max(1, height))


def _scaled(size: Size, long_side: int) -> tuple[int, int]:
    """In the reference's order of operations, since the short side is truncated."""
    shape = size.width / size.height
    if size.width >= size.height:
        return long_side, int(long_side / shape)
    return int(long_side * shape), long_side


def _covering(size: Size, side: int) -> Grid:
    width, height = _scaled(size, math.ceil(max(size.width, size.height) / side) * side)
    return Grid(max(1, math.ceil(height / side)), max(1, math.ceil(width / side)))


@cache
def _grids(rule: AspectTiling) -> list[Grid]:
    sides = range(1, rule.most + 1)
    grids = [Grid(rows, columns) for columns in sides for rows in sides]
    return sorted((g for g in grids if rule.least <= g.area <= rule.most), key=lambda g: g.area)


def _nearest_in_shape(size: Size, rule: AspectTiling, tile: Size) -> Grid:
    def distance(grid: Grid) -> float:
        return abs(size.width / size.height - grid.columns / grid.rows)

    least = min(map(distance, _grids(rule)))
    fewest, *others = (grid for grid in _grids(rule) if distance(grid) == least)
    half_tiles = 2 * size.width * size.height / (tile.width * tile.height)
    return [fewest, *(grid for grid in others if half_tiles > grid.area)][-1]


def _merit(size: Size, canvas: Size) -> tuple[int, int]:
    """The pixels that are kept; then the fewer that are wasted, the better."""
    scale = min(canvas.width / size.width, canvas.height / size.height)
    kept = min(int(size.width * scale) * int(size.height * scale), size.width * size.height)
    return kept, -canvas.width * canvas.height


def _fitted(size: Size, canvas: Size) -> Size:
    across, down = canvas.width / size.width, canvas.height / size.height
    if across < down:
        return Size(width=canvas.width, height=min(math.ceil(size.height * across), canvas.height))
    return Size(width=min(math.ceil(size.width * down), canvas.width), height=canvas.height)
