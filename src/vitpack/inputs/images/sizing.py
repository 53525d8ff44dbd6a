"""The size to which each family brings an image. Counting tokens and resizing both ask here."""

import math
from functools import cache

from vitpack.errors import InputError
from vitpack.spec import (
    AreaBounds,
    Grid,
    LongSideCap,
    PatchBudget,
    Preprocessing,
    ResizeShortestEdge,
    Size,
    Stretch,
    TokenBudget,
)

_MOST_UPSCALING = 100.0
_THINNEST = 200  # beyond this, an area rule cannot keep to its bound


def resized_size(size: Size, preprocessing: Preprocessing) -> Size:
    if preprocessing.pad_to_square:
        side = max(size.width, size.height)
        size = Size(width=side, height=side)
    match preprocessing.resize:
        case Stretch(target):
            return target
        case ResizeShortestEdge(target):
            if size.width * target.height <= size.height * target.width:
                return Size(width=target.width, height=target.width * size.height // size.width)
            return Size(width=target.height * size.width // size.height, height=target.height)
        case PatchBudget() as budget:
            return _fill_budget(size, budget)
        case LongSideCap(cap, unit):
            ratio = max(size.width / cap, size.height / cap, 1)
            return _round_up(math.floor(size.width / ratio), math.floor(size.height / ratio), unit)
        case AreaBounds() as bounds:
            return _within_area(size, bounds)
        case TokenBudget() as budget:
            return _fill_squares(size, budget)
        case None:
            return size


def fixed_size(preprocessing: Preprocessing) -> Size | None:
    """The size that every image ends at, if there is one."""
    return preprocessing.crop or (
        preprocessing.resize.size if isinstance(preprocessing.resize, Stretch) else None
    )


def grid_of(size: Size, patch_size: int) -> Grid:
    """Pixels that do not fill a patch fall off, as under a convolution."""
    return Grid(size.height // patch_size, size.width // patch_size)


def largest_size(preprocessing: Preprocessing) -> Size | None:
    """A size that yields the most patches; None if nothing bounds them."""
    match preprocessing.resize:
        case PatchBudget(patches, patch_size):
            rows = next(n for n in range(math.isqrt(patches), 0, -1) if patches % n == 0)
            return Size(width=patches // rows * patch_size, height=rows * patch_size)
        case LongSideCap(cap, _):
            return Size(width=cap, height=cap)
        case AreaBounds() as bounds:
            return _largest_within(bounds)
        case TokenBudget(tokens, unit):
            return Size(width=2 * tokens * unit, height=unit)  # so thin that it fills every square
    return fixed_size(preprocessing)


def _round_up(width: float, height: float, unit: int) -> Size:
    across, down = (max(1, math.ceil(side / unit)) for side in (width, height))
    return Size(width=across * unit, height=down * unit)


def _fill_budget(size: Size, budget: PatchBudget) -> Size:
    # The reference bisects with these bounds, and an exact solution sometimes gives another grid.
    fits, too_large = 1e-6, _MOST_UPSCALING
    unit = budget.patch_size
    while too_large - fits >= 1e-5:
        scale = (fits + too_large) / 2
        across = math.ceil(size.width * scale / unit)
        if across * math.ceil(size.height * scale / unit) <= budget.patches:
            fits = scale
        else:
            too_large = scale
    return _round_up(size.width * fits, size.height * fits, unit)


def _fill_squares(size: Size, budget: TokenBudget) -> Size:
    sides, unit = (size.width, size.height), budget.unit
    scale = math.sqrt(budget.tokens * unit**2 / (size.width * size.height))
    across, down = (math.floor(scale * side / unit) for side in sides)
    if not (across and down):
        along = min(math.floor(max(sides) / min(sides)), budget.tokens)
        across, down = (along, 1) if across else (1, along)
    return Size(width=across * unit, height=down * unit)


def _within_area(size: Size, bounds: AreaBounds, frames: int = 1) -> Size:
    sides, unit = (size.width, size.height), bounds.unit
    if max(sides) > _THINNEST * min(sides):
        raise InputError(
            f"the image is {size}, and this model takes none that is over {_THINNEST} times as "
            "long as it is wide; crop or pad it"
        )
    across, down = (round(side / unit) for side in sides)
    area, rounded = frames * size.width * size.height, frames * across * down * unit**2
    if rounded > bounds.most:
        ratio = math.sqrt(area / bounds.most)
        across, down = (max(1, math.floor(side / ratio / unit)) for side in sides)
    elif rounded < bounds.least:
        ratio = math.sqrt(bounds.least / area)
        return _round_up(size.width * ratio, size.height * ratio, unit)
    return Size(width=across * unit, height=down * unit)


@cache
def _largest_within(bounds: AreaBounds) -> Size:
    """Rounding up can take a small or a thin image past the upper bound."""
    unit, squares = bounds.unit, max(1, bounds.most // bounds.unit**2)
    sides = [(squares // n * unit, n * unit) for n in range(math.isqrt(squares), 0, -1)]
    sides += [(_THINNEST * height, height) for height in (1, unit, unit * math.isqrt(squares))]
    for rows in range(1, math.isqrt(bounds.least // unit**2) + 1):  # just past a whole row
        for height in range(1, rows * unit):
            width = math.ceil(bounds.least * height / (rows * unit) ** 2) - 1
            sides.append((width, height))
    sizes = [Size(width=w, height=h) for w, h in sides if h <= w <= _THINNEST * h]
    return max(sizes, key=lambda size: grid_of(_within_area(size, bounds), unit).area)


def clip_frame_size(size: Size, frames: int, bounds: AreaBounds) -> Size:
    """Qwen3-VL's rule, whose bounds are for all `frames` together."""
    if (shortest := min(size.width, size.height)) < bounds.unit:
        scale = bounds.unit / shortest
        size = Size(width=int(size.width * scale), height=int(size.height * scale))
    return _within_area(size, bounds, frames)
