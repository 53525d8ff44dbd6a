"""From an image in any form to the patches that one tower takes."""

from dataclasses import dataclass, replace

from PIL import Image

from vitpack.errors import InputError
from vitpack.inputs import sizing
from vitpack.inputs.decoding import open_image
from vitpack.inputs.memory import release_after
from vitpack.inputs.resizing import fit
from vitpack.interop import Array
from vitpack.nn.patches import Patches
from vitpack.spec import DecodeSettings, Grid, Preprocessing, Size


@dataclass(frozen=True)
class ImagePreparer:
    preprocessing: Preprocessing
    patch_size: int
    fixed_grid: Grid | None  # what a tower with fixed positions takes, unless told to interpolate
    merge: int  # both sides of a grid are multiples of this
    settings: DecodeSettings

    def __call__(self, source: object) -> Patches:
        with open_image(source, self.settings) as opened:
            size = opened.size
            self.grid(size)
            may_reduce = self.settings.fast and not isinstance(source, Image.Image)
            image, to_srgb = opened.decode_unconverted(
                sizing.resized_size(size, self.preprocessing) if may_reduce else None
            )
            patches = self.patchify(fit(image, size, self.preprocessing, to_srgb)[None])[0]
        decoded_pixels = image.width * image.height
        del opened, image
        release_after(decoded_pixels)
        return patches

    def without_profiles(self) -> "ImagePreparer":
        return replace(self, settings=replace(self.settings, color_profiles=False))

    def measure(self, source: object) -> Grid:
        """The grid of an image or a `Size`, from its header alone where the format allows."""
        if isinstance(source, Size):
            return self.grid(source)
        with open_image(source, self.settings) as opened:
            return self.grid(opened.size)

    def grid(self, size: Size) -> Grid:
        size = sizing.final_size(size, self.preprocessing)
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

    def patchify(self, pixels: Array) -> list[Patches]:
        """From `[n, height, width, 3]`."""
        side = self.patch_size
        grid = Grid(pixels.shape[1] // side, pixels.shape[2] // side)
        whole = pixels[:, : grid.rows * side, : grid.columns * side]
        squares = whole.reshape(len(pixels), grid.rows, side, grid.columns, side, 3).swapaxes(2, 3)
        return [Patches(rows, grid) for rows in squares.reshape(len(pixels), grid.area, -1)]
