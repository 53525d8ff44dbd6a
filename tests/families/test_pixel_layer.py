"""The first layer normalises pixels as the reference does, and 16 bits cannot tint them."""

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
GREYS = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 6, axis=1)
BYTES = np.random.default_rng(0).permuted(GREYS, axis=0)


def channels(least, most):
    return st.tuples(*[st.floats(least, most)] * 3)


@given(channels(0, 1), channels(0.1, 1), st.sampled_from([1 / 255, 1]), st.booleans())
@example((0.4815, 0.4578, 0.4082), (0.2686, 0.2613, 0.2758), 1 / 255, False)
@example((0, 0, 0), (1, 1, 1), 1 / 255, True)
def test_levels_keep_grey_and_give_the_references_result(mean, std, rescale, centres):
    build = Builder(SimpleNamespace(take=lambda *_: WEIGHT), OPS)
    spec = SimpleNamespace(centres_pixels=centres, transformer=SimpleNamespace(width=len(WEIGHT)))
    layer = PixelLayer(build, "patch", 2, spec, Preprocessing(None, 0, mean, std, rescale))

    def normalised(values):
        return (values * rescale - np.tile(mean, 2)) / np.tile(std, 2)

    expected = (2 * normalised(BYTES) - 1 if centres else normalised(BYTES)) @ WEIGHT.T
    tolerance = 1e-5 * abs(expected).max()
    assert OPS.output_linear(layer.blank, layer.linear).abs().max() < tolerance
    for given_as in (np.copy, lambda values: normalised(values).astype(np.float32)):
        found = OPS.output_linear(layer.levels([given_as(BYTES)]), layer.linear)
        assert abs(found.numpy() - expected).max() < tolerance
        greys = layer.levels([given_as(GREYS)])
        for dtype in (torch.bfloat16, torch.float16):
            moved = greys.to(dtype) - greys
            assert (moved - moved[:, :1]).abs().max() < 1e-5  # in each channel alike
    if len(set(mean)) == len(set(std)) == 1:
        assert (layer.linear.weight.numpy() == WEIGHT).all()
