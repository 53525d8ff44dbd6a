"""A checkpoint's own classifier head, against transformers."""

import json

import pytest
import torch
import transformers as hf
from PIL import Image
from support.commands import vitpack_command
from support.measures import assert_close
from support.saved import randomise
from support.serving import data_uri, serving

import vitpack

LABELS = ["owl", "crane", "=cat", "crane"]
KINDS = {
    "vit": hf.ViTForImageClassification,
    "dinov2-classifier": hf.Dinov2ForImageClassification,
    "dinov2-registers": hf.Dinov2WithRegistersForImageClassification,
    "clip": hf.CLIPForImageClassification,
    "siglip": hf.SiglipForImageClassification,
    "naflex": hf.Siglip2ForImageClassification,
}


@torch.no_grad()
def save(base, kind, path, files, **settings):
    """Returns the reference's logits."""
    config = hf.AutoConfig.from_pretrained(base.path, id2label=dict(enumerate(LABELS)), **settings)
    model = randomise(kind(config))
    model.save_pretrained(path)
    base.processor.save_pretrained(path)
    return model(**base.pixels([Image.open(file) for file in files])).logits


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
@pytest.mark.parametrize("name", KINDS)
def test_probabilities(zoo, tmp_path, image_files, device, name, problem):
    logits = save(zoo(name), KINDS[name], tmp_path, image_files, problem_type=problem)
    model = vitpack.load(tmp_path, precision="float32", device=device)
    assert_close(model.classify(image_files), logits.sigmoid() if problem else logits.softmax(-1))
    assert model.labels == LABELS
    assert model.classify(image_files[0]).shape == (4,) and model.classify([]).shape == (0, 4)
    assert model.embed_images(image_files).shape == (3, 144)


def test_what_a_model_cannot_score(zoo, tmp_path, image_files):
    assert vitpack.load(zoo("clip").path).labels is None
    with pytest.raises(vitpack.InputError, match="no classifier head of its own; give labels"):
        vitpack.load(zoo("clip").path).classify(image_files)
    with pytest.raises(vitpack.InputError, match="has its own labels"):
        vitpack.load(zoo("vit-classifier").path).classify(image_files, ["a cat"])
    save(zoo("vit"), KINDS["vit"], tmp_path, image_files, problem_type="regression")
    with pytest.raises(vitpack.CheckpointError, match="regression"):
        vitpack.load(tmp_path).classify(image_files)


def test_the_command_and_the_server(zoo, tmp_path, image_files):
    expected = save(zoo("siglip"), KINDS["siglip"], tmp_path, image_files).softmax(-1)
    printed = vitpack_command(
        "classify", *image_files, "-m", tmp_path, "--json", "--precision=float32"
    )
    names = ["owl", "crane (1)", "=cat", "crane (3)"]
    rows = [[row["scores"][name] for name in names] for row in json.loads(printed.output)]
    assert_close(torch.tensor(rows), expected)
    with serving("--model", tmp_path) as server:
        images = [data_uri(file.read_bytes()) for file in image_files]
        data = server.post("/v1/classify", images=images).json()["data"]
        assert server.http.get("/v1/models").json()["data"][0]["labels"] == LABELS
        assert server.post("/v1/classify", images=images, labels=["a"]).status_code == 400
    assert_close(torch.tensor([entry["scores"] for entry in data]), expected)
    assert [entry["label"] for entry in data] == [LABELS[at] for at in expected.argmax(1)]
