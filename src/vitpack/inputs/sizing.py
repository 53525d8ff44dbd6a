"""The size to which each family brings an image. Counting tokens and resizing both ask here."""

import math

from vitpack.spec import Cover, Grid, LongSideCap, PatchBudget, Preprocessing, Size, Stretch

_MOST_UPSCALING = 100.0


def padded_size(size: Size, preprocessing: Preprocessing) -> Size:
    side = max(size.width, size.height)
    return Size(width=side, height=side) if preprocessing.pad_to_square else size


def resized_size(size: Size, preprocessing: Preprocessing) -> Size:
    size = padded_size(size, preprocessing)
    match preprocessing.resize:
        case Stretch(target):
            return target
        case Cover(target):
            if size.width * target.height <= size.height * target.width:
                return Size(width=target.width, height=target.width * size.height // size.width)
            return Size(width=target.height * size.width // size.height, height=target.height)
        case PatchBudget() as budget:
            return _fill_budget(size, budget)
        case LongSideCap(cap, unit):
            ratio = max(size.width / cap, size.height / cap, 1)
            return _round_up(math.floor(size.width / ratio), math.floor(size.height / ratio), unit)
        case None:
            return size


def final_size(size: Size, preprocessing: Preprocessing) -> Size:
    return preprocessing.crop or resized_size(size, preprocessing)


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
