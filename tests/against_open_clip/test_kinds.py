"""Each kind against open_clip, from image files and strings, on every back end."""

import subprocess
import sys

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from kinds import KINDS, Reference
from PIL import Image
from support import vocabularies
from support.measures import assert_close, cosines, error

import vitpack
from vitpack.engine.loading import open_engine

TEXTS = [
    *vocabularies.TEXTS,
    "cafÃ© â€œau laitâ€\x9d, “curly” ﬁne \uff37\uff29",
    "<b>fish &amp;amp; chips</b> &lt;3 &#233;",
    " snake_case\tand\r\n\x1b[31mred\x00 lines\u00a0 ",
    "ΟΔΟΣ İstanbul cafe\u0301 IT'S it'\u017f \xb4 x\u200b",
    "wow!!! <|endoftext|> </s> [SEP] <eos> more",
]
LONG = ["a cat and a dog, " * 2000, " " * 50_000 + "“cafÃ©” " * 3000]
every_kind = pytest.mark.parametrize("name", KINDS)
pytestmark = pytest.mark.filterwarnings("ignore:a text was cut")


def pairs(model, files):
    return [
        (model.embed_images(files, normalize=False), lambda side: side.images(files)),
        (model.embed_texts(TEXTS, normalize=False), lambda side: side.texts(TEXTS)),
    ]


@every_kind
def test_float32(saved, files, name, device):
    model = vitpack.load(saved(name).path, device=device, precision="float32")
    for ours, reference in pairs(model, files):
        assert_close(ours, reference(saved(name)))
        assert model.dim == ours.shape[1]


@pytest.mark.parametrize("precision", ["bfloat16", "int16"])
@every_kind
def test_16_bit_error_is_near_the_references_own(saved, files, name, precision, device):
    model = vitpack.load(saved(name).path, device=device, precision=precision)
    narrow = saved(name).cast(torch.bfloat16)
    for ours, reference in pairs(model, files):
        exact = reference(saved(name))
        assert error(ours, exact) <= 1.5 * error(reference(narrow), exact)


@every_kind
def test_int8(saved, files, name, device):
    model = vitpack.load(saved(name).path, device=device, precision="int8")
    for ours, reference in pairs(model, files):
        exact = reference(saved(name))
        assert cosines(ours, exact).mean() >= 0.99
        assert error(ours, exact) < 0.1


@every_kind
def test_features(saved, files, name):
    visual, pixels = saved(name).cast(torch.float32).model.visual, saved(name).pixels(files)
    visual.output_tokens = True
    with torch.no_grad():
        outputs = visual(pixels)
    model = vitpack.load(saved(name).path, precision="float32")
    expected = outputs["patch_tokens"] if isinstance(outputs, dict) else outputs[1]
    assert_close(model.image_features(files, select="patches"), expected)
    first = vitpack.load(saved(name).path, precision="float32", num_layers=1)
    assert_close(first.image_features(files, layers=[1]), model.image_features(files, layers=[1]))


@every_kind
def test_scores(saved, files, name):
    reference, labels = saved(name), ["cat", "dog", "fox"]
    with torch.no_grad():
        logits, _ = reference.model.get_logits(reference.pixels(files), reference.tokenizer(labels))
    expected = logits.softmax(1) if reference.model.logit_bias is None else logits.sigmoid()
    model = vitpack.load(reference.path, precision="float32")
    assert_close(model.classify(files, labels, template="{}"), expected)


@pytest.mark.parametrize("name", ["dfn", "siglip", "pe", "pe-bigG"])
@pytest.mark.parametrize(("width", "height"), [(98, 98), (42, 84)])
def test_other_image_sizes(saved, files, name, width, height):
    reference = Reference.load(saved(name).path, force_image_size=(height, width))
    size = vitpack.Size(width=width, height=height)
    model = vitpack.load(reference.path, precision="float32", image_size=size)
    assert_close(model.embed_images(files, normalize=False), reference.images(files))


_PIECES = [*"aZ7 _.'!<>&#;\n\r\t\x00\x7f\x85\xa0éÃ©â€™İΣ東😀\u0301\u2581", "'s", "&amp;", "cat"]


@pytest.mark.parametrize("name", ["openai", "metaclip2", "clipa", "siglip", "siglip2-erf"])
def test_token_ids(saved, name):
    texts = open_engine(saved(name).path).info.texts

    @settings(max_examples=500)
    @given(st.lists(st.sampled_from(_PIECES), max_size=12).map("".join) | st.sampled_from(LONG))
    def check(text):
        assert texts.pad(texts.tokenize(text)[0]) == saved(name).tokenizer([text])[0].tolist()

    check()


@pytest.mark.parametrize("name", ["openai", "pe"])
def test_weights_in_memory(saved, files, name):
    model = vitpack.from_weights(
        KINDS[name][0], saved(name).model.state_dict(), precision="float32"
    )
    pixels, ids = saved(name).pixels(files), saved(name).tokenizer(TEXTS)
    assert_close(
        model.embed_images(pixel_values=pixels, normalize=False), saved(name).images(files)
    )
    assert_close(model.embed_texts(input_ids=ids, normalize=False), saved(name).texts(TEXTS))


def test_both_kinds_of_parallelism(saved, files, tmp_path, monkeypatch):
    names, program = ["pe", "clipa", "other-vit"], tmp_path / "rank.py"
    program.write_text(f"""
import torch, vitpack
torch.distributed.init_process_group("gloo")
models = [
    vitpack.load(path, precision="float32", parallel=mode)
    for mode in ("tensor", "data")
    for path in {[str(saved(name).path) for name in names]}
]
inputs = {list(map(str, files))}, {TEXTS!a}
found = [(m.embed_images(inputs[0], normalize=False), m.embed_texts(inputs[1], normalize=False)) for m in models]
torch.save(found, f"{{torch.distributed.get_rank()}}.pt")
torch.distributed.destroy_process_group()
""")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    subprocess.run([sys.executable, *launcher.split(), program], cwd=tmp_path, check=True)
    for rank in range(2):
        found = torch.load(tmp_path / f"{rank}.pt", weights_only=False)
        for name, (images, texts) in zip(names * 2, found, strict=True):
            assert_close(images, saved(name).images(files))
            assert_close(texts, saved(name).texts(TEXTS))


def test_dinov3_against_its_own_processor(zoo, files, tmp_path):
    """The main suite has only a stand-in for it, since it needs torchvision."""
    reference, processor = zoo("dinov3").model, hf.DINOv3ViTImageProcessor(size={"height": 59, "width": 73})  # fmt: skip
    reference.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    pixels = processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")
    with torch.no_grad():
        expected = reference(**pixels).last_hidden_state
    assert_close(vitpack.load(tmp_path, precision="float32").image_features(files), expected)
