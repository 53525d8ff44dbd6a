"""Every family against transformers, on every back end."""

import shutil

import numpy as np
import pytest
import torch
from support import dinos, qwens, tiled
from support.measures import assert_close, cosines, error
from support.pictures import AWKWARD, picture
from support.vocabularies import TEXTS
from support.zoo import ALL, FAMILIES, POOLED, WITH_TEXT

import vitpack


def images_for(name):
    """Without the shapes on which the reference itself fails."""
    if name == "mistral3":
        return [image for image in AWKWARD if image.size != (1, 1)]
    thin = (
        []
        if "pixtral" in name or "qwen" in name or name in ("idefics3", "smolvlm")
        else [picture(3000, 1)]
    )
    return AWKWARD + thin


@pytest.mark.parametrize("name", ALL)
def test_float32_features(zoo, name, device):
    saved, images = zoo(name), images_for(name)
    model = vitpack.load(saved.path, device=device, precision="float32")
    features = model.image_features(images)
    assert_close(features, [saved.features(image) for image in images])
    assert model.feature_width == features[0].shape[1]


@pytest.mark.parametrize("name", [*POOLED, "llava", "llava-siglip"])
def test_float32_image_vectors(zoo, name, device):
    saved, images = zoo(name), images_for(name)
    model = vitpack.load(saved.path, device=device, precision="float32")
    reference = torch.stack([saved.vector(image) for image in images])
    assert_close(model.embed_images(images, normalize=False), reference)
    assert_close(model.embed_images(images), torch.nn.functional.normalize(reference))
    assert model.dim == reference.shape[1]


@pytest.mark.parametrize("name", WITH_TEXT)
def test_float32_text_vectors(zoo, name, device):
    saved = zoo(name)
    model = vitpack.load(saved.path, device=device, precision="float32")
    assert_close(model.embed_texts(TEXTS, normalize=False), saved.text_vectors(TEXTS))


@pytest.mark.parametrize("name", WITH_TEXT)
def test_classify_uses_the_checkpoints_scale_and_bias(zoo, name):
    saved = zoo(name)
    labels = ["cat", "dog", "fox"]
    ids = saved.ids([f"a photo of {label}" for label in labels])
    with torch.no_grad():
        logits = saved.model(input_ids=ids, **saved.pixels(AWKWARD)).logits_per_image
    model = vitpack.load(saved.path, precision="float32")
    scores = model.classify(AWKWARD, labels, template="a photo of {}")
    assert_close(scores, logits.softmax(1) if "clip" in name else logits.sigmoid())
    assert model.classify(AWKWARD[0], labels).shape == (3,)


def test_a_processor_refuses_float16(zoo, device):
    with pytest.raises(vitpack.VitpackError, match="does not compute in float16"):
        vitpack.load(zoo("clip").path, device="cpu", precision="float16")


@pytest.mark.parametrize(
    "precision", ["bfloat16", "int16", *["float16"] * torch.cuda.is_available()]
)
@pytest.mark.parametrize("name", ALL)
def test_16_bit_error_is_near_the_references_own(zoo, name, precision, device):
    if precision == "float16" and device == "cpu":
        pytest.skip("float16 needs a GPU")
    saved, images = zoo(name), images_for(name)[:5]
    narrow = saved.cast(torch.float16 if precision == "float16" else torch.bfloat16)
    model = vitpack.load(saved.path, device=device, precision=precision)
    pairs = [(model.image_features(images), lambda side: list(map(side.features, images)))]
    if name in POOLED:
        vectors = model.embed_images(images, normalize=False)
        pairs.append((vectors, lambda side: list(map(side.vector, images))))
    if name in WITH_TEXT:
        pairs.append(
            (model.embed_texts(TEXTS, normalize=False), lambda side: side.text_vectors(TEXTS))
        )
    assert (
        pairs[0][0][0].dtype == model.dtype == getattr(torch, precision.replace("int16", "float32"))
    )
    for ours, reference in pairs:
        exact = reference(saved)
        assert error(ours, exact) <= 1.5 * error(reference(narrow), exact)


@pytest.mark.parametrize("name", ALL)
def test_int8_token_cosine(zoo, name, device):
    saved, images = zoo(name), images_for(name)[:5]
    model = vitpack.load(saved.path, device=device, precision="int8")
    ours, exact = (
        torch.cat(model.image_features(images)),
        torch.cat(list(map(saved.features, images))),
    )
    assert ours.dtype == torch.bfloat16
    assert cosines(ours, exact).mean() >= 0.99
    # A cosine would not see a wrong scale.
    assert float(ours.float().norm() / exact.norm()) == pytest.approx(1, abs=0.02)
    assert error([ours], [exact]) < 0.1
    if name in WITH_TEXT:
        assert cosines(model.embed_texts(TEXTS), saved.text_vectors(TEXTS)).mean() >= 0.99


@pytest.mark.parametrize("name", FAMILIES)
def test_an_item_does_not_depend_on_its_neighbours(zoo, name, device):
    model = vitpack.load(zoo(name).path, device=device, precision="float32")
    alone = [model.image_features([image])[0] for image in AWKWARD]
    assert_close(model.image_features(AWKWARD[::-1])[::-1], alone, 1e-5)
    if name in WITH_TEXT:
        vectors = model.embed_texts(TEXTS[::-1])[::-1].copy()
        assert_close(vectors, [model.embed_texts(text) for text in TEXTS], 1e-5)
        assert len(np.unique(vectors.round(3), axis=0)) == len(TEXTS)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int16", "int8"])
@pytest.mark.parametrize("name", [*FAMILIES, "mistral3", "gemma3"])
def test_the_core_repeats_every_bit(zoo, name, precision, core_device, threads):
    def results(images, texts, count):
        threads(count)
        model = vitpack.load(zoo(name).path, device=core_device, precision=precision)
        found = [model.image_features(images)]
        found += [model.embed_images(images)] if name in POOLED else []
        found += [model.embed_texts(texts)] if name in WITH_TEXT else []
        return found

    images, texts = [picture(90, 70, seed) for seed in range(60)], TEXTS * 10
    alone = [kind[0] for kind in results(images[9:10], texts[9:10], 1)]
    for count, first, end in [(1, 0, 60), (2, 8, 10), (3, 9, 20), (7, 2, 60)]:
        for kind, expected in zip(
            results(images[first:end], texts[first:end], count), alone, strict=True
        ):
            assert torch.equal(torch.as_tensor(kind[9 - first]), torch.as_tensor(expected))


def test_shapes_on_which_the_reference_fails(zoo, device):
    pixtral = vitpack.load(zoo("pixtral").path, device=device, precision="float32")
    thin = picture(3000, 1)
    expected = zoo("pixtral").features(thin.resize((112, 14), 3))
    assert_close(pixtral.image_features([thin]), [expected])

    saved, dot = zoo("mistral3"), picture(1, 1)
    with torch.no_grad():  # the reference manages one token only beside another image
        pair = saved.model.model.get_image_features(**saved.pixels([dot, AWKWARD[0]])).pooler_output
    mistral = vitpack.load(saved.path, device=device, precision="float32")
    assert_close(mistral.image_features([dot]), pair[:1])


def test_naflex_positions_for_one_column(zoo):
    """Against Pillow, since PyTorch's own resize is wrong here, and the reference with it."""
    from PIL import Image

    saved = zoo("naflex")
    embeddings = saved.tower.embeddings
    table = embeddings.position_embedding.weight.detach().T.reshape(-1, 5, 5).numpy()
    resized = [np.asarray(Image.fromarray(plane).resize((1, 30), 2))[:, 0] for plane in table]
    expected = torch.tensor(np.array(resized)).T + embeddings.patch_embedding.bias
    model = vitpack.load(saved.path, precision="float32")
    assert_close(
        model.image_features(pixel_values=[torch.zeros(3, 420, 14)], layers=[0]), [expected]
    )


@pytest.mark.parametrize("name", [*dinos.MAKERS, *qwens.MAKERS, *tiled.MAKERS])
def test_weights_under_the_names_that_they_have_in_memory(zoo, name, tmp_path):
    saved = zoo(name)
    given = vitpack.from_weights(saved.model.config.to_dict(), saved.model.state_dict())
    side = given.patch_size * 4
    inputs = {"pixel_values": torch.rand(1, 3, side, side)}
    if name in ("llava-next", "onevision"):
        inputs = {"pixel_values": torch.rand(1, 2, 3, 59, 59), "image_sizes": [[50, 50]]}
    path = saved.path
    if name in qwens.MAKERS:
        # Their processors' means are not the defaults, and change the rounding.
        processors = shutil.ignore_patterns("*processor_config.json")
        path = shutil.copytree(path, tmp_path / "bare", ignore=processors)
    assert_close(given.image_features(**inputs), vitpack.load(path).image_features(**inputs), 0)


@pytest.mark.parametrize("name", ["dinov2-registers", "dinov3", "vit"])
def test_selections_and_other_sizes_of_a_dino(zoo, name):
    saved, pixels = zoo(name), torch.randn(1, 3, 98, 98)
    with torch.no_grad():
        options = {"interpolate_pos_encoding": True} if name == "vit" else {}
        (states,) = saved.model(pixels, **options).last_hidden_state
    model = vitpack.load(saved.path, precision="float32", image_size=98)
    assert_close(model.image_features(pixel_values=pixels, select="patches"), [states[-49:]])
    assert_close(model.embed_images(pixel_values=pixels, normalize=False), states[:1])
    assert model.count_image_tokens(AWKWARD[0]) == len(states)
