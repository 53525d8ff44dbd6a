"""timm's own layout against timm, and both libraries' real weights."""

import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from support.measures import assert_close, cosines
from support.pictures import PHOTOGRAPHS, crops_of_photographs, seen
from support.saved import randomise
from timm.models._hub import save_for_hf

import vitpack
from vitpack.families import read_architecture

REAL = "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k"
CLIP = "timm/vit_base_patch32_clip_224.openai"
STAMPS = Path("/usr/share/tuxpaint/stamps")
SMALL = {"embed_dim": 96, "depth": 2, "num_heads": 2, "img_size": 64, "num_classes": 5}


@torch.no_grad()
def outputs(model, images):
    """The vectors before the head, and the probabilities."""
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(image.convert("RGB")) for image in images])
    vectors = model.eval().forward_head(model.forward_features(pixels), pre_logits=True)
    return vectors, model.head(vectors).softmax(-1)


def assert_agrees(name, folder, files, data=None, **arguments):
    model = randomise(timm.create_model(name, **SMALL | arguments))
    for parameter in (model.pos_embed, model.cls_token, model.reg_token):
        if parameter is not None:
            parameter.data *= 2
    save_for_hf(model, folder, {"label_names": list("abcde")}, SMALL | arguments, data_config=data)
    reference = timm.create_model(f"local-dir:{folder}", pretrained=True)
    vectors, scores = outputs(reference, map(Image.open, files))
    ours = vitpack.load(folder, precision="float32")
    assert_close(ours.embed_images(files, normalize=False), vectors)
    if model.num_classes:
        assert_close(ours.classify(files), scores)
        assert ours.labels == list("abcde")


def test_every_architecture_agrees_or_is_refused(tmp_path, files):
    accepted = 0
    for name in timm.list_models():
        try:
            shape = read_architecture({"architecture": name}).spec.image.transformer
        except vitpack.CheckpointError:
            continue
        with torch.device("meta"):
            whole = timm.create_model(name)
        block = whole.blocks[0]
        theirs = whole.embed_dim, len(whole.blocks), block.attn.num_heads, block.mlp.fc2.in_features
        assert (shape.width, shape.depth, shape.heads, shape.mlp_width) == theirs, name
        assert shape.epsilon == block.norm1.eps, name
        assert_agrees(name, tmp_path / name, files[:2])
        accepted += 1
    assert accepted > 80


@pytest.mark.parametrize(
    ("arguments", "data"),
    [
        ({"global_pool": "avg"}, {"crop_pct": 0.83}),
        ({"global_pool": "avg", "fc_norm": False, "qkv_bias": False}, {"crop_mode": "squash", "crop_pct": 0.95}),
        ({"fc_norm": True, "init_values": 0.1}, {"interpolation": "bilinear", "mean": (0.1, 0.2, 0.3)}),
        ({"class_token": False, "global_pool": "avg", "reg_tokens": 2, "no_embed_class": True}, None),
        ({"global_pool": "map", "class_token": False, "drop_path_rate": 0.1}, None),
        ({"dynamic_img_size": True}, {"input_size": (3, 96, 96)}),
        ({"num_classes": 0}, None),
    ],
)  # fmt: skip
def test_arguments_and_preprocessing(tmp_path, files, arguments, data):
    assert_agrees("vit_small_patch16_224", tmp_path, files, data, **arguments)


@pytest.mark.parametrize("noted", ["avg", "map", "max"])
@pytest.mark.parametrize("arguments", [{}, {"fc_norm": False}, {"fc_norm": True}])
def test_what_timm_overrules_in_a_config(tmp_path, files, noted, arguments):
    model = randomise(timm.create_model("vit_small_patch16_224", **SMALL | arguments))
    save_for_hf(model, tmp_path, model_args=SMALL | arguments)
    config = json.loads((tmp_path / "config.json").read_text()) | {"global_pool": noted}
    config["pretrained_cfg"]["input_size"] = [3, 224, 224]
    (tmp_path / "config.json").write_text(json.dumps(config))
    reference = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    vectors, _ = outputs(reference, map(Image.open, files))
    ours = vitpack.load(tmp_path, precision="float32")
    assert_close(ours.embed_images(files, normalize=False), vectors)


@pytest.mark.parametrize("arguments", [{"qk_norm": True}, {"global_pool": "max"}])
def test_other_arguments_are_refused(tmp_path, arguments):
    config = {"architecture": "vit_small_patch16_224", "model_args": arguments}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(vitpack.CheckpointError, match=next(iter(arguments))):
        vitpack.load(tmp_path)


def test_timms_real_classifier():
    images = crops_of_photographs(16)
    _, expected = outputs(timm.create_model(f"hf-hub:{REAL}", pretrained=True), images)
    found = vitpack.load(REAL, precision="float32").classify(images)
    assert np.abs(found - expected.numpy()).max() <= 1e-4


@pytest.mark.skipif(not STAMPS.exists(), reason="it needs Debian's tuxpaint-stamps-default")
def test_int8_gives_the_same_best_label():
    """On many subjects: crops of a few photographs would repeat one tie between two labels."""
    paths = sorted(p for kind in ("animals", "food") for p in (STAMPS / kind).rglob("*.png"))
    images = [Image.fromarray(seen(path)) for path in paths if "cartoon" not in path.parts]
    _, expected = outputs(timm.create_model(f"hf-hub:{REAL}", pretrained=True), images)
    found = vitpack.load(REAL, precision="int8").classify(images)
    agreeing = np.mean(found.argmax(1) == expected.numpy().argmax(1))
    print(f"{agreeing:.1%} of {len(images)}")
    assert agreeing >= 0.95


@torch.no_grad()
def test_open_clips_real_weights():
    name, texts = "hf-hub:timm/ViT-B-16-SigLIP2", ["A cat!", "eine Rakete am Himmel"]
    reference, transform = open_clip.create_model_from_pretrained(name)
    pixels = torch.stack([transform(Image.open(path)) for path in PHOTOGRAPHS])
    model = vitpack.load(name, precision="float32", color_profiles=False)
    assert (
        cosines(model.embed_images(PHOTOGRAPHS), reference.eval().encode_image(pixels)).min()
        >= 0.9999
    )
    for file in ("tokenizer.json", "tokenizer_config.json"):
        folder = Path(hf_hub_download("timm/ViT-B-16-SigLIP2", file)).parent
    expected = reference.encode_text(open_clip.get_tokenizer(f"local-dir:{folder}")(texts))
    assert cosines(model.embed_texts(texts), expected).min() >= 0.9999


@pytest.fixture(scope="module")
def openai_clip():
    """Photographs and texts, and open_clip's vectors of both."""
    reference, transform = open_clip.create_model_from_pretrained(f"hf-hub:{CLIP}")
    images = crops_of_photographs(32)
    # In smooth grey pictures, such as this sky, CLIP notices the least tint from rounding.
    camera = Image.open(PHOTOGRAPHS[1]).convert("RGB")
    images += [camera.crop((left, 0, left + 250, 250)) for left in (0, 130, 260)]
    texts = [
        "A Tabby CAT!",
        "eine Rakete am Himmel",
        "old coins, 1 of 24",
        "a cup of café &amp; milk",
    ]
    with torch.no_grad():
        of_images = reference.eval().encode_image(torch.stack(list(map(transform, images))))
        of_texts = reference.encode_text(open_clip.tokenize(texts))
    return images, texts, of_images, of_texts


@pytest.mark.parametrize(
    ("precision", "mean", "worst"),
    [("float32", 0.9999, 0.9999), ("bfloat16", 0.9998, 0.999), ("int16", 0.9998, 0.999), ("int8", 0.999, 0.995)],
)  # fmt: skip
def test_openais_clip(openai_clip, precision, mean, worst):
    images, texts, *expected = openai_clip
    model = vitpack.load(CLIP, precision=precision)
    found = model.embed_images(images, normalize=False), model.embed_texts(texts, normalize=False)
    for ours, theirs in zip(found, expected, strict=True):
        agreement = cosines(ours, theirs)
        print(f"{precision}: {agreement.mean():.5f} / {agreement.min():.5f}")
        assert agreement.mean() >= mean and agreement.min() >= worst
        if precision == "float32":
            assert_close(ours, theirs)
