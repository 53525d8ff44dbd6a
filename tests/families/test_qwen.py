"""What is particular to the Qwen towers: sizes by area, grids, windows and packed pixels."""

import json
import shutil
import sys
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from support.measures import assert_close
from support.pictures import AWKWARD, picture
from support.qwens import MAKERS
from support.saved import IMAGE_TOKEN, randomise
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize
from transformers.vision_utils import get_vision_position_ids, get_vision_window_index

import vitpack
from vitpack.inputs.images import sizing
from vitpack.nn.image_tower import window_order
from vitpack.spec import AreaBounds, Grid, Preprocessing

SIDES = st.integers(1, 300) | st.integers(1, 9000) | st.integers(0, 60).map(lambda n: 14 + 28 * n)
BOUNDS = [(3136, 1003520), (3136, 12845056), (200704, 200704), (65536, 70000), (100, 500)]


@settings(max_examples=600)
@given(SIDES, SIDES, st.sampled_from(BOUNDS), st.sampled_from([28, 32]))
def test_sizes_agree_with_the_reference_and_none_passes_the_largest(width, height, bounds, unit):
    rule, size = (
        Preprocessing(AreaBounds(*bounds, unit), 3, (), ()),
        vitpack.Size(width=width, height=height),
    )
    try:
        expected = smart_resize(height, width, unit, *bounds)
    except ValueError:
        with pytest.raises(vitpack.InputError, match="200 times"):
            sizing.resized_size(size, rule)
        return
    ours, largest = (sizing.resized_size(s, rule) for s in (size, sizing.largest_size(rule)))
    assert (ours.height, ours.width) == expected
    assert ours.height * ours.width <= largest.height * largest.width


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=3))
def test_windows_hold_the_references_patches(cells):
    shapes = torch.tensor([(1, 2 * rows, 2 * columns) for rows, columns in cells])
    index, bounds = get_vision_window_index(shapes, 2, 112, 14)
    expected = get_vision_position_ids(shapes, 2).view(-1, 4, 2)[index].flatten(0, 1).tolist()
    grids = [Grid(rows, columns) for _, rows, columns in shapes.tolist()]
    order, windows = window_order(grids, 8)
    places = [list(divmod(n, grid.columns)) for grid in grids for n in range(grid.area)]
    assert [*windows.starts, len(order)] == bounds.tolist()
    for start, end in pairwise(bounds):
        assert [places[row] for row in order[start:end]] == sorted(expected[start:end])


@pytest.mark.parametrize("name", MAKERS)
def test_the_processors_own_tensors(zoo, name):
    saved, model = zoo(name), vitpack.load(zoo(name).path, precision="float32")
    inputs = saved.pixels(AWKWARD)
    assert_close(model.image_features(**inputs), list(map(saved.features, AWKWARD)))
    assert np.array_equal(model.image_grid_thw(AWKWARD), inputs["image_grid_thw"])


def test_a_clips_tensors_are_not_taken_for_images(zoo):
    model, inputs = vitpack.load(zoo("qwen2").path), zoo("qwen2").pixels(AWKWARD[:1])
    moving = inputs["pixel_values"] + torch.arange(1176.0)
    frames = inputs["image_grid_thw"] * torch.tensor([2, 1, 1])
    for change in ({"pixel_values": moving}, {"image_grid_thw": frames}):
        with pytest.raises(vitpack.InputError, match="use video_features"):
            model.image_features(**inputs | change)


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3"])
@torch.no_grad()
def test_the_language_model_gives_the_same_logits(zoo, name):
    """With nothing but our features, grids and placeholders, joined and split as vLLM does."""
    saved, model = zoo(name), vitpack.load(zoo(name).path, precision="float32")
    images = [AWKWARD[4], AWKWARD[1]]
    prompt = model.expand_prompt([1, IMAGE_TOKEN, 2, IMAGE_TOKEN, 3], images)
    ids = torch.tensor([prompt.token_ids])
    is_image, whole = ids == IMAGE_TOKEN, saved.model.model
    expected = whole(ids, mm_token_type_ids=is_image.int(), **saved.pixels(images))

    main, *extras = torch.cat(model.image_features(images)).split(96, dim=1)
    grids = torch.from_numpy(model.image_grid_thw(images))
    positions, _ = whole.get_rope_index(ids, is_image.int(), image_grid_thw=grids)
    rows = whole.get_input_embeddings()(ids).masked_scatter(is_image[..., None], main)
    deep = {"visual_pos_masks": is_image, "deepstack_visual_embeds": extras} if extras else {}
    ours = whole.language_model(inputs_embeds=rows, position_ids=positions, **deep)
    assert_close(ours.last_hidden_state, expected.last_hidden_state)


def test_hidden_states_are_in_raster_order(zoo):
    saved, image = zoo("qwen2"), AWKWARD[4]
    inputs = saved.pixels([image])
    with torch.no_grad():
        states = saved.model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"])
    rows, columns = get_vision_position_ids(inputs["image_grid_thw"], 2).T
    (ours,) = vitpack.load(saved.path, precision="float32").image_features(image, layers=[-1])
    assert_close([ours[rows * (columns.max() + 1) + columns]], [states.last_hidden_state])


@pytest.mark.parametrize(
    ("options", "bounds"),
    [
        ({"max_pixels": 9000}, (3136, 9000)),
        ({"max_pixels": 2000}, (2000, 2000)),
        ({"min_pixels": 20000}, (20000, 34000)),
        ({"min_pixels": 50000, "max_pixels": 90000}, (50000, 90000)),
    ],
)
def test_pixel_bounds_can_be_set(zoo, tmp_path, options, bounds):
    images = [*AWKWARD, picture(500, 400)]
    processor = hf.Qwen2VLImageProcessorPil(min_pixels=bounds[0], max_pixels=bounds[1])
    expected = processor(images).image_grid_thw
    assert np.array_equal(
        vitpack.load(zoo("qwen2").path, **options).image_grid_thw(images), expected
    )

    folder = shutil.copytree(zoo("qwen2").path, tmp_path / "older")  # as the published ones have it
    older = dict(zip(["min_pixels", "max_pixels"], bounds, strict=True))
    (folder / "preprocessor_config.json").write_text(json.dumps(older))
    assert np.array_equal(vitpack.load(folder).image_grid_thw(images), expected)
    (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    assert np.array_equal(vitpack.load(folder, **older).image_grid_thw(images), expected)


def test_the_positions_of_many_sizes_are_not_all_kept(zoo, monkeypatch):
    monkeypatch.setattr("vitpack.nn.patches._CACHED_BYTES", 200_000)
    model = vitpack.load(zoo("qwen3").path, max_pixels=10**6, device="cpu")
    model.image_features(picture(900, 280))
    tracemalloc.start()
    for width in range(280, 900, 28):  # their tables come to 10 MB
        model.image_features(picture(width, 280))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 3e6


def test_refusals(zoo):
    path = zoo("qwen2").path
    with pytest.raises(vitpack.InputError, match="200x131 pixels, over the limit"):
        vitpack.load(path, max_decoded_pixels=9000).image_features(AWKWARD[4])
    for folder, options, message in [
        (path, {"min_pixels": 9000, "max_pixels": 4000}, "more than the 4000"),
        (path, {"image_size": 224}, "fixed-size towers only"),
        (zoo("clip").path, {"min_pixels": 9000}, "Qwen towers only"),
    ]:
        with pytest.raises(vitpack.VitpackError, match=message):
            vitpack.load(folder, **options)


@pytest.mark.parametrize(
    "kind", ["Qwen2_5_VL", "Qwen3VLMoe", "Qwen3_5Moe", "Qwen4", "Qwen4Moe", "Qwen4Exp"]
)
@torch.no_grad()
def test_a_tower_saved_alone(zoo, tmp_path, kind):
    like = zoo("qwen2.5" if kind == "Qwen2_5_VL" else "qwen3")
    settings = like.model.config.vision_config.to_dict()
    config = getattr(hf, f"{kind}VisionConfig")(
        **{k: v for k, v in settings.items() if k != "model_type"}
    )
    name = (
        "Qwen2_5_VisionTransformerPretrainedModel" if kind == "Qwen2_5_VL" else f"{kind}VisionModel"
    )
    tower = randomise(getattr(sys.modules[getattr(hf, f"{kind}Model").__module__], name)(config))
    tower.save_pretrained(tmp_path)
    like.processor.save_pretrained(tmp_path)
    inputs = like.pixels(AWKWARD[4:])
    found = tower(inputs["pixel_values"], inputs["image_grid_thw"])
    expected = torch.cat([found.pooler_output, *found.get("deepstack_features", ())], dim=1)
    assert_close(vitpack.load(tmp_path, precision="float32").image_features(AWKWARD[4]), [expected])
