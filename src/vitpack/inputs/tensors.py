"""Checks the tensors that stand in for images and texts, and splits them into items."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vitpack.errors import InputError
from vitpack.inputs.images import ImagePreparer
from vitpack.nn.patches import Patches
from vitpack.spec import Grid


def as_tensor(value: Any, name: str) -> Tensor:
    try:
        return torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not a tensor or a regular array: {error}") from error


def integer_rows(value: Any, name: str, limit: int | None = None) -> list[list[int]]:
    """A `[n, length]` tensor, a list of lists of any lengths, or one bare row."""
    if isinstance(value, list | tuple) and value and as_tensor(value[0], name).ndim == 1:
        tensors = [as_tensor(row, name) for row in value]
    else:
        whole = as_tensor(value, name)
        tensors = [] if whole.shape == (0,) else list(whole) if whole.ndim > 1 else [whole]
    rows = []
    for index, tensor in enumerate(tensors):
        if tensor.ndim != 1 or not len(tensor) or not torch.equal(tensor, tensor.long()):
            raise InputError(f"{name} must be whole numbers shaped [n, length]", index)
        row = tensor.long().tolist()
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
    interpolate: bool = False,
) -> Iterator[Patches]:
    if isinstance(pixel_values, list | tuple):
        items = [as_tensor(item, "pixel_values") for item in pixel_values]
    else:
        whole = as_tensor(pixel_values, "pixel_values")
        if whole.ndim != (4 if spatial_shapes is None else 3):
            raise InputError(
                "pixel_values must be [n, 3, height, width], a list of [3, height, width], or "
                f"NaFlex's [n, patches, values] with spatial_shapes; not {list(whole.shape)}"
            )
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
            if not item.is_floating_point():
                raise InputError(f"pixel_values must be normalised floats, not {item.dtype}")
            if shape is None:
                patches = _from_planes(preparer, item, size, interpolate)
            else:
                patches = _from_rows(preparer, item, Grid(*shape), mask, interpolate)
            if not patches.values.isfinite().all():
                raise InputError("pixel_values holds a value that is not finite")
        except InputError as error:
            raise InputError(error.reason, index) from None
        yield patches


def _from_planes(
    preparer: ImagePreparer, planes: Tensor, size: list[int] | None, interpolate: bool
) -> Patches:
    if planes.ndim != 3 or len(planes) != 3:
        raise InputError(f"pixel_values must be [3, height, width], not {list(planes.shape)}")
    height, width = size or planes.shape[1:]
    if height > planes.shape[1] or width > planes.shape[2]:
        raise InputError(f"image_sizes has {size}, larger than the {list(planes.shape[1:])} given")
    grid = Grid(height // preparer.patch_size, width // preparer.patch_size)
    preparer.check(grid, f"pixel_values of height {height} and width {width}", interpolate)
    return preparer.patchify(planes[:, :height, :width].permute(1, 2, 0))


def _from_rows(
    preparer: ImagePreparer, rows: Tensor, grid: Grid, mask: list[int] | None, interpolate: bool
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
    return Patches(rows[: grid.area], grid)
