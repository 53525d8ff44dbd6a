"""The two published SigLIP base checkpoints, on photographs."""

import socket
import unicodedata
from pathlib import Path

import pytest
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from support import zoo
from support.measures import assert_close, cosines
from support.pictures import PHOTOGRAPHS

import vitpack
from vitpack.backends.pytorch.portable import PortableBackend
from vitpack.inputs.texts import gemma_vocabulary

pytestmark = pytest.mark.real_weights
NAMES = ["google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"]
CAPTIONS = [
    "an astronaut in an orange suit",
    "a man with a camera on a tripod",
    "A Tabby CAT!",
    "a cup of coffee",
    "old coins",
    "galaxies in deep space",
    "a red motorcycle in a garage",
    "a rocket on its launch pad",
]


@pytest.fixture(scope="module", params=NAMES)
def real(request):
    name = request.param
    processor = hf.SiglipImageProcessorPil.from_pretrained(name)
    model, tokenizer = hf.AutoModel.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    saved = zoo.Saved(name, model, processor, tokenizer)
    saved.pixel_values = saved.pixels([Image.open(p).convert("RGB") for p in PHOTOGRAPHS])[
        "pixel_values"
    ]
    with torch.no_grad():
        saved.images = model.get_image_features(pixel_values=saved.pixel_values).pooler_output
    saved.texts = saved.text_vectors([caption.lower() for caption in CAPTIONS])
    return saved


def test_float32(real, device):
    model = vitpack.load(real.path, device=device, precision="float32", color_profiles=False)
    assert_close(
        model.embed_images(pixel_values=real.pixel_values[:3], normalize=False), real.images[:3]
    )
    assert_close(model.embed_texts(CAPTIONS, normalize=False), real.texts)
    assert cosines(model.embed_images(PHOTOGRAPHS), real.images).min() >= 0.9999


@pytest.mark.parametrize(
    ("precision", "mean", "worst"),
    [("bfloat16", 0.9998, 0.999), ("int16", 0.9998, 0.999), ("int8", 0.999, 0.995)],
)
def test_narrow_precisions(real, device, precision, mean, worst):
    model = vitpack.load(real.path, device=device, precision=precision, color_profiles=False)
    images, texts = model.embed_images(PHOTOGRAPHS), model.embed_texts(CAPTIONS)
    for found in (cosines(images, real.images), cosines(texts, real.texts)):
        assert found.mean() >= mean
        assert found.min() >= worst
    assert (images @ texts.T).argmax(0).tolist() == list(range(len(CAPTIONS)))


def test_fp8_simulated_on_the_cpu(real, monkeypatch):
    simulated = PortableBackend(torch.device("cpu"), "fp8")
    monkeypatch.setattr("vitpack.engine.loading.choose_backend", lambda *_: (simulated, ""))
    model = vitpack.load(real.path, color_profiles=False)
    for ours, exact in [
        (model.embed_images(PHOTOGRAPHS), real.images),
        (model.embed_texts(CAPTIONS), real.texts),
    ]:
        assert cosines(ours, exact).mean() >= 0.999
        assert cosines(ours, exact).min() >= 0.995


@pytest.mark.filterwarnings("ignore:a text was cut")
def test_tokenizer(real):
    encoder = vitpack.load(real.path)._info.texts

    @given(st.text(max_size=90) | st.text("aB c_/!-'▁\n\t<>s", max_size=40))
    @example("t-shirt/top hot_dog")
    @example("one </s> two <unk> three <eos>")
    @example("the end</s>")
    @example("word " * 100)
    def check(text):
        text = unicodedata.normalize("NFC", text)
        lowered = "".join(letter.lower() for letter in text) if "siglip2" in real.path else text
        assert encoder.pad(encoder.tokenize(text)[0]) == real.ids([lowered])[0].tolist()

    check()


def test_tokenizer_model_gives_the_ids_of_tokenizer_json():
    paths = [Path(hf_hub_download(NAMES[1], f"tokenizer.{kind}")) for kind in ("json", "model")]
    assert gemma_vocabulary._TWINS[gemma_vocabulary._digest(paths[0])] == gemma_vocabulary._digest(
        paths[1]
    )
    quick = gemma_vocabulary._QuickStart(*paths, lower=True)
    words = st.integers(0, 255_999).map(quick._pieces.id_to_piece)
    odd = st.sampled_from([" ", "  ", "\n", "\t", "<eos>", "<EOS>", "<B>", "ΟΣ", "İ", "ẞ", "\0"])
    added = st.sampled_from(list(quick._added))

    @settings(max_examples=500, derandomize=True, deadline=None)
    @given(st.lists(words | odd | added | st.text(max_size=4), max_size=8).map("".join))
    def check(text):
        assert quick.split(text) == quick._from_json()[0](text)

    check()


def test_a_cached_model_needs_no_network(real, monkeypatch):
    expected = vitpack.load(real.path).classify(PHOTOGRAPHS[2], ["a cat", "a dog"])
    attempts = []

    def refuse(*arguments, **keywords):
        attempts.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "send", refuse)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    scores = vitpack.load(real.path).classify(PHOTOGRAPHS[2], ["a cat", "a dog"])
    assert scores.tolist() == expected.tolist() and scores[0] > scores[1]
    assert not attempts


def test_real_tower_inside_a_llava_checkpoint(real, tmp_path):
    model = zoo.llava(real.model.config.vision_config, vision_feature_select_strategy="full").eval()
    model.model.vision_tower.load_state_dict(real.model.vision_model.state_dict())
    model.save_pretrained(tmp_path)
    real.processor.save_pretrained(tmp_path)
    saved = zoo.Saved(tmp_path, model, real.processor)
    expected = [saved.features(Image.open(path).convert("RGB")) for path in PHOTOGRAPHS[:2]]
    ours = vitpack.load(tmp_path, precision="float32").image_features(PHOTOGRAPHS[:2])
    assert_close(ours, expected)
