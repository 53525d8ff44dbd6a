"""The options of `image_features`, and tensors in place of images."""

from unittest import mock

import numpy as np
import pytest
import torch
from support.measures import assert_close
from support.pictures import AWKWARD, picture
from support.zoo import FAMILIES

import vitpack
from vitpack.nn import transformer

IMAGE = AWKWARD[0]


def load(zoo, name, **options):
    return vitpack.load(zoo(name).path, precision="float32", **options)


@pytest.mark.parametrize("name", [*FAMILIES, "llava", "hunyuan"])
def test_layers_are_the_references_hidden_states(zoo, name, device):
    model, (_, states, _) = load(zoo, name, device=device), zoo(name).tower_outputs(IMAGE)
    assert_close(model.image_features([IMAGE], layers="all"), [torch.cat(states, 1)])
    for layers in ([-1], [0], [-2, 3, -4, -2]):
        expected = torch.cat([states[layer] for layer in layers], 1)
        assert_close(model.image_features([IMAGE], layers=layers), [expected])


def test_layers_can_be_any_iterable_with_an_order(zoo):
    model, (_, states, _) = load(zoo, "siglip"), zoo("siglip").tower_outputs(IMAGE)
    for layers in (range(2, 0, -1), iter([2, 1]), np.array([2, 1])):
        expected = torch.cat([states[2], states[1]], 1)
        assert_close(model.image_features([IMAGE], layers=layers), [expected])
    for layers in ({2, 1}, [], "21", b"\x01", 1.5):
        with pytest.raises(vitpack.InputError, match="a list of whole numbers"):
            model.image_features([IMAGE], layers=layers)


@pytest.mark.parametrize("name", ["clip", "siglip", "blip"])
def test_the_final_norm_is_applied_only_where_asked(zoo, name):
    model, (last, states, _) = load(zoo, name), zoo(name).tower_outputs(IMAGE)
    norm = zoo(name).tower.post_layernorm
    both = model.image_features(IMAGE, layers=[1, -1], final_norm=True)
    assert_close(both, [torch.cat([norm(states[1]), norm(states[-1])], 1)])
    assert_close(model.image_features(IMAGE, final_norm=False), [states[-1]])
    assert_close(model.image_features(IMAGE), [states[-1] if name == "clip" else norm(states[-1])])
    assert torch.equal(last, states[-1]) == (name == "clip")


@pytest.mark.parametrize(
    ("name", "has_class"),
    [("clip", True), ("llava-padded", True), ("llava", False), ("siglip", False)],
)
def test_select(zoo, name, has_class):
    model, rows = load(zoo, name), zoo(name).features(IMAGE)
    assert_close(model.image_features(IMAGE, select="patches"), [rows[int(has_class) :]])
    assert_close(model.image_features(IMAGE, select="mean"), [rows[int(has_class) :].mean(0, True)])
    if has_class:
        assert_close(model.image_features(IMAGE, select="class"), [rows[:1]])
    else:
        with pytest.raises(vitpack.InputError, match="no class token"):
            model.image_features(IMAGE, select="class")


def test_padding_rows_are_not_patches(zoo):
    rows, real = zoo("hunyuan").features(IMAGE), len(zoo("hunyuan").tower_outputs(IMAGE)[0])
    assert real < len(rows) == 30
    assert_close(load(zoo, "hunyuan").image_features(IMAGE, select="patches"), [rows[:real]])


def test_clips_class_token_sees_the_image(zoo):
    first, second = load(zoo, "clip").image_features(
        [picture(seed=1), picture(seed=2)], select="class"
    )
    assert (first - second).norm() > 0.05 * first.norm()


@pytest.mark.parametrize(
    ("name", "options", "blocks"), [("llava", {}, 2), ("clip", {"layers": [1, 0]}, 1)]
)
def test_blocks_that_nothing_needs_do_not_run(zoo, monkeypatch, name, options, blocks):
    calls, run = [], transformer.Block.__call__
    monkeypatch.setattr(transformer.Block, "__call__", lambda *a: calls.append(1) or run(*a))
    load(zoo, name).image_features(IMAGE, **options)
    assert len(calls) == blocks


@pytest.mark.parametrize("name", [*FAMILIES, "llava", "mistral3", "hunyuan"])
def test_the_reference_processors_padded_batch(zoo, name, device):
    saved, images = zoo(name), AWKWARD[:3]
    ours = load(zoo, name, device=device).image_features(**saved.pixels(images))
    assert_close(ours, list(map(saved.features, images)))


def test_a_list_of_pixel_tensors(zoo):
    saved = zoo("pixtral")
    tensors = [saved.pixels([image])["pixel_values"][0].requires_grad_() for image in AWKWARD]
    ours = load(zoo, "pixtral").image_features(pixel_values=tensors)
    assert_close(ours, list(map(saved.features, AWKWARD)))
    assert not ours[0].requires_grad and not ours[0].is_inference()


@pytest.mark.parametrize("name", ["clip", "siglip", "blip"])
@pytest.mark.parametrize(("height", "width"), [(42, 98), (100, 30), (28, 112), (14, 14)])
def test_interpolated_positions(zoo, name, height, width):
    saved, pixels = zoo(name), torch.randn(2, 3, height, width)
    expected = saved.tower(pixels, interpolate_pos_encoding=True).last_hidden_state
    assert_close(load(zoo, name).image_features(pixel_values=pixels, interpolate=True), expected)
    sized = load(zoo, name, image_size=vitpack.Size(width=width, height=height))
    assert_close(sized.image_features(pixel_values=pixels), expected)
    assert sized.image_features(IMAGE)[0].shape == expected[0].shape
    with pytest.raises(vitpack.InputError, match="interpolate=True"):
        load(zoo, name).image_features(pixel_values=pixels)


def test_image_size_changes_the_preprocessing_too(zoo):
    saved = zoo("clip")
    options = {"size": {"shortest_edge": 84}, "crop_size": {"height": 84, "width": 84}}
    pixels = saved.processor([IMAGE], return_tensors="pt", **options).pixel_values
    expected = saved.tower(pixels, interpolate_pos_encoding=True).last_hidden_state
    model = load(zoo, "clip", image_size=84)
    assert_close(model.image_features([IMAGE]), expected)
    assert model.image_size == vitpack.Size(width=84, height=84)


def test_max_patches(zoo):
    saved = zoo("naflex")
    inputs = saved.processor([IMAGE], max_num_patches=70, return_tensors="pt")
    expected = saved.tower(**inputs).pooler_output
    assert_close(
        load(zoo, "naflex", max_patches=70).embed_images([IMAGE], normalize=False), expected
    )


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("clip", {"images": IMAGE, "layers": [4]}, "layer 4 is out of range.*-4 to 3"),
        ("clip", {"images": IMAGE, "layers": [-5]}, "out of range"),
        ("clip", {"images": IMAGE, "layers": []}, "layers must be"),
        ("clip", {"images": IMAGE, "layers": "last"}, "layers must be"),
        ("clip", {"images": IMAGE, "select": "max"}, "select must be"),
        ("pixtral", {"images": IMAGE, "final_norm": True}, "no final norm"),
        ("clip", {}, "either images or pixel_values="),
        ("clip", {"images": IMAGE, "pixel_values": torch.zeros(1, 3, 59, 59)}, "cannot be combined"),
        ("clip", {"images": torch.zeros(1, 3, 59, 59)}, "go in pixel_values="),
        ("clip", {"pixel_value": 1}, "pixel_value= is unknown"),
        ("clip", {"pixel_values": torch.zeros(3, 59, 59)}, r"must be \[n, 3, height, width\]"),
        ("clip", {"pixel_values": torch.zeros(1, 59, 59, 3)}, r"must be \[3, height, width\]"),
        ("clip", {"pixel_values": torch.zeros(1, 3, 59, 59, dtype=torch.uint8)}, "normalised floats"),
        ("clip", {"pixel_values": torch.full((1, 3, 59, 59), torch.nan)}, "not finite"),
        ("pixtral", {"pixel_values": torch.zeros(1, 3, 9, 59)}, "14-pixel squares"),
        ("pixtral", {"pixel_values": torch.zeros(1, 3, 28, 28), "image_sizes": [[42, 28]]}, "larger than"),
        ("mistral3", {"pixel_values": torch.zeros(1, 3, 42, 56)}, "28-pixel squares"),
        ("naflex", {"pixel_values": torch.zeros(1, 30, 588)}, "with spatial_shapes"),
        ("naflex", {"pixel_values": torch.zeros(1, 30, 588), "spatial_shapes": [[6, 6]]}, "36 or more"),
    ],
)  # fmt: skip
def test_bad_arguments(zoo, name, arguments, message):
    with pytest.raises(vitpack.InputError, match=message):
        load(zoo, name).image_features(**arguments)


@pytest.mark.parametrize("name", ["pixtral", "mistral3", "paligemma"])
def test_no_pooled_output(zoo, name):
    model = load(zoo, name)
    assert model.dim is None
    with pytest.raises(vitpack.VitpackError, match='select="mean"'):
        model.embed_images(IMAGE)


@pytest.mark.parametrize("name", ["llava", "llava-siglip"])
def test_a_vlms_vector_is_its_towers_pooled_output(zoo, name):
    vectors = load(zoo, name).embed_images([IMAGE], normalize=False)
    assert_close(vectors, zoo(name).tower_outputs(IMAGE)[2])


@pytest.mark.parametrize(("name", "has_table"), [("pixtral", False), ("naflex", True)])
def test_a_rotary_tower_keeps_no_rows_for_each_size(zoo, name, has_table):
    model = vitpack.load(zoo(name).path)
    embedding = model._engine.towers.image().embedding
    embedding._constant_rows = mock.Mock(wraps=embedding._constant_rows)
    model.image_features(AWKWARD)
    assert embedding._constant_rows.called == has_table
