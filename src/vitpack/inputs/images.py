"""From an image in any form to the patches that one tower takes."""

from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from vitpack.errors import InputError
from vitpack.inputs import sizing
from vitpack.inputs.decoding import DecodeSettings, open_image
from vitpack.inputs.resizing import fit
from vitpack.nn.patches import Patches
from vitpack.spec import Grid, Preprocessing, Size


@dataclass(frozen=True)
class ImagePreparer:
    pixels: Preprocessing
    patch_size: int
    fixed_grid: Grid | None  # what a tower with fixed positions takes, unless told to interpolate
    merge: int  # both sides of a grid are multiples of this
    settings: DecodeSettings

    def __call__(self, source: object) -> Patches:
        with open_image(source, self.settings) as opened:
            size = opened.size
            self.grid(size)
            may_reduce = self.settings.fast and not isinstance(source, Image.Image)
            image = opened.decode(sizing.resized_size(size, self.pixels) if may_reduce else None)
            return self.patchify(torch.from_numpy(fit(image, size, self.pixels)[None]))[0]

    def measure(self, source: object) -> Grid:
        """The grid of an image or a `Size`, from its header alone where the format allows."""
        if isinstance(source, Size):
            return self.grid(source)
        with open_image(source, self.settings) as opened:
            return self.grid(opened.size)

    def grid(self, size: Size) -> Grid:
        size = sizing.final_size(size, self.pixels)
        grid = sizing.grid_of(size, self.patch_size)
        self.check(grid, f"after the checkpoint's preprocessing the image is {size}, which")
        return grid

    def check(self, grid: Grid, subject: str, interpolate: bool = False) -> None:
        if not grid.area or grid.rows % self.merge or grid.columns % self.merge:
            unit = self.patch_size * self.merge
            raise InputError(f"{subject} does not fill a whole number of {unit}-pixel squares")
        if self.fixed_grid not in (None, grid) and not interpolate:
            raise InputError(
                f"{subject} does not give the tower's {self.fixed_grid.rows} rows and "
                f"{self.fixed_grid.columns} columns of {self.patch_size}-pixel patches; "
                "load with image_size=, or pass pixel_values= with interpolate=True"
            )

    def patchify(self, pixels: Tensor) -> list[Patches]:
        """From `[n, height, width, 3]`."""
        side = self.patch_size
        grid = Grid(pixels.shape[1] // side, pixels.shape[2] // side)
        whole = pixels[:, : grid.rows * side, : grid.columns * side]
        squares = whole.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)
        shape = (len(pixels), grid.area, 3 * side * side)
        if pixels.dtype == torch.uint8:  # PyTorch would start a thread pool in each decoder thread
            return [
                Patches(torch.from_numpy(rows), grid) for rows in squares.numpy().reshape(shape)
            ]
        return [Patches(rows, grid) for rows in squares.reshape(shape)]
