"""Checkpoints as other programs leave them: other axes, stray heads, added tokens, wrappers."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from support import vocabularies
from support import zoo as zoo_module
from support.editing import as_sentence_transformer, copy_of
from support.measures import assert_close
from support.pictures import AWKWARD
from support.vocabularies import TEXTS

import vitpack

IMAGE = AWKWARD[0]


def load(path):
    return vitpack.load(path, precision="float32")


def with_kernel(saved, tmp_path, change):
    def edit(weights):
        (name,) = (name for name, value in weights.items() if value.ndim == 4)
        weights[name] = change(weights[name]).contiguous()

    return load(copy_of(saved, tmp_path / "model", edit))


@pytest.mark.parametrize("name", ["clip", "siglip", "blip", "blip2", "pixtral", "gemma3"])
def test_a_kernel_with_its_channels_last(zoo, tmp_path, name):
    model = with_kernel(zoo(name), tmp_path, lambda kernel: kernel.permute(0, 2, 3, 1))
    assert_close(model.image_features([IMAGE]), [zoo(name).features(IMAGE)])


@pytest.mark.parametrize(
    "shape", [(144, 14, 3, 14), (144, 3, 7, 28), (144, 12, 7, 7), (14, 14, 3, 144), (144, 588)]
)
def test_any_other_kernel_of_the_right_size_is_refused(zoo, tmp_path, shape):
    model = with_kernel(zoo("clip"), tmp_path, lambda kernel: kernel.reshape(shape))
    with pytest.raises(vitpack.CheckpointError, match=r"patch_embedding\.weight has the shape"):
        model.embed_images(IMAGE)


@pytest.mark.parametrize("name", ["clip", "naflex", "blip", "mistral3", "gemma3", "hunyuan"])
def test_no_weight_can_be_transposed_in_silence(zoo, name):
    path = zoo(name).path
    config = json.loads((path / "config.json").read_text())
    state = load_file(path / "model.safetensors")
    unused = ("language", "lm_head", "wte", ".1.", ".2.", *(["text_"] if name == "blip" else []))
    ours = [k for k, v in state.items() if v.ndim > 1 and not any(part in k for part in unused)]
    oblong = [k for k in ours if state[k].shape[-1] != state[k].shape[-2]]
    assert len(oblong) >= 4
    for key in oblong:
        with pytest.raises(vitpack.CheckpointError, match=f"{key} has the shape"):
            vitpack.from_weights(config, state | {key: state[key].mT})


@pytest.mark.parametrize("prefixed", [False, True])
@pytest.mark.parametrize("kind", [hf.CLIPTextModel, hf.CLIPVisionModel])
def test_a_stray_projection_is_ignored(zoo, tmp_path, kind, prefixed):
    saved, prefix = zoo("clip"), "text_model." if kind is hf.CLIPTextModel else "vision_model."
    saved.model.get_submodule(prefix[:-1]).config.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": [kind.__name__]}))
    state = {
        name if prefixed else name.removeprefix(prefix): value
        for name, value in saved.model.state_dict().items()
        if name.startswith(prefix) or "_model." not in name
    }
    save_file(state, tmp_path / "model.safetensors")
    check_tower(tmp_path, kind, saved)


def check_tower(folder, kind, saved):
    reference, model = kind.from_pretrained(folder), load(folder)
    if kind is hf.CLIPTextModel:
        inputs, embed = {"input_ids": saved.ids(TEXTS)}, model.embed_texts
    else:
        inputs, embed = saved.pixels([IMAGE]), model.embed_images
    assert_close(embed(**inputs, normalize=False), reference(**inputs).pooler_output)


@pytest.mark.parametrize("kind", ["CLIPTextModel", "CLIPVisionModel", "CLIPForImageClassification"])
def test_one_towers_class_in_a_whole_config(zoo, tmp_path, kind):
    folder = copy_of(zoo("clip"), tmp_path / "m", config=lambda c: c | {"architectures": [kind]})
    check_tower(folder, hf.CLIPTextModel if "Text" in kind else hf.CLIPVisionModel, zoo("clip"))


def test_without_a_class_the_weights_decide(zoo):
    saved = zoo("clip")
    config = saved.model.config.text_config.to_dict() | {"architectures": None}
    model = vitpack.from_weights(config, saved.model.state_dict(), precision="float32")
    vectors = model.embed_texts(input_ids=saved.ids(TEXTS), normalize=False)
    assert_close(vectors, saved.text_vectors(TEXTS))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("pad", ["<|endoftext|>", "!"])
@pytest.mark.parametrize("old", [False, True])
def test_an_added_token_does_not_take_over_the_pooling(tmp_path, old, pad):
    tokenizer = vocabularies.clip(pad)
    tokenizer.add_tokens(["<toy>", "<style>"])
    sizes = {**zoo_module.TEXT, "vocab_size": len(tokenizer)}
    config = hf.CLIPTextConfig(**sizes, eos_token_id=tokenizer.eos_token_id)
    reference = zoo_module.randomise(hf.CLIPTextModel(config))
    saved = hf.CLIPTextModel(hf.CLIPTextConfig(**sizes, eos_token_id=2)) if old else reference
    saved.load_state_dict(reference.state_dict())
    saved.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    model = load(tmp_path)
    bare = vitpack.from_weights(saved.config.to_dict(), saved.state_dict(), precision="float32")
    texts = ["a <toy> on a dog", "<style> <toy>", "the dog <style>", "a cat on a dog", ""]
    ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
    expected = reference(ids).pooler_output
    for ours, given in ((model, {"texts": texts}), (model, {"input_ids": ids}), (bare, {"input_ids": ids})):  # fmt: skip
        assert_close(ours.embed_texts(**given, normalize=False), expected)
        assert_close(ours.text_features(**given).pooled, expected)


def test_a_vocabulary_that_begins_with_its_end_token_pools_as_it_was_trained(tmp_path):
    config = hf.CLIPTextConfig(**zoo_module.TEXT, vocab_size=600, eos_token_id=2)
    reference = zoo_module.randomise(hf.CLIPTextModel(config))
    reference.save_pretrained(tmp_path)
    ids = torch.tensor([[1, 40, 500, 7, 2], [0, 300, 9, 2, 1]])
    ours = load(tmp_path).embed_texts(input_ids=ids, normalize=False)
    assert_close(ours, reference(ids).pooler_output)


@pytest.mark.parametrize("later", [[], ["Normalize"]])
def test_sentence_transformers_layout(zoo, tmp_path, later):
    saved = zoo("clip")
    model = load(as_sentence_transformer(saved, tmp_path, *later))
    assert_close(model.embed_images([IMAGE], normalize=False), [saved.vector(IMAGE)])
    assert_close(model.embed_texts(TEXTS, normalize=False), saved.text_vectors(TEXTS))


def test_a_module_that_would_change_the_vectors_is_refused(zoo, tmp_path):
    with pytest.raises(vitpack.CheckpointError, match="modules CLIPModel, Router; after"):
        load(as_sentence_transformer(zoo("clip"), tmp_path, "Router"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[]", "not a list of modules"),
        ('{"a": 1}', "not a list of modules"),
        ('[{"type": "CLIPModel"}]', "not a list of modules"),
        ('[{"type": "CLIPModel", "path": "../other"}]', "not within the checkpoint"),
        ('[{"type": "CLIPModel", "path": "gone"}]', "has no gone/config.json"),
    ],
)
def test_an_odd_list_of_modules(tmp_path, content, message):
    (tmp_path / "modules.json").write_text(content)
    with pytest.raises(vitpack.CheckpointError, match=message):
        load(tmp_path)


def test_sdxls_second_tokenizer_takes_an_exclamation_mark_for_padding(zoo, tmp_path):
    folder = copy_of(zoo("clip-legacy"), tmp_path / "model")
    tokenizer = hf.CLIPTokenizer.from_pretrained(folder, pad_token="!")
    tokenizer.save_pretrained(folder)
    ids = torch.tensor(tokenizer(["a cat! a dog"]).input_ids)
    assert 0 in ids
    expected = zoo("clip-legacy").model.get_text_features(ids).pooler_output
    assert_close(load(folder).embed_texts(["a cat! a dog"], normalize=False), expected)
