"""The layer that reads pixels, and their normalisation.

Where each channel has its own mean, rounding normalised pixels to bfloat16 moves each differently.
That tints a grey picture, and CLIP notices. So there the normalisation is folded into the weights,
and the layer takes a byte less a whole number, over 128, which 16-bit floats hold exactly.
"""

from collections.abc import Sequence

import numpy as np

from vitpack.arrays.dtypes import as_float32
from vitpack.arrays.interop import Array
from vitpack.backends.base import Dense
from vitpack.nn.builder import Builder
from vitpack.spec import ImageTowerSpec, Preprocessing

_STEP = 1 / 128  # keeps the weights near their own size, within float16's range


class PixelLayer:
    def __init__(
        self, build: Builder, name: str, pixels: int, spec: ImageTowerSpec, rules: Preprocessing
    ) -> None:
        def row(channels: np.ndarray) -> np.ndarray:
            return np.tile(channels, pixels).astype(np.float32)

        def gain_and_offset(gain: np.ndarray, offset: np.ndarray) -> list[Array]:
            return [build.ops.upload([row(each)]) for each in (gain, offset)]

        # All in bytes. The checkpoint's layer takes (byte - zero) / unit, and ours takes levels:
        # (byte - middle) * step.
        mean, std = np.array(rules.mean) / rules.rescale, np.array(rules.std) / rules.rescale
        zero, unit = (mean + std / 2, std / 2) if spec.centres_pixels else (mean, std)
        middle, step = zero.round().clip(0, 255), np.full(3, _STEP)
        if len(set(zip(zero, unit, strict=True))) == 1:
            # Grey stays grey. Folding would only round weights that are stored in 16 bits.
            middle, step = zero, 1 / unit

        self._ops = build.ops
        self._from_bytes = gain_and_offset(step, -middle * step)
        self._from_floats = gain_and_offset(std * step, (mean - middle) * step)
        blank = row((zero - middle) * step)
        self.blank = build.ops.upload([blank[None]])  # the levels for which the layer gives zeros
        dense = build.dense(name, spec.transformer.width, 3 * pixels, bias=False)
        weight = as_float32(dense.weight)
        weight /= row(unit * step)
        self.linear = build.linear([Dense(weight, -np.einsum("oi,i->o", weight, blank))])

    def levels(self, images: Sequence[Array]) -> Array:
        """The images are all bytes, or all normalised floats."""
        are_bytes = images[0].dtype.itemsize == 1
        gain, offset = self._from_bytes if are_bytes else self._from_floats
        return self._ops.upload_pixels(images, gain, offset)
