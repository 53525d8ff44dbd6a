"""Tokenizing, `text_features`, and the folders of diffusion pipelines."""

import json
import subprocess
import sys
import tracemalloc
import unicodedata
from dataclasses import replace

import pytest
import torch
import transformers as hf
from hypothesis import example, given
from hypothesis import strategies as st
from support import vocabularies
from support import zoo as zoo_module
from support.editing import copy_of
from support.measures import assert_close
from support.pictures import AWKWARD
from support.vocabularies import TEXTS

import vitpack
from vitpack.inputs.texts import gemma_vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:a text was cut")


def load(path, **options):
    return vitpack.load(path, precision="float32", **options)


@pytest.mark.parametrize("name", ["clip", "siglip", "naflex"])
def test_tokenizers_agree_with_the_reference(zoo, name):
    saved, encoder = zoo(name), load(zoo(name).path)._info.texts
    pieces = st.sampled_from(
        ["<|endoftext|>", "</s>", "'ll", "  ", "!", "É", "cat", "\n", "12", "_"]
    )

    @given(st.text(max_size=100) | st.lists(pieces | st.text(max_size=3)).map("".join))
    def check(text):
        composed = unicodedata.normalize("NFC", text)
        assert encoder.pad(encoder.tokenize(text)[0]) == saved.ids([composed])[0].tolist()

    check()


@pytest.mark.parametrize("name", ["clip", "siglip", "naflex"])
def test_normal_forms_give_one_vector(zoo, name):
    texts = ["café au lait", "한국어 が", "a ≠ b", "Tiếng Việt", "İstanbul"]
    model, decomposed = load(zoo(name).path), [unicodedata.normalize("NFD", t) for t in texts]
    assert_close(model.embed_texts(decomposed, normalize=False), zoo(name).text_vectors(texts))


PIECES = ["a cat ", "the", " ", "\n", "\u3000", "!", ".", "'", "\x01", "\x1c", "\u200b", "\u2581", "東京", "0", "Σ", "e\u0301", "</s>", "<eos>", "<|endoftext|>"]  # fmt: skip
LONG_TEXTS = st.lists(
    st.tuples(
        st.sampled_from(PIECES) | st.lists(st.sampled_from(PIECES), max_size=3).map("".join),
        st.sampled_from([1, 2, 70, 1023, 1024, 3000]),
    ),
    min_size=2,
    max_size=8,
).map(lambda runs: "".join(piece * times for piece, times in runs))


@pytest.mark.parametrize("name", ["clip", "siglip", "naflex"])
def test_a_long_text_has_the_ids_of_tokenizing_it_whole(zoo, name):
    tokenizer = load(zoo(name).path)._info.texts.tokenizer()

    @given(LONG_TEXTS, st.sampled_from([8, 16]))
    @example("</s>" + " " * 3000 + "\x01 " + "!" * 3000 + "a", 8)
    @example("aΣ" + "." * 1500 + "!" + "." * 1500 + "a", 8)
    @example("a" + "!" * 1500 + " " + "!" * 1500 + "cat", 8)
    @example(" " * 1022 + "<|endoftext|></s><eos>", 8)
    def check(text, positions):
        whole = [*tokenizer.start, *tokenizer.split(unicodedata.normalize("NFC", text))]
        expected = [*whole[: positions - 1], tokenizer.end], len(whole) >= positions
        assert tokenizer.encode(text, positions) == expected

    check()


@pytest.mark.parametrize("name", ["clip", "siglip", "naflex"])
@pytest.mark.parametrize("piece", ["a cat ", "a", "東", " \n", "!", "\x01"])
def test_the_cost_of_a_text_follows_the_model(zoo, name, piece):
    preparer, lengths = load(zoo(name).path)._info.texts, []
    whole = preparer.tokenizer()
    counting = replace(whole, split=lambda text: lengths.append(len(text)) or whole.split(text))
    text = piece * (2_000_000 // len(piece)) + " cat"
    tracemalloc.start()
    try:
        replace(preparer, tokenizer=lambda: counting).tokenize(text)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(lengths) < 20_000 and peak < len(text)


@pytest.fixture
def twins(zoo, tmp_path, monkeypatch):
    folder = copy_of(zoo("naflex"), tmp_path / "model")
    vocabularies.add_twin(folder, monkeypatch)
    return folder


@pytest.fixture
def slow_reads(monkeypatch):
    reads, read = [], gemma_vocabulary._read_json
    monkeypatch.setattr(
        gemma_vocabulary, "_read_json", lambda path, lower: reads.append(path) or read(path, lower)
    )
    return reads


def test_tokenizer_json_is_read_once_a_text_needs_it(zoo, twins, slow_reads):
    tokenize = load(twins)._info.texts.tokenize
    texts = [*TEXTS, "a <eos> cat\n\n\n", "ΟΔΟΣ İ", "a <EOS> cat", "<Pad>"]
    ours = [(tokenize(text), len(slow_reads)) for text in texts]
    assert [reads for _, reads in ours] == [0] * (len(texts) - 2) + [1, 1]
    assert [ids for ids, _ in ours] == list(
        map(load(zoo("naflex").path)._info.texts.tokenize, texts)
    )


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_an_unknown_pair_of_files_is_not_trusted(twins, slow_reads, name):
    (twins / name).write_bytes((twins / name).read_bytes() + b" ")
    load(twins)._info.texts.tokenize("a cat")
    assert len(slow_reads) == 1


def test_tokenizer_json_is_lost_before_it_is_needed(twins):
    tokenize = load(twins)._info.texts.tokenize
    tokenize("a cat")
    (twins / "tokenizer.json").unlink()
    with pytest.raises(vitpack.CheckpointError, match="cannot be read"):
        tokenize("<EOS>")


def test_libraries_are_imported_only_when_used():
    modules = "import sys, vitpack.inputs.texts.tokenizing, vitpack.inputs.images.fitting; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", modules], text=True).split()
    assert not {"tokenizers", "sentencepiece", "torch"} & set(loaded)


@pytest.mark.parametrize("name", ["clip", "siglip", "naflex"])
def test_a_long_text_is_cut_alone_and_keeps_its_end(zoo, name):
    saved, texts = zoo(name), ["a cat " * 200, *TEXTS * 30]
    with pytest.warns(UserWarning, match="a text was cut"):
        ours = load(saved.path).embed_texts(texts, normalize=False)
    assert saved.ids(texts)[0, -1] == saved.tokenizer.eos_token_id
    assert_close(ours, saved.text_vectors(texts))


@pytest.mark.parametrize("name", zoo_module.WITH_TEXT)
def test_features_at_every_position_and_layer(zoo, name, device):
    saved, model = zoo(name), load(zoo(name).path, device=device)
    expected = saved.model.text_model(saved.ids(TEXTS), output_hidden_states=True)
    assert_close(model.text_features(TEXTS).hidden, expected.last_hidden_state)
    earlier = model.text_features(TEXTS, layers=[-2])
    assert_close(earlier.hidden, expected.hidden_states[-2])
    assert_close(earlier.pooled, saved.text_vectors(TEXTS))
    assert_close(
        model.text_features(TEXTS, layers="all").hidden, torch.cat(expected.hidden_states, 2)
    )
    normed = saved.model.text_model.final_layer_norm(expected.hidden_states[-2])
    assert_close(model.text_features(TEXTS, layers=[-2], final_norm=True).hidden, normed)


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_an_attention_mask(zoo, name, device):
    saved, model = zoo(name), load(zoo(name).path, device=device)
    ids = saved.ids(TEXTS)
    mask = (torch.arange(ids.shape[1]) < torch.tensor([[9], [1], [77], [20], [3], [40]])).long()
    expected = saved.model.get_text_features(input_ids=ids, attention_mask=mask)
    ours = model.text_features(input_ids=ids, attention_mask=mask)
    assert_close(ours.hidden, expected.last_hidden_state)
    assert_close(ours.pooled, expected.pooler_output)
    vectors = model.embed_texts(input_ids=ids, attention_mask=mask, normalize=False)
    assert_close(vectors, expected.pooler_output)


@pytest.mark.parametrize("name", ["siglip", "naflex", "clip", "clip-legacy"])
@pytest.mark.parametrize("padding", [False, "longest"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_tokenizers_own_output_gives_the_texts_vector(zoo, name, padding, masked):
    saved, model, texts = zoo(name), load(zoo(name).path), TEXTS[:5]
    given = saved.tokenizer(texts, padding=padding, return_attention_mask=masked)
    assert max(map(len, given.input_ids)) < saved.ids(texts).shape[1]
    assert_close(model.embed_texts(**given, normalize=False), saved.text_vectors(texts))
    if "clip" not in name:
        ours = model.text_features(**given)
        assert_close(ours.hidden, saved.model.text_model(saved.ids(texts)).last_hidden_state)
        assert_close(ours.pooled, saved.text_vectors(texts))


def test_short_ids_are_refused_where_no_tokenizer_can_pad_them(zoo):
    saved = zoo("siglip")
    config, weights = saved.model.config.to_dict(), saved.model.state_dict()
    model = vitpack.from_weights(config, weights, precision="float32")
    ours = model.embed_texts(input_ids=saved.ids(TEXTS), normalize=False)
    assert_close(ours, saved.text_vectors(TEXTS))
    with pytest.raises(vitpack.InputError, match="max_length=48"):
        model.embed_texts(input_ids=saved.tokenizer("a cat").input_ids)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["clip", "clip-legacy"])
def test_ids_with_no_end_token_have_states_but_no_pooled_vector(zoo, name):
    saved, model = zoo(name), load(zoo(name).path)
    ids = saved.ids(["a", "a photo of a cat"])[:, :4]
    ours = model.text_features(input_ids=ids)
    assert_close(ours.hidden, saved.model.text_model(ids).last_hidden_state)
    assert ours.pooled is None
    with pytest.raises(vitpack.InputError, match=r"input 1.*lack the end token"):
        model.embed_texts(input_ids=ids)


@pytest.mark.parametrize("masked", [False, True])
def test_clip_stays_causal(zoo, masked, device):
    ids = zoo("clip").ids(["a cat and a dog", "a cat and the fox"])
    mask = {"attention_mask": (torch.arange(77) < 30).expand(2, -1)} if masked else {}
    first, second = (
        load(zoo("clip").path, device=device).text_features(input_ids=ids, **mask).hidden
    )
    shared = int((ids[0] != ids[1]).int().argmax())
    assert_close([first[:shared]], [second[:shared]], 1e-6)
    assert not torch.allclose(first[shared + 1], second[shared + 1], atol=1e-2)


def test_edited_embeddings_and_positions(zoo, device):
    saved, model = zoo("clip"), load(zoo("clip").path, device=device)
    ids, other = saved.ids(["a cat", "a dog"]), saved.ids(["the cat", "the dog"])
    edited = model.token_embeddings(ids)
    edited[:, 1] = model.token_embeddings(other[:, 1])
    positions = torch.arange(77).flip(0)[None]
    expected = saved.model.get_text_features(input_ids=other, position_ids=positions)
    tensors = {"input_ids": ids, "inputs_embeds": edited, "position_ids": positions}
    assert_close(model.text_features(**tensors).hidden, expected.last_hidden_state)
    assert_close(model.embed_texts(**tensors, normalize=False), expected.pooler_output)


def test_without_the_last_block_there_is_no_pooled_vector(zoo):
    saved = zoo("clip")
    ours = load(saved.path, num_layers=1).text_features(TEXTS, layers=[-2])
    expected = saved.model.text_model(saved.ids(TEXTS), output_hidden_states=True).hidden_states[-2]
    assert_close(ours.hidden, expected)
    assert ours.pooled is None


def test_a_diffusers_folder(zoo, tmp_path):
    """As SDXL has it: vocabulary files only, `!` as padding, .fp16 weights and a projection."""
    tokenizer, folder = vocabularies.clip(pad="!"), tmp_path / "tokenizer_2"
    config = hf.CLIPTextConfig(
        **zoo_module.TEXT, vocab_size=len(tokenizer), eos_token_id=2, projection_dim=50
    )
    text = zoo_module.randomise(hf.CLIPTextModelWithProjection(config)).half()
    text.save_pretrained(tmp_path / "text_encoder_2", variant="fp16")
    vocabularies.clip().save_pretrained(tmp_path / "tokenizer")
    folder.mkdir()
    tokenizer.backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<|endoftext|>"}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"pad_token": "!"}))
    reference = hf.CLIPTokenizer.from_pretrained(folder)
    ids = reference(TEXTS, padding="max_length", max_length=77, return_tensors="pt").input_ids
    assert ids[0, -1] == 0
    expected = text.float()(ids, output_hidden_states=True)
    ours = load(tmp_path, subfolder="text_encoder_2").text_features(TEXTS, layers=[-2])
    assert_close(ours.hidden, expected.hidden_states[-2])
    assert_close(ours.pooled, expected.text_embeds)

    config = hf.CLIPVisionConfig(**zoo_module.FIXED, projection_dim=50)
    vision = zoo_module.randomise(hf.CLIPVisionModelWithProjection(config))
    vision.save_pretrained(tmp_path / "image_encoder")
    processor = hf.CLIPImageProcessorPil(size=70, crop_size=59, image_mean=[0.1] * 3)
    processor.save_pretrained(tmp_path / "feature_extractor")
    expected = vision(**processor(AWKWARD, return_tensors="pt")).image_embeds
    assert_close(
        load(tmp_path, subfolder="image_encoder").embed_images(AWKWARD, normalize=False), expected
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": ["a", None]}, "input 1: a text is a str"),
        ({"texts": b"a"}, "a text is a str"),
        ({"texts": ["\ud800"]}, "not valid Unicode"),
        ({"input_ids": [[1, 99999]]}, "input_ids must be from 0 to"),
        ({"input_ids": [[1.5, 2]]}, "whole numbers"),
        ({"input_ids": [[1] * 78]}, "more than the model's 77"),
        ({"input_ids": [[1, 2, 3]]}, "lack the end token"),
        ({"attention_mask": [[1]]}, "either texts or input_ids="),
    ],
)
def test_bad_texts(zoo, arguments, message):
    with pytest.raises(vitpack.InputError, match=message):
        load(zoo("clip").path).embed_texts(**arguments)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"attention_mask": [[0, 1, 1]]}, "ones and then zeros"),
        ({"attention_mask": [[1, 1]]}, "as many rows and positions"),
        ({"position_ids": [[0, 1, 48]]}, "position_ids must be from 0 to 47"),
        ({"inputs_embeds": torch.zeros(1, 3, 5)}, r"\[n, length, 96\]"),
        ({"position_ids": [[0, 1, 2]]}, "padded to 48"),
        ({"inputs_embeds": torch.zeros(1, 3, 96)}, "padded to 48"),
    ],
)
def test_bad_tensors(zoo, tensors, message):
    with pytest.raises(vitpack.InputError, match=message):
        load(zoo("siglip").path).text_features(input_ids=[[5, 6, 1]], **tensors)
