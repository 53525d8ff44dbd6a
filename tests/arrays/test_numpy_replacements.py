"""The NumPy parts that stand where libraries did, against those libraries."""

from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.nn import functional

import vitpack
from vitpack.arrays.dtypes import as_bfloat16, as_float32
from vitpack.arrays.interop import to_numpy
from vitpack.checkpoint.mapping import SafetensorsFile
from vitpack.nn.positions import PositionTable
from vitpack.spec import Grid, Interpolation, LearnedPositions

DTYPES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int32 int8 uint8 bool"


@pytest.mark.parametrize("resize", get_args(Interpolation))
@given(side=st.integers(1, 27), rows=st.integers(1, 70), columns=st.integers(2, 70))
def test_a_position_table_is_resized_as_pytorch_does(resize, side, rows, columns):
    table = np.random.default_rng(side).standard_normal((side * side, 3), np.float32)
    build = SimpleNamespace(floats=lambda *_: table)
    ours = PositionTable(build, LearnedPositions(side, resize), 0, 3).added(Grid(rows, columns))
    planes = torch.from_numpy(table).double().T.reshape(1, 3, side, side)
    form = {"antialias": "antialiased" in resize, "align_corners": "aligned" in resize}
    expected = functional.interpolate(planes, (rows, columns), mode=resize.split()[-1], **form)
    np.testing.assert_allclose(ours, expected.reshape(3, -1).T, atol=2e-6)


@given(
    st.lists(
        st.tuples(st.sampled_from(DTYPES.split()), st.lists(st.integers(0, 40), max_size=3)),
        max_size=5,
    )
)
def test_mapped_arrays_hold_what_safetensors_saved(tmp_path_factory, kinds):
    path = tmp_path_factory.mktemp("mapped") / "a.safetensors"
    saved = {
        f"é{n}": (50 * torch.rand(shape)).to(getattr(torch, dtype))
        for n, (dtype, shape) in enumerate(kinds)
    }
    save_file(saved, path, {"format": "pt"})
    file = SafetensorsFile(path)
    assert sorted(file.names) == sorted(saved)
    for name, tensor in saved.items():
        array = file.read(name)
        assert array.dtype == to_numpy(tensor).dtype and not (array.size and array.flags.owndata)
        assert np.array_equal(as_float32(array), tensor.float().numpy())


@given(place=st.integers(0, 90), byte=st.sampled_from(b'\0 "-.19[]{}e\xff'), cut=st.integers(0, 9))
def test_a_damaged_header_is_refused_or_harmless(tmp_path_factory, place, byte, cut):
    path = tmp_path_factory.mktemp("damaged") / "a.safetensors"
    save_file({"a": torch.ones(4, 3), "b": torch.ones(5)}, path)
    content = bytearray(path.read_bytes())
    content[place] = byte
    path.write_bytes(content[: len(content) - cut // 9])
    try:
        file = SafetensorsFile(path)
        assert all((file.read(name) == 1).all() for name in file.names)
    except vitpack.CheckpointError as error:
        assert "cut off or damaged" in str(error)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_every_narrow_float_widens_as_in_pytorch(name):
    tensor = torch.arange(2**16).to(torch.int16).view(getattr(torch, name)).view(256, -1).T
    np.testing.assert_array_equal(as_float32(to_numpy(tensor)), tensor.float())


def test_rounding_to_bfloat16_is_pytorchs():
    ends = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    floats = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | ends).view(np.float32)
    expected = torch.from_numpy(floats).bfloat16().float()
    np.testing.assert_array_equal(as_float32(as_bfloat16(floats)), expected)
