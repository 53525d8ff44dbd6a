"""Counting image tokens, and expanding prompts."""

import pytest
import torch
import transformers as hf
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.pictures import AWKWARD, encode, picture
from support.zoo import ALL, IMAGE_TOKEN, VLMS
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size
from transformers.models.siglip2.image_processing_pil_siglip2 import (
    get_image_size_for_max_num_patches,
)

import vitpack
from vitpack.inputs.images import sizing
from vitpack.spec import LongSideCap, PatchBudget, Preprocessing

SIDES = st.integers(1, 400) | st.sampled_from([1, 14, 28, 111, 112, 113, 3000])
WIDE = vitpack.Size(width=42, height=28)


@pytest.mark.parametrize("name", ALL)
def test_counts_equal_feature_rows_and_placeholders(zoo, name):
    model = vitpack.load(zoo(name).path)
    marker = model._spec.placeholders.image_token

    @settings(max_examples=15)
    @given(
        st.lists(st.tuples(SIDES, st.integers(1, 400), st.integers(1, 8)), min_size=1, max_size=3)
    )
    def check(drawn):
        assume("qwen" not in name or all(max(w, h) <= 200 * min(w, h) for w, h, _ in drawn))
        images = [encode(picture(w, h), "JPEG", orientation) for w, h, orientation in drawn]
        sizes = [
            vitpack.Size(width=h, height=w) if o > 4 else vitpack.Size(width=w, height=h)
            for w, h, o in drawn
        ]
        rows = [len(features) for features in model.image_features(images)]
        assert list(map(model.count_image_tokens, images)) == rows
        assert list(map(model.count_image_tokens, sizes)) == rows
        assert max(rows) <= model.max_image_tokens
        if name in VLMS and not (model._spec.placeholders.tiled_only_alone and len(images) > 1):
            prompt = model.expand_prompt([3, *[marker] * len(images), 4], images)
            assert list(map(len, prompt.image_positions)) == rows
            slots = [at for at, token in enumerate(prompt.token_ids) if token == marker]
            assert [at for own in prompt.image_positions for at in own] == slots
            assert model.expand_prompt(prompt.token_ids, sizes) == prompt

    check()
    size = model.largest_image_size
    assert len(model.image_features(picture(size.width, size.height))[0]) == model.max_image_tokens


@settings(max_examples=300)
@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([1, 30, 256, 729, 1024]))
def test_sizes_agree_with_the_reference(width, height, budget):
    def ours(rule):
        size = sizing.resized_size(
            vitpack.Size(width=width, height=height), Preprocessing(rule, 2, (), ())
        )
        return size.height, size.width

    assert ours(PatchBudget(budget, 16)) == get_image_size_for_max_num_patches(
        height, width, 16, budget
    )
    image = torch.empty(3, height, width, device="meta")
    expected = get_resize_output_image_size(image, 1540, 28, "channels_first")
    assert ours(LongSideCap(1540, 28)) == tuple(max(28, side) for side in expected)


@pytest.mark.parametrize("budget", [1, 7, 256, 577, 729, 1024])
def test_the_largest_size_fills_any_budget(zoo, budget):
    assert vitpack.load(zoo("naflex").path, max_patches=budget).max_image_tokens == budget


def test_pixtrals_rows(zoo):
    prompt = vitpack.load(zoo("llava-pixtral").path).expand_prompt([1, IMAGE_TOKEN, 2], [WIDE])
    row = [IMAGE_TOKEN] * 3
    assert prompt.token_ids == [1, *row, 12, *row, 13, 2]
    assert prompt.image_positions == [[1, 2, 3, 5, 6, 7]]
    merged = vitpack.load(zoo("mistral3").path).expand_prompt(
        [IMAGE_TOKEN], vitpack.Size(width=1, height=1)
    )
    assert merged.token_ids == [IMAGE_TOKEN, 13]


@pytest.mark.parametrize("text", ["the <boi> cat", "a\n<boi>\nb", "<boi><boi>", "a\n\n<boi>"])
def test_gemmas_markers_agree_with_its_processor(zoo, text):
    saved, images = zoo("gemma3"), AWKWARD[: text.count("<boi>")]
    processor = hf.Gemma3Processor(saved.processor, saved.tokenizer, image_seq_length=4)
    expected = processor(images=[images], text=[text])["input_ids"][0]
    ours = vitpack.load(saved.path).expand_prompt(saved.tokenizer(text).input_ids, images)
    assert ours.token_ids == list(expected)


def test_blip2_uses_its_query_count(zoo):
    prompt = vitpack.load(zoo("blip2").path).expand_prompt(torch.tensor([[IMAGE_TOKEN, 2]]), WIDE)
    assert prompt.token_ids == [IMAGE_TOKEN] * 7 + [2]


def test_overrides(zoo):
    model = vitpack.load(zoo("clip").path)
    assert model.expand_prompt([9], WIDE, image_token_id=9).token_ids == [9] * 17
    assert model.expand_prompt(
        [9, 9], [WIDE] * 2, image_token_id=9, tokens_per_image=2
    ).image_positions == [[0, 1], [2, 3]]
    with pytest.raises(vitpack.InputError, match="image_token_id="):
        model.expand_prompt([9], WIDE)


@pytest.mark.parametrize("name", ["llava", "mistral3", "gemma3"])
@pytest.mark.parametrize(("markers", "images"), [(0, 1), (1, 0), (1, 2), (3, 2)])
def test_markers_must_match_images(zoo, name, markers, images):
    model = vitpack.load(zoo(name).path)
    ids = [5, *[model._spec.placeholders.image_token] * markers]
    with pytest.raises(vitpack.InputError, match=f"{markers} image markers.*for {images} images"):
        model.expand_prompt(ids, [WIDE] * images)


def test_a_bare_pair_is_refused(zoo):
    model = vitpack.load(zoo("llava").path)
    calls = [
        lambda: model.count_image_tokens((640, 480)),
        lambda: model.expand_prompt([IMAGE_TOKEN], [(640, 480)]),
        lambda: model.expand_prompt([IMAGE_TOKEN], (640, 480)),
    ]
    for call in calls:
        with pytest.raises(vitpack.InputError, match=r"vitpack\.Size"):
            call()
