"""The layer that reads pixels, with their normalisation folded into its weights.

Rounding normalised pixels to bfloat16 moves each channel differently. That tints a grey picture,
and CLIP notices. So the layer takes levels: a byte less a whole number, over 128. Both bfloat16
and float16 hold those exactly.
"""

from collections.abc import Sequence

import numpy as np

from vitpack.arrays.dtypes import as_float32
from vitpack.arrays.interop import Array
from vitpack.backends.base import Dense
from vitpack.nn.builder import Builder
from vitpack.spec import ImageTowerSpec, Preprocessing

_LEVEL = 1 / 128  # keeps the weights near their own size, within float16's range


class PixelLayer:
    def __init__(
        self, build: Builder, name: str, pixels: int, spec: ImageTowerSpec, rules: Preprocessing
    ) -> None:
        def row(channels: np.ndarray) -> np.ndarray:
            return np.tile(channels, pixels).astype(np.float32)

        def gain_and_offset(gain: np.ndarray, offset: np.ndarray) -> list[Array]:
            return [build.ops.upload([row(each * _LEVEL)]) for each in (gain, offset)]

        # All in bytes. The checkpoint's own layer takes (byte - zero) / unit.
        mean, std = np.array(rules.mean) / rules.rescale, np.array(rules.std) / rules.rescale
        zero, unit = (mean + std / 2, std / 2) if spec.centres_pixels else (mean, std)
        middle = zero.round().clip(0, 255)

        self._ops = build.ops
        self._from_bytes = gain_and_offset(np.ones(3), -middle)
        self._from_floats = gain_and_offset(std, mean - middle)
        blank = row((zero - middle) * _LEVEL)
        self.blank = build.ops.upload([blank[None]])  # the levels for which the layer gives zeros
        dense = build.dense(name, spec.transformer.width, 3 * pixels, bias=False)
        weight = as_float32(dense.weight)
        weight /= row(unit * _LEVEL)
        self.linear = build.linear([Dense(weight, -np.einsum("oi,i->o", weight, blank))])

    def levels(self, images: Sequence[Array]) -> Array:
        """The images are all bytes, or all normalised floats."""
        are_bytes = images[0].dtype.itemsize == 1
        gain, offset = self._from_bytes if are_bytes else self._from_floats
        return self._ops.upload_pixels(images, gain, offset)
