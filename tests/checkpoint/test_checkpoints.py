"""Layouts, names, configs and damage."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from support import zoo as zoo_module
from support.editing import copy_of
from support.measures import assert_close
from support.pictures import AWKWARD, picture

import vitpack
from vitpack.checkpoint.tensors import FileTensors
from vitpack.families import read_architecture

IMAGE = AWKWARD[0]


def features(path, **options):
    return vitpack.load(path, precision="float32", **options).image_features([IMAGE])


def renamed(old, new):
    return lambda tensors: {name.replace(old, new, 1): value for name, value in tensors.items()}


@pytest.fixture
def reads(monkeypatch):
    names, read = [], FileTensors.read
    monkeypatch.setattr(
        FileTensors, "read", lambda self, name: names.append(name) or read(self, name)
    )
    return names


@pytest.mark.parametrize("layout", ["sharded", "bin", "sharded bin", "sharded fp16 bin"])
def test_file_layouts(zoo, tmp_path, layout):
    saved, folder = zoo("siglip"), copy_of(zoo("siglip"), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    state = saved.model.state_dict()
    if layout == "sharded":
        saved.model.save_pretrained(folder, max_shard_size="300KB")
    elif layout.startswith("sharded"):
        shards = {name: f"part{index % 3}.bin" for index, name in enumerate(state)}
        for shard in set(shards.values()):
            torch.save({n: state[n] for n in state if shards[n] == shard}, folder / shard)
        ending = "fp16.json" if "fp16" in layout else "json"
        (folder / f"pytorch_model.bin.index.{ending}").write_text(
            json.dumps({"weight_map": shards})
        )
    else:
        state["vision_model.embeddings.position_ids"] = torch.arange(16)[None]
        torch.save(state, folder / "pytorch_model.bin")
    assert_close(features(folder), [saved.features(IMAGE)])


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json"])
@pytest.mark.parametrize("kept", [0.0, 0.001, 0.9])
def test_a_cut_off_file_is_named(zoo, tmp_path, name, kept):
    folder = copy_of(zoo("clip"), tmp_path / "model")
    if name.endswith(".bin"):
        (folder / "model.safetensors").unlink()
        torch.save(zoo("clip").model.state_dict(), folder / name)
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(vitpack.CheckpointError, match=rf"{name}.*restore it"):
        features(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors.index.json", '{"weight_map": {"a": null}}', "weight_map"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b.safetensors"}}', "weight_map"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "/b.safetensors"}}', "weight_map"),
        ("processor_config.json", '{"image_processor": "x"}', "image_processor"),
        ("pytorch_model.bin", {3: torch.ones(1)}, "no dictionary of tensors"),
    ],
)
def test_an_odd_file_is_named(zoo, tmp_path, name, content, message):
    folder = copy_of(zoo("clip"), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    if isinstance(content, str):
        (folder / name).write_text(content)
    else:
        torch.save(content, folder / name)
    with pytest.raises(vitpack.CheckpointError, match=f"{name}.*{message}"):
        features(folder)


def test_a_name_too_long_for_the_file_system(zoo):
    with pytest.raises(vitpack.CheckpointError, match="cannot be read"):
        vitpack.load(zoo("clip").path, subfolder="x" * 300)


@pytest.mark.parametrize("name", ["clip", "siglip", "blip", "mistral3"])
def test_no_weight_can_be_missing_in_silence(zoo, name):
    saved = zoo(name)
    config, state = saved.model.config.to_dict(), load_file(saved.path / "model.safetensors")
    ours = [k for k in state if any(w in k for w in ("vis", "projector")) and ".layers.1." not in k]
    assert len(ours) > 20
    for missing in ours:
        with pytest.raises(vitpack.CheckpointError, match=f"{missing} is missing"):
            vitpack.from_weights(config, {k: v for k, v in state.items() if k != missing})


@pytest.mark.parametrize(
    ("name", "edits", "message"),
    [
        ("clip", {"weights": lambda w: w.update({"vision_model.extra.weight": torch.ones(1)})}, "no place for the weights vision_model.extra"),
        ("clip", {"config": lambda c: c["vision_config"].update(num_hidden_layers=2)}, "no place.*layers.2"),
        ("clip", {"config": lambda c: c["vision_config"].update(intermediate_size=64)}, r"fc1.weight has the shape \[200, 144\]"),
        ("blip2", {"config": lambda c: c["vision_config"].update(qkv_bias=False)}, "no place.*qkv.bias"),
        ("blip2-no-bias", {"config": lambda c: c["vision_config"].update(qkv_bias=True)}, "qkv.bias is missing"),
        ("clip", {"weights": renamed("vision_model.", "visual.trunk.")}, "under .visual.trunk.., and beside it text_model"),
        ("llava", {"weights": lambda w: w | {f"model.{k}": v.clone() for k, v in w.items()}}, "image weights twice"),
        ("clip", {"weights": lambda w: w | {"visual_projection.weight": torch.ones(0, 144)}}, r"has the shape \[0, 144\]"),
        ("clip", {"weights": lambda w: {k: v.to(torch.float8_e4m3fn) for k, v in w.items()}}, "is float8_e4m3fn"),
        ("clip", {"config": lambda c: c.update(quantization_config="awq")}, "quantization_config must be"),
        ("clip", {"config": lambda c: c.update(model_type="t5")}, "'t5' is not supported"),
        ("clip", {"config": lambda c: c["vision_config"].update(hidden_act="mish")}, "'mish' is not implemented"),
        ("clip", {"config": lambda c: c["vision_config"].update(hidden_size="wide")}, "hidden_size must be"),
        ("clip", {"config": lambda c: c.update(vision_config=3)}, "wrong type"),
        ("llava", {"config": lambda c: c.update(model_type="llava_next_video")}, "video model is not implemented"),
        ("vit", {"config": lambda c: c.update(model_type="dinov3_convnext")}, "ConvNeXt towers are not"),
        ("vit", {"config": lambda c: c.update(model_type="resnet")}, "ResNet towers are not"),
        ("llava-next", {"config": lambda c: c.update(vision_feature_select_strategy="full")}, "a square of patches"),
        ("dinov2-registers", {"config": lambda c: c.update(num_register_tokens=4)}, "register_tokens has the shape"),
        ("qwen3", {"config": lambda c: c["vision_config"].update(depth=2)}, "no place.*blocks.2"),
        ("llava", {"config": lambda c: c.update(mm_vision_tower="x")}, "original LLaVA layout"),
        ("gemma3", {"processor": lambda c: c.update(do_pan_and_scan=True)}, "pan-and-scan"),
        ("hunyuan", {"config": lambda c: c["vit_aligner"].update(projector_type="x")}, "aligner 'x'"),
    ],
)  # fmt: skip
def test_refusals(zoo, tmp_path, name, edits, message):
    with pytest.raises(vitpack.CheckpointError, match=message):
        features(copy_of(zoo(name), tmp_path / "model", **edits))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("open_clip_config.json", "no model_type or model_cfg"),
        ("params.json", "Mistral's native layout"),
        ("model_index.json", "subfolder="),
        ("notes.txt", "has no config.json"),
    ],
)
def test_other_layouts_are_refused_by_name(tmp_path, file, message):
    (tmp_path / file).write_text("{}")
    with pytest.raises(vitpack.CheckpointError, match=message):
        vitpack.load(tmp_path)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_a_result_that_is_not_finite_is_an_error(zoo, tmp_path, precision, device):
    def damage(weights):
        for tower in ("vision", "text"):
            weights[f"{tower}_model.encoder.layers.0.self_attn.k_proj.weight"][3, 3] = torch.nan

    folder = copy_of(zoo("clip"), tmp_path / "model", damage)
    model = vitpack.load(folder, device=device, precision=precision)
    calls = [(model.embed_images, IMAGE), (model.image_features, IMAGE)]
    for method, argument in [*calls, (model.embed_texts, "a"), (model.text_features, "a")]:
        with pytest.raises(vitpack.VitpackError, match="not finite"):
            method(argument)


@pytest.mark.parametrize("name", ["llava", "llava-siglip", "paligemma", "gemma3", "mistral3"])
@pytest.mark.parametrize(
    "prefix",
    ["vision_tower.vision_model.", "model.vision_tower.", "model.vision_tower.vision_model."],
)
def test_old_and_new_names(zoo, tmp_path, name, prefix):
    def rename(weights):
        weights = renamed("vision_tower.", prefix)(weights)
        return (
            renamed("multi_modal", "model.multi_modal")(weights)
            if "model." in prefix[:6]
            else weights
        )

    assert_close(
        features(copy_of(zoo(name), tmp_path / "model", rename)), [zoo(name).features(IMAGE)]
    )


@pytest.mark.parametrize("name", ["clip", "siglip", "naflex", "blip", "blip2"])
def test_a_tower_saved_alone(zoo, tmp_path, name):
    saved = zoo(name)
    saved.tower.save_pretrained(tmp_path)
    saved.processor.save_pretrained(tmp_path)
    model = vitpack.load(tmp_path, precision="float32")
    assert_close(model.embed_images([IMAGE], normalize=False), saved.tower_outputs(IMAGE)[2])
    with pytest.raises(vitpack.VitpackError, match="no text tower"):
        model.embed_texts("a cat")


@pytest.mark.parametrize(
    "kind",
    ["clip", "siglip", "siglip2", "blip", "blip-2", "pixtral", "llava", "mistral3", "paligemma"],
)
def test_an_empty_config_means_the_references_defaults(kind):
    spelt_out = json.loads(hf.AutoConfig.for_model(kind).to_json_string(use_diff=False))
    assert read_architecture({"model_type": kind}).spec == read_architecture(spelt_out).spec


@pytest.mark.parametrize(
    "sparse",
    [
        {"model_type": "llava", "vision_config": {"model_type": "clip_vision_model", "patch_size": 14}},
        {"model_type": "mistral3", "text_config": {"model_type": "mistral"}},
        {"model_type": "mistral3", "text_config": {"model_type": "ministral3"}},
        {"model_type": "gemma3", "vision_config": {"image_size": 896}},
        {"model_type": "pixtral", "rope_theta": 500.0},
        {"model_type": "clip", "vision_config": {"patch_size": 16}, "vision_config_dict": {"image_size": 64}},
    ],
)  # fmt: skip
def test_sparse_configs(sparse):
    config = hf.AutoConfig.for_model(**json.loads(json.dumps(sparse)))
    spelt_out = json.loads(config.to_json_string(use_diff=False))
    spelt_out.pop("vision_config_dict", None)
    assert read_architecture(sparse).spec == read_architecture(spelt_out).spec


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 70, "crop_size": 59},
        {"size": {"shortest_edge": 40}},
        {"size": {"height": 59, "width": 59}, "do_center_crop": False, "resample": 0},
        {"do_normalize": None},
        {"do_rescale": False, "image_mean": [100, 110, 120], "image_std": [50, 60, 70]},
        {"do_resize": False},
    ],
)
def test_processor_settings(zoo, tmp_path, settings):
    folder = copy_of(zoo("clip"), tmp_path / "model", processor=lambda c: c | settings)
    saved = zoo_module.Saved(
        folder, zoo("clip").model, hf.CLIPImageProcessorPil.from_pretrained(folder)
    )
    ours = vitpack.load(folder, precision="float32").image_features(AWKWARD)
    assert_close(ours, list(map(saved.features, AWKWARD)))


def test_the_combined_processor_config_wins(zoo, tmp_path):
    folder = copy_of(zoo("clip"), tmp_path / "model", processor=lambda c: c | {"image_std": 9})
    settings = json.loads(zoo("clip").processor.to_json_string())
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert_close(features(folder), [zoo("clip").features(IMAGE)])


def test_blip2_for_retrieval(zoo, tmp_path):
    config = hf.Blip2Config.from_dict(zoo("blip2").model.config.to_dict())
    model = zoo_module.randomise(hf.Blip2ForImageTextRetrieval(config))
    model.save_pretrained(tmp_path)
    assert_close(
        features(tmp_path),
        [zoo_module.Saved(tmp_path, model, zoo("blip2").processor).features(IMAGE)],
    )
    assert vitpack.load(tmp_path).dim is None  # its vector comes from the Q-Former


def test_only_the_tower_in_use_is_read(zoo, reads):
    model = vitpack.load(zoo("clip").path)
    assert reads == []
    model.embed_images(IMAGE)
    assert reads and not any("text" in name for name in reads)
    reads.clear()
    texts_only = vitpack.load(zoo("clip").path, towers=["text"])
    assert reads and not any("vis" in name for name in reads)
    with pytest.raises(vitpack.VitpackError, match="add 'image' to towers="):
        texts_only.embed_images(IMAGE)


def test_later_blocks_are_not_read(zoo, reads):
    model = vitpack.load(zoo("siglip").path, precision="float32", num_layers=2)
    assert_close(
        model.image_features([IMAGE], layers=[-2]), [zoo("siglip").tower_outputs(IMAGE)[1][-2]]
    )
    assert any("layers.1." in name for name in reads)
    assert not any("layers.2." in name or ".head." in name for name in reads)
    for call in (model.embed_images, model.image_features):
        with pytest.raises(vitpack.VitpackError, match=r"needs 3 blocks.*num_layers=2"):
            call(IMAGE)


@pytest.mark.parametrize("name", ["clip", "llava-siglip", "mistral3"])
def test_from_weights_with_a_reused_buffer(zoo, name, device):
    saved = zoo(name)

    def stream():
        for key, tensor in saved.model.state_dict().items():
            buffer = tensor.clone()
            yield key, buffer
            buffer.zero_()

    model = vitpack.from_weights(
        saved.model.config.to_dict(), stream(), device=device, precision="float32"
    )
    assert_close(model.image_features([IMAGE]), [saved.features(IMAGE)])
    assert model.feature_width == saved.features(IMAGE).shape[1]


def test_from_weights_refuses_a_repeat(zoo):
    model = zoo("clip").model
    with pytest.raises(vitpack.CheckpointError, match="given twice"):
        vitpack.from_weights(model.config.to_dict(), [*model.state_dict().items()] * 2)


def test_a_loaded_tower_outlives_its_files(zoo, tmp_path, device):
    folder = copy_of(zoo("siglip"), tmp_path / "model")
    model = vitpack.load(folder, device=device)
    before = model.classify(picture(), ["cat"])
    shutil.rmtree(folder)
    assert np.array_equal(model.classify(picture(), ["cat"]), before)
