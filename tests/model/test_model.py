"""How a model takes its inputs, and how it chooses a back end."""

import io
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageSequence
from support.measures import assert_close
from support.pictures import encode, picture

import vitpack
from vitpack import backends
from vitpack.backends.cpu import library
from vitpack.inputs.batching import batches


@pytest.fixture(scope="module")
def model(zoo):
    return vitpack.load(zoo("clip").path, precision="float32")


def test_every_form_of_an_image(model, tmp_path):
    image = picture()
    image.save(tmp_path / "a.png")
    expected = model.embed_images(image)
    assert expected.shape == (40,) and expected.dtype == np.float32
    forms = [tmp_path / "a.png", str(tmp_path / "a.png"), encode(image), np.asarray(image)]
    for form in [*forms, io.BytesIO(encode(image))]:
        assert np.array_equal(model.embed_images(form), expected)
    assert_close(model.embed_images(iter(forms)), [expected] * 4, 1e-5)
    assert model.embed_images(np.stack([image, image])).shape == (2, 40)


def test_towers_can_be_any_iterable(zoo):
    model = vitpack.load(zoo("clip").path, towers=iter(["text"]))
    copy = pickle.loads(pickle.dumps(model))
    assert np.array_equal(copy.embed_texts("a cat"), model.embed_texts("a cat"))
    assert vitpack.load(zoo("clip").path, towers=np.array(["image", "text"])).dim == 40
    for towers in (5, [["image"]], []):
        with pytest.raises(vitpack.VitpackError, match="does not fit this model"):
            vitpack.load(zoo("clip").path, towers=towers)


def test_no_inputs(model):
    assert model.embed_images([]).shape == model.embed_texts([]).shape == (0, 40)
    assert model.image_features([]) == []


def test_an_endless_stream_is_read_only_a_little_ahead(model):
    taken = itertools.count()
    images = (picture() for _ in taken)
    first = next(model.iter_image_embeddings(images))
    assert first.indices == list(range(len(first.indices)))
    assert next(taken) < 5 * len(first.indices) + 256


def test_a_stream_that_reuses_its_buffer(model):
    frames = [picture(seed=seed) for seed in range(12)]

    def camera():
        buffer = np.empty((48, 64, 3), np.uint8)
        for frame in frames:
            buffer[:] = frame
            yield buffer

    expected = model.embed_images(frames)
    assert_close(model.embed_images(camera()), expected, 1e-5)
    film = Image.open(io.BytesIO(encode(frames[0], save_all=True, append_images=frames[1:])))
    assert_close(model.embed_images(ImageSequence.Iterator(film)), expected, 1e-5)


def test_bad_images_raise_or_are_skipped(model):
    images = [picture(seed=1), b"junk", "absent.jpg", picture(seed=2), None, np.zeros((3, 8, 8))]
    with pytest.raises(vitpack.InputError, match="input 1: the image is not an image") as raised:
        model.embed_images(images)
    assert pickle.loads(pickle.dumps(raised.value)).index == 1
    (batch,) = model.iter_image_embeddings(images, on_error="skip")
    assert batch.indices == [0, 3] and [error.index for error in batch.errors] == [1, 2, 4, 5]
    assert "absent.jpg cannot be read: No such file" in str(batch.errors[1])
    assert_close(batch.embeddings, model.embed_images([images[0], images[3]]), 1e-5)


def test_calls_from_several_threads(zoo, device):
    def work(model, seed):
        images = [picture(40 + seed, 60, seed)] * (1 + seed % 5)
        return np.concatenate([model.embed_images(images), model.embed_texts([f"cat {seed}"])])

    shared, alone = (
        vitpack.load(zoo("naflex").path, device=device, precision="float32") for _ in "ab"
    )
    with ThreadPoolExecutor(6) as pool:
        for seed, result in enumerate(pool.map(work, [shared] * 30, range(30))):
            assert_close(result, work(alone, seed), 1e-5)


def test_the_callers_pytorch_settings_change_nothing(zoo, device):
    def results():
        model = vitpack.load(zoo("naflex").path, device=device, precision="float32")
        return [model.embed_images(picture()), model.embed_texts("a cat")]

    expected = results()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast(device):
            assert_close(results(), expected, 1e-6)
    finally:
        torch.set_default_dtype(torch.float32)


def test_what_a_model_tells(model):
    assert (model.dim, model.feature_width, model.patch_size) == (40, 144, 14)
    assert (model.image_depth, model.text_depth) == (3, 2)
    assert (model.dtype, model.precision) == (torch.float32, "float32")
    assert model.image_size == vitpack.Size(width=59, height=59)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "'int4' is unknown"),
        ({"precision": "fp8", "device": "cpu"}, "does not compute in fp8"),
        ({"device": "cuda:99"}, "'cuda:99' cannot be used"),
        ({"device": "abacus"}, "cannot be used"),
        ({"towers": ["audio"]}, "does not fit this model"),
        ({"num_layers": 4}, "more than the checkpoint's 3"),
        ({"num_layers": -1}, "whole number"),
        ({"image_size": (64, 48)}, "vitpack.Size"),
        ({"image_size": 5}, "too small"),
        ({"max_patches": 64}, "NaFlex towers only"),
        ({"dtype": "float32"}, "dtype= is unknown"),
    ],
)
def test_bad_options(zoo, options, message):
    with pytest.raises(vitpack.VitpackError, match=message):
        vitpack.load(zoo("clip").path, **options)


@pytest.mark.parametrize(("labels", "template"), [([], None), ([1], None), (["a"], "no place")])
def test_bad_labels(model, labels, template):
    with pytest.raises(vitpack.InputError):
        model.classify(picture(), labels, template=template)


def test_without_the_core_the_portable_back_end_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "library_path", lambda name: tmp_path / name)
    monkeypatch.setattr(backends, "usable_builds", library.usable_builds.__wrapped__)
    backend, reason = backends.choose_backend("cpu", "auto")
    assert backend.name.startswith("torch") and "was not built" in reason
    monkeypatch.setenv("VITPACK_ISA", "avx2")
    with pytest.raises(vitpack.VitpackError, match="cannot run here"):
        backends.choose_backend("cpu", "auto")


@given(st.lists(st.integers(1, 50)), st.integers(1, 60))
def test_batches_keep_order_and_fill_their_budget(costs, budget):
    groups = list(batches(costs, lambda cost: cost, budget))
    assert [cost for group in groups for cost in group] == costs
    assert all(group and (sum(group) <= budget or len(group) == 1) for group in groups)
    assert all(sum(one) + other[0] > budget for one, other in itertools.pairwise(groups))


def test_a_file_opened_as_text(model, tmp_path):
    picture().save(tmp_path / "a.jpg")
    with (tmp_path / "a.jpg").open() as file, pytest.raises(vitpack.InputError, match="'rb'"):
        model.embed_images(file)
