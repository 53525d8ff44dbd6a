"""Checks the tensors that stand in for images and texts, and splits them into items."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from vitpack.arrays.dtypes import as_float32, is_narrow, name_of
from vitpack.arrays.interop import Array, is_floating, is_tensor, to_numpy
from vitpack.errors import InputError
from vitpack.inputs.images.preparing import ImagePreparer
from vitpack.nn.patches import Patches
from vitpack.nn.transformer import split_rows
from vitpack.spec import CanvasTiling, Grid, Size

_PIECE_VALUES = 1 << 24


def as_array(value: Any, name: str) -> Array:
    """A NumPy array; but a tensor on a device stays there."""
    if is_tensor(value) and value.device.type != "cpu":
        return value.detach()
    try:
        if isinstance(value, list | tuple):
            value = [as_array(part.cpu(), name) if is_tensor(part) else part for part in value]
        array = to_numpy(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not a tensor or a regular array: {error}") from error
    if array.dtype.kind not in "biu" and not is_floating(array):
        raise InputError(f"{name} is not a tensor or a regular array: it holds {array.dtype}")
    return as_float32(array) if is_narrow(name_of(array.dtype)) else array


def integer_rows(value: Any, name: str, limit: int | None = None) -> list[list[int]]:
    """A `[n, length]` tensor, a list of lists of any lengths, or one bare row."""
    if isinstance(value, list | tuple) and value and as_array(value[0], name).ndim == 1:
        tensors = [as_array(row, name) for row in value]
    else:
        whole = to_numpy(as_array(value, name))
        tensors = [] if whole.shape == (0,) else list(whole) if whole.ndim > 1 else [whole]
    rows = []
    for index, tensor in enumerate(tensors):
        values = tensor.tolist() if tensor.ndim == 1 else []
        if not values or not all(value % 1 == 0 for value in values):
            raise InputError(f"{name} must be whole numbers shaped [n, length]", index)
        row = list(map(int, values))
        if min(row) < 0 or (limit is not None and max(row) >= limit):
            bound = "0 or more" if limit is None else f"from 0 to {limit - 1}"
            raise InputError(f"{name} must be {bound}, but span {min(row)} to {max(row)}", index)
        rows.append(row)
    return rows


def per_item(value: Any, name: str, count: int, length: int | None = None) -> list[list[int]]:
    rows = integer_rows(value, name)
    if len(rows) != count or (length is not None and any(len(row) != length for row in rows)):
        raise InputError(f"{name} must have the shape [{count}, {length or 'length'}]")
    return rows


def leading_ones(mask: list[int], name: str, index: int) -> int:
    ones = mask.count(1)
    if not ones or mask != [1] * ones + [0] * (len(mask) - ones):
        raise InputError(f"{name} must be ones and then zeros: pad on the right", index)
    return ones


def split_pixel_values(
    preparer: ImagePreparer,
    pixel_values: Any,
    image_sizes: Any = None,
    spatial_shapes: Any = None,
    pixel_attention_mask: Any = None,
    image_grid_thw: Any = None,
    image_position_ids: Any = None,
    interpolate: bool = False,
) -> Iterator[Patches]:
    if image_position_ids is not None:
        spatial_shapes = _shapes_at(to_numpy(as_array(image_position_ids, "image_position_ids")))
    if image_grid_thw is not None:
        yield from _from_cells(preparer, as_array(pixel_values, "pixel_values"), image_grid_thw)
        return
    if isinstance(preparer.preprocessing.tiling, CanvasTiling):
        yield from _from_tiles(preparer, as_array(pixel_values, "pixel_values"), image_sizes)
        return
    if preparer.preprocessing.pad_to_square and getattr(pixel_values, "shape", ())[1:3] == (1, 3):
        pixel_values, image_sizes = pixel_values[:, 0], None  # OneVision's, where it does not tile
    if isinstance(pixel_values, list | tuple):
        items = [as_array(item, "pixel_values") for item in pixel_values]
    else:
        whole = as_array(pixel_values, "pixel_values")
        if whole.ndim != (4 if spatial_shapes is None else 3):
            raise InputError(
                "pixel_values must be [n, 3, height, width], a list of [3, height, width], or "
                f"patches with spatial_shapes or image_grid_thw; not {list(whole.shape)}"
            )
        if len(whole) and image_sizes is spatial_shapes is pixel_attention_mask is None:
            # In large pieces: on a GPU, each step for each image would outlast the model.
            step = max(1, _PIECE_VALUES // max(1, math.prod(whole.shape[1:])))
            for start in range(0, len(whole), step):
                yield from _from_planes(preparer, whole[start : start + step], None, interpolate)
            return
        items = list(whole)
    if pixel_attention_mask is not None and spatial_shapes is None:
        raise InputError("pixel_attention_mask needs spatial_shapes, from the same processor")

    def optional(value: Any, name: str, length: int | None) -> list[Any]:
        return [None] * len(items) if value is None else per_item(value, name, len(items), length)

    sizes = optional(image_sizes, "image_sizes", 2)
    shapes = optional(spatial_shapes, "spatial_shapes", 2)
    masks = optional(pixel_attention_mask, "pixel_attention_mask", None)
    for index, (item, size, shape, mask) in enumerate(
        zip(items, sizes, shapes, masks, strict=True)
    ):
        try:
            if shape is None:
                (patches,) = _from_planes(preparer, item[None], size, interpolate)
            else:
                patches = _from_rows(preparer, item, Grid(*shape), mask, interpolate)
        except InputError as error:
            raise InputError(error.reason, index) from None
        yield patches


def _shapes_at(positions: Array) -> list[list[int]]:
    """Gemma 4's processor gives each patch's column and row, and -1 for padding."""
    if positions.ndim != 3 or positions.shape[2] != 2 or not positions.size:
        raise InputError("image_position_ids must be [n, patches, 2]")
    shapes = [[int(side) + 1 for side in own.max(0)[::-1]] for own in positions]
    for index, (own, (rows, columns)) in enumerate(zip(positions, shapes, strict=True)):
        places = [[at % columns, at // columns] for at in range(min(rows * columns, len(own) + 1))]
        if own.tolist() != places + [[-1, -1]] * (len(own) - len(places)):
            raise InputError("image_position_ids must go row by row, with padding last", index)
    return shapes


def _check_values(pixels: Array) -> None:
    if not is_floating(pixels) or pixels.dtype.itemsize == 1:
        raise InputError(f"pixel_values must be normalised floats, not {pixels.dtype}")
    # Looking at a GPU's tensor would wait for the GPU. There a bad value shows in the result.
    if not is_tensor(pixels) and not np.isfinite(pixels).all():
        raise InputError("pixel_values holds a value that is not finite")


def _from_planes(
    preparer: ImagePreparer, images: Array, size: list[int] | None, interpolate: bool
) -> list[Patches]:
    shape = list(images.shape[1:])
    if len(shape) != 3 or shape[0] != 3:
        raise InputError(f"each of pixel_values must be [3, height, width], not {shape}")
    height, width = size or shape[1:]
    if height > shape[1] or width > shape[2]:
        raise InputError(f"image_sizes has {size}, larger than the {shape[1:]} given")
    grid = Grid(height // preparer.patch_size, width // preparer.patch_size)
    preparer.check(grid, f"pixel_values of height {height} and width {width}", interpolate)
    _check_values(images := images[:, :, :height, :width])
    return preparer.patchify(images.swapaxes(1, 2).swapaxes(2, 3))


def _from_rows(
    preparer: ImagePreparer, rows: Array, grid: Grid, mask: list[int] | None, interpolate: bool
) -> Patches:
    values = 3 * preparer.patch_size**2
    if rows.ndim != 2 or rows.shape[1] != values or len(rows) < grid.area:
        raise InputError(
            f"with spatial_shapes, pixel_values must be [{grid.area} or more, {values}], "
            f"not {list(rows.shape)}"
        )
    if mask is not None and leading_ones(mask, "pixel_attention_mask", 0) != grid.area:
        raise InputError(f"pixel_attention_mask does not mark the {grid.area} patches of its shape")
    preparer.check(grid, f"the spatial shape {[grid.rows, grid.columns]}", interpolate)
    _check_values(rows := rows[: grid.area])
    return Patches(rows, grid)


def _from_cells(preparer: ImagePreparer, rows: Array, shapes: Any) -> Iterator[Patches]:
    """Qwen's patches go square by square, and each holds its channels, frames, rows and columns."""
    side, merge = preparer.patch_size, preparer.merge
    listed = integer_rows(shapes, "image_grid_thw")
    if any(len(shape) != 3 or shape[0] != 1 for shape in listed):
        raise InputError(
            "image_grid_thw must be [n, 3], with one frame; for a clip, use video_features"
        )
    grids = [Grid(*shape[1:]) for shape in listed]
    total = sum(grid.area for grid in grids)
    if rows.ndim != 2 or len(rows) != total or not rows.shape[1] or rows.shape[1] % (3 * side**2):
        raise InputError(
            f"with this image_grid_thw, pixel_values must be [{total}, frames * {3 * side**2}], "
            f"not {list(rows.shape)}"
        )
    _check_values(rows)
    for grid, own in zip(grids, split_rows(rows, [grid.area for grid in grids]), strict=True):
        preparer.check(grid, f"the grid {[grid.rows, grid.columns]}")
        frames = own.reshape(grid.area, 3, -1, side**2)
        if (frames != frames[:, :, :1]).any():
            raise InputError(
                "the frames of these pixel_values differ; for a clip, use video_features"
            )
        squares = (
            frames[:, :, 0]
            .swapaxes(1, 2)
            .reshape(grid.rows // merge, -1, merge, merge, 3 * side**2)
        )
        yield Patches(squares.swapaxes(1, 2).reshape(grid.area, -1), grid)


def _from_tiles(preparer: ImagePreparer, images: Array, sizes: Any) -> Iterator[Patches]:
    """LLaVA-NeXT's processor pads every image to the same number of tiles."""
    if images.ndim != 5 or images.shape[2] != 3 or sizes is None:
        raise InputError(
            "this model takes pixel_values of [n, tiles, 3, height, width], with image_sizes"
        )
    _check_values(images)
    for tiles, (height, width) in zip(
        images, per_item(sizes, "image_sizes", len(images), 2), strict=True
    ):
        extent = preparer.extent(Size(width=width, height=height))
        grid = Grid(*(side // preparer.patch_size for side in tiles.shape[2:]))
        if len(tiles) < extent.tiles.count or grid != extent.grid:
            raise InputError(
                f"an image of {width}x{height} needs {extent.tiles.count} tiles of this tower's "
                f"size, not {list(tiles.shape)}"
            )
        pixels = tiles[: extent.tiles.count].swapaxes(1, 2).swapaxes(2, 3)
        yield from preparer.patchify(pixels, extent.tiles)
