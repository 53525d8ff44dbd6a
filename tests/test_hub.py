"""The real hub client, against a hub on loopback."""

import json
from functools import partial

import huggingface_hub
import pytest
from support.hub import Hub, serving
from support.measures import assert_close
from support.pictures import AWKWARD

import vitpack


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    with serving(hub) as address:
        download = partial(huggingface_hub.hf_hub_download, endpoint=address, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield hub


@pytest.mark.parametrize("name", ["clip", "siglip", "naflex"])
def test_a_second_load_asks_nothing(hub, zoo, name):
    hub.publish("a/model", zoo(name).path)
    first = vitpack.load("a/model").classify(AWKWARD, ["cat", "dog"])
    hub.requests.clear()
    assert (vitpack.load("a/model").classify(AWKWARD, ["cat", "dog"]) == first).all()
    assert hub.requests == []


def test_only_the_shards_of_the_encoder_are_downloaded(hub, zoo, tmp_path):
    saved, folder = zoo("llava"), tmp_path / "sharded"
    saved.model.save_pretrained(folder, max_shard_size="150KB")
    saved.processor.save_pretrained(folder)
    hub.publish("a/llava", folder)
    model = vitpack.load("a/llava", precision="float32", num_layers=2)
    assert_close(model.image_features(AWKWARD[:1]), [saved.features(AWKWARD[0])])
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {
        shard
        for name, shard in shards.items()
        if ("vision_tower" in name and "layers.2." not in name) or "projector" in name
    }
    assert {name for name in hub.downloads if name.endswith(".safetensors")} == needed
    assert len(needed) < len(set(shards.values())) - 2


def test_a_tower_read_later_comes_from_the_same_commit(hub, zoo):
    old = hub.publish("a/model", zoo("clip").path)
    model = vitpack.load("a/model", precision="float32")
    new = hub.publish("a/model", zoo("siglip").path)
    assert_close(model.embed_texts(["cat"], normalize=False), zoo("clip").text_vectors(["cat"]))
    assert vitpack.load("a/model", revision=new).dim == 144
    assert vitpack.load("a/model", revision=old).dim == 40


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("no/model", {}, "neither a folder nor a model on the hub"),
        ("locked/model", {}, "is gated: accept its terms"),
        ("a/model", {"revision": "v9"}, "has no revision 'v9'"),
        ("a/model", {"subfolder": "absent"}, "has no absent/config.json"),
        ("./no/such/folder", {}, "there is no folder"),
    ],
)
def test_a_model_that_cannot_be_had(hub, zoo, name, options, message):
    hub.publish("a/model", zoo("clip").path)
    with pytest.raises(vitpack.CheckpointError, match=message):
        vitpack.load(name, **options)


def test_offline_and_not_cached(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(vitpack.CheckpointError, match=r"not cached.*HF_HUB_OFFLINE"):
        vitpack.load("a/model")
    assert hub.requests == []


def test_a_failed_download_can_be_tried_again(hub, zoo):
    hub.publish("a/model", zoo("clip").path)
    hub.cut_off.add("model.safetensors")
    model = vitpack.load("a/model")
    with pytest.raises(vitpack.CheckpointError, match=r"downloading model\.safetensors"):
        model.embed_texts("cat")
    hub.cut_off.clear()
    assert model.embed_texts("cat").shape == (40,)
