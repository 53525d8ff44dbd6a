"""The VLMs that cut images into tiles, against their processors."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from support.measures import assert_close
from support.pictures import AWKWARD, picture
from support.saved import IMAGE_TOKEN
from support.tiled import MAKERS
from transformers.image_processing_utils import select_best_resolution
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas
from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics
from transformers.models.llava_next.modeling_llava_next import unpad_image

import vitpack
from vitpack.families.preprocessing import read_canvases, square
from vitpack.inputs.images.tiling import arrange
from vitpack.nn.stitching import stitched_rows
from vitpack.spec import AspectTiling, Extent, Grid, LongSideTiling, Size, Stitching

SIDES = st.integers(1, 9000) | st.integers(1, 12).map(lambda n: 224 * n)
SHAPES = [*AWKWARD, picture(400, 390), picture(410, 90), picture(59, 118), picture(20, 400)]


@settings(max_examples=300)
@given(SIDES, SIDES)
def test_grids_agree_with_the_references(width, height):
    size = Size(width=width, height=height)
    columns, rows = get_optimal_tiled_canvas((height, width), (448, 448), 1, 12)
    assert arrange(size, AspectTiling(1, 12), square(448)).grid == Grid(rows, columns)

    canvases = [[384 * down, 384 * across] for down in range(1, 7) for across in range(1, 7)]
    rows, columns = (side // 384 for side in select_best_resolution((height, width), canvases))
    tiles = arrange(size, read_canvases(canvases), square(384))
    assert tiles.grid == Grid(rows, columns)
    kept = unpad_image(torch.empty(1, 27 * rows, 27 * columns), (height, width)).shape
    assert stitched_rows(Stitching(), Extent(Grid(27, 27), tiles)) == 729 + kept[1] * (kept[2] + 1)

    for long_side, tile in [(2048, 512), (1456, 364), (1000, 384), (5000, 512)]:
        down, across = idefics.get_resize_output_image_size(
            np.empty((height, width), "V0"), long_side
        )
        processor = hf.Idefics3ImageProcessorPil()
        processor.resize = lambda image, size, resample: (size.height, size.width)
        sides = processor.resize_for_vision_encoder(np.empty((down, across), "V0"), tile)
        expected = Grid(*(max(1, side // tile) for side in sides))
        assert arrange(size, LongSideTiling(long_side), square(tile)).grid == expected


@pytest.mark.parametrize("name", MAKERS)
def test_more_shapes_in_batches_smaller_than_an_image(zoo, name):
    model = vitpack.load(zoo(name).path, precision="float32")
    model._engine.ops.token_budget = 40
    assert_close(model.image_features(SHAPES[5:]), list(map(zoo(name).features, SHAPES[5:])))


@pytest.mark.parametrize("name", ["llava-next", "onevision"])
def test_the_processors_own_tensors(zoo, name):
    saved, model = zoo(name), vitpack.load(zoo(name).path, precision="float32")
    inputs = {key: saved.pixels(SHAPES)[key] for key in ("pixel_values", "image_sizes")}
    assert_close(model.image_features(**inputs), list(map(saved.features, SHAPES)))
    with pytest.raises(vitpack.InputError, match="with image_sizes"):
        model.image_features(pixel_values=inputs["pixel_values"][0])
    with pytest.raises(vitpack.InputError, match="needs 10 tiles"):
        model.image_features(**inputs | {"pixel_values": inputs["pixel_values"][:, :3]})


@pytest.mark.parametrize("split", [True, False])
def test_idefics_prompts_agree_with_its_processor(zoo, split):
    saved, text = zoo("idefics3"), "a <image>\n<image> b<image>"
    processor = hf.Idefics3Processor(saved.processor, saved.tokenizer, image_seq_len=4)
    expected = processor(images=[SHAPES[4:7]], text=[text], do_image_splitting=split).input_ids[0]
    model = vitpack.load(saved.path, tiling=split)
    assert model.expand_prompt(saved.tokenizer(text).input_ids, SHAPES[4:7]).token_ids == list(
        expected
    )


def test_internvl_frames_an_images_tiles(zoo):
    saved, image = zoo("internvl"), SHAPES[4]
    slots = "<ctx>" * 4 * int(saved.pixels([image])["num_patches"][0])
    prompt = vitpack.load(saved.path).expand_prompt(saved.tokenizer("a<ctx>b").input_ids, image)
    assert prompt.token_ids == saved.tokenizer(f"a<img>{slots}</img>b").input_ids


@pytest.mark.parametrize(
    ("name", "setting"), [("idefics3", "do_image_splitting"), ("internvl", "crop_to_patches")]
)
def test_without_tiling(zoo, name, setting):
    saved = zoo(name)
    whole = replace(
        saved, processor=type(saved.processor).from_pretrained(saved.path, **{setting: False})
    )
    model = vitpack.load(saved.path, precision="float32", tiling=False)
    assert_close(model.image_features(SHAPES), list(map(whole.features, SHAPES)))


def test_onevision_with_several_images_in_a_prompt(zoo):
    saved = zoo("onevision")
    with torch.no_grad():
        expected = saved.model.model.get_image_features(**saved.pixels([SHAPES])).pooler_output
    model = vitpack.load(saved.path, precision="float32", tiling=False)
    assert_close(model.image_features(SHAPES), expected)
    inputs = {key: saved.pixels([SHAPES])[key] for key in ("pixel_values", "image_sizes")}
    assert_close(model.image_features(**inputs), expected)
    assert vitpack.load(saved.path, tiling=None).image_size is None
    assert len(model.expand_prompt([IMAGE_TOKEN] * 2, SHAPES[:2]).token_ids) == 2 * len(expected[0])
    tiled = vitpack.load(saved.path)
    for count in (2, 3):
        with pytest.raises(vitpack.InputError, match="tiling=False"):
            tiled.expand_prompt([IMAGE_TOKEN] * count, SHAPES[:count])


def test_selections_span_all_tiles(zoo):
    saved, model = zoo("llava-next"), vitpack.load(zoo("llava-next").path, precision="float32")
    with torch.no_grad():
        pixels = saved.pixels(SHAPES[4:5])["pixel_values"][0]
        states = saved.tower(pixels, output_hidden_states=True).hidden_states[2]
    patches = states[:, 1:].flatten(0, 1)
    expected = {"all": states.flatten(0, 1), "class": states[:, 0], "patches": patches}
    for select, rows in (expected | {"mean": patches.mean(0)[None]}).items():
        assert_close(model.image_features(SHAPES[4], layers=[2], select=select), [rows])
    with pytest.raises(vitpack.VitpackError, match='select="mean"'):
        model.embed_images(SHAPES[4])
