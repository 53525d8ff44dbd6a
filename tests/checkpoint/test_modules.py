"""Checkpoints that sentence-transformers saved, against that library."""

import json

import pytest
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules as st
from support.measures import assert_close

import vitpack

TEXTS = ["a cat", "two dogs on a sofa"]


def saved_by_the_library(base, path, *later):
    torch.manual_seed(0)
    padded = {"text": {"padding": "max_length"}}  # as SigLIP was trained
    model = SentenceTransformer(
        modules=[
            st.Transformer(str(base.path), processing_kwargs=padded if base.tokenizer else None),
            *(make() for make in later),
        ],
        device="cpu",
    )
    if base.tokenizer:
        model.max_seq_length = base.model.config.text_config.max_position_embeddings
    model.save(str(path), create_model_card=False)
    return SentenceTransformer(str(path), device="cpu")


def pooling(*modes):
    return lambda: st.Pooling(144, pooling_mode=modes)


def dense(inputs, outputs, activation=torch.nn.Tanh, **options):
    return lambda: st.Dense(inputs, outputs, activation_function=activation(), **options)


@pytest.mark.parametrize(
    ("name", "later"),
    [
        ("dinov2-registers", [pooling("mean")]),
        ("dinov2-registers", [pooling("cls", "max"), dense(288, 20), st.Normalize]),
        ("vit", [pooling("weightedmean", "lasttoken", "mean_sqrt_len_tokens")]),
        ("vit", [pooling("mean"), st.Normalize, dense(144, 144, torch.nn.GELU, use_residual=True)]),
        ("siglip", [dense(144, 16)]),
        ("clip", [dense(40, 64, torch.nn.ReLU, bias=False), dense(64, 8, torch.nn.Identity, use_residual=True)]),
    ],
)  # fmt: skip
def test_pooling_dense_and_normalize(zoo, tmp_path, image_files, device, name, later):
    reference = saved_by_the_library(zoo(name), tmp_path, *later)
    model = vitpack.load(tmp_path, precision="float32", device=device)
    expected = reference.encode([Image.open(file) for file in image_files])
    assert_close(model.embed_images(image_files, normalize=False), expected)
    assert model.dim == expected.shape[1]
    if zoo(name).tokenizer:
        assert_close(model.embed_texts(TEXTS, normalize=False), reference.encode(TEXTS))


def test_the_older_spelling_of_pooling_modes(zoo, tmp_path, image_files):
    saved_by_the_library(zoo("vit"), tmp_path, pooling("mean"))
    old = {"word_embedding_dimension": 144, "pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}  # fmt: skip
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(old))
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode([Image.open(image_files[0])])
    model = vitpack.load(tmp_path, precision="float32")
    assert_close(model.embed_images(image_files[:1], normalize=False), expected)


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ([pooling("mean"), lambda: st.LayerNorm(144)], "Pooling, LayerNorm"),
        ([pooling("mean"), dense(144, 4, torch.nn.Softplus)], "activation Softplus"),
        ([dense(144, 4, module_input_name="token_embeddings"), pooling("mean")], "Dense, Pooling"),
    ],
)
def test_other_modules_are_refused(zoo, tmp_path, later, message):
    saved_by_the_library(zoo("vit"), tmp_path, *later)
    with pytest.raises(vitpack.CheckpointError, match=message):
        _ = vitpack.load(tmp_path).dim


def test_a_store_opens_with_its_modules(zoo, tmp_path, image_files):
    saved_by_the_library(zoo("clip"), tmp_path / "model", dense(40, 12))
    vitpack.embed_to_store(vitpack.load(tmp_path / "model"), image_files, tmp_path / "store")
    assert vitpack.open_store(tmp_path / "store").search(image=image_files[0])[0].score > 0.999
    saved_by_the_library(zoo("clip"), tmp_path / "model", dense(40, 12, torch.nn.ReLU))
    with pytest.raises(vitpack.VitpackError, match="present modules"):
        vitpack.open_store(tmp_path / "store").search("a cat")


def test_a_lower_limit_on_texts_is_refused(zoo, tmp_path):
    model = saved_by_the_library(zoo("clip"), tmp_path, dense(40, 12))
    model.max_seq_length = 9
    model.save(str(tmp_path), create_model_card=False)
    with pytest.raises(vitpack.CheckpointError, match="cuts texts to 9 tokens"):
        vitpack.load(tmp_path)
