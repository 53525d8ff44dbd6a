"""The first layer normalises pixels as the reference does, and 16 bits need not round them."""

from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from vitpack.backends.pytorch.portable import PortableBackend
from vitpack.nn.builder import Builder
from vitpack.nn.pixels import PixelLayer
from vitpack.spec import Preprocessing

OPS = PortableBackend(torch.device("cpu"), "float32")
WEIGHT = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)
# Patches of two pixels. Each channel has every byte.
BYTES = np.random.default_rng(0).permuted(np.tile(np.arange(256, dtype=np.uint8), (6, 1)), axis=1).T


def channels(least, most):
    return st.tuples(*[st.floats(least, most)] * 3)


@given(channels(0, 1), channels(0.1, 1), st.sampled_from([1 / 255, 1]), st.booleans())
@example((0.4815, 0.4578, 0.4082), (0.2686, 0.2613, 0.2758), 1 / 255, False)
@example((0, 0, 0), (1, 1, 1), 1 / 255, True)
def test_levels_are_exact_and_give_the_references_result(mean, std, rescale, centres):
    build = Builder(SimpleNamespace(take=lambda *_: WEIGHT), OPS)
    spec = SimpleNamespace(centres_pixels=centres, transformer=SimpleNamespace(width=len(WEIGHT)))
    layer = PixelLayer(build, "patch", 2, spec, Preprocessing(None, 0, mean, std, rescale))
    normalised = (BYTES * rescale - np.tile(mean, 2)) / np.tile(std, 2)
    expected = (2 * normalised - 1 if centres else normalised) @ WEIGHT.T
    tolerance = 1e-5 * abs(expected).max()

    for pixels in (BYTES, normalised.astype(np.float32)):
        levels = layer.levels([pixels])
        for dtype in (torch.bfloat16, torch.float16):
            assert (levels.to(dtype) - levels).abs().max() < 1e-5
        assert abs(OPS.output_linear(levels, layer.linear).numpy() - expected).max() < tolerance
    assert OPS.output_linear(layer.blank, layer.linear).abs().max() < tolerance
