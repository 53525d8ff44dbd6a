"""Images as people have them, each against its plain RGB twin."""

import io
import struct
import subprocess
import sys
import threading
import time
import warnings
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support.measures import cosines
from support.pictures import encode, heic, picture

import vitpack
from vitpack.inputs.images import decoding
from vitpack.inputs.images.memory import Budget

PLAIN = picture(96, 64)
GREY = PLAIN.convert("L")
LEVELS = np.asarray(GREY)
OTHER = picture(96, 64, seed=5)
HOLE = np.zeros((64, 96), bool)
HOLE[:, :40] = True


def with_white_hole(image):
    pixels = np.array(image.convert("RGB"))
    pixels[HOLE] = 255
    return Image.fromarray(pixels)


def with_alpha(image):
    image = image.copy()
    image.putalpha(Image.fromarray(np.where(HOLE, 0, 255).astype(np.uint8)))
    return image


def keyed(image, key):
    pixels = np.array(image)
    pixels[HOLE] = key
    result = Image.fromarray(pixels)
    if image.mode == "P":
        result.putpalette(image.getpalette() + [0] * 3 * 60)
    return result


PALETTE = PLAIN.quantize(190)
DEEP = Image.fromarray(LEVELS.astype(np.uint16) * 257)
BEST = {"quality": 100, "subsampling": 0}
FRAMES = {"save_all": True, "append_images": [OTHER]}
FORMS = {
    "jpeg": lambda: (encode(PLAIN, "JPEG", **BEST), PLAIN),
    "progressive jpeg": lambda: (encode(PLAIN, "JPEG", progressive=True, **BEST), PLAIN),
    "grey jpeg": lambda: (encode(GREY, "JPEG", **BEST), GREY),
    "cmyk jpeg": lambda: (encode(PLAIN.convert("CMYK"), "JPEG", **BEST), PLAIN),
    "multi-picture jpeg": lambda: (encode(PLAIN, "MPO", **FRAMES, **BEST), PLAIN),
    "broken exif": lambda: (encode(PLAIN, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7fjunk", **BEST), PLAIN),
    "exif that is no tiff": lambda: (encode(PLAIN, "PNG", exif=b"Exif\0\0junkjunkjunk"), PLAIN),
    "orientation 9": lambda: (encode(PLAIN, "PNG", 9), PLAIN),
    "webp": lambda: (encode(PLAIN, "WEBP", lossless=True), PLAIN),
    "bmp": lambda: (encode(PLAIN, "BMP"), PLAIN),
    "tiff": lambda: (encode(PLAIN, "TIFF", compression="tiff_lzw"), PLAIN),
    "two-page tiff": lambda: (encode(PLAIN, "TIFF", save_all=True, append_images=[GREY.copy()]), PLAIN),
    "avif": lambda: (encode(PLAIN, "AVIF", quality=100, subsampling="4:4:4"), PLAIN),
    "heic": lambda: (heic(PLAIN), PLAIN),
    "one bit": lambda: (encode(GREY.convert("1")), GREY.convert("1")),
    "animated gif": lambda: (encode(PALETTE, "GIF", **FRAMES), PALETTE),
    "animated png": lambda: (encode(PLAIN, "PNG", **FRAMES), PLAIN),
    "animated webp": lambda: (encode(PLAIN, "WEBP", lossless=True, **FRAMES), PLAIN),
    "rgba png": lambda: (encode(with_alpha(PLAIN)), with_white_hole(PLAIN)),
    "rgba webp": lambda: (encode(with_alpha(PLAIN), "WEBP", lossless=True), with_white_hole(PLAIN)),
    "rgba tiff": lambda: (encode(with_alpha(PLAIN), "TIFF"), with_white_hole(PLAIN)),
    "rgba heic": lambda: (heic(with_alpha(PLAIN)), with_white_hole(PLAIN)),
    "half alpha": lambda: (encode(Image.new("RGBA", (9, 9), (0, 0, 255, 128))), Image.new("RGB", (9, 9), (127, 127, 255))),
    "grey and alpha": lambda: (encode(with_alpha(GREY)), with_white_hole(GREY)),
    "colour key": lambda: (encode(keyed(PLAIN, (1, 2, 3)), transparency=(1, 2, 3)), with_white_hole(PLAIN)),
    "grey key": lambda: (encode(keyed(GREY, 0), transparency=0), with_white_hole(GREY)),
    "gif key": lambda: (encode(keyed(PALETTE, 200), "GIF", transparency=200), with_white_hole(PALETTE)),
    "palette alpha table": lambda: (encode(keyed(PALETTE, 200), transparency=b"\xff" * 200 + b"\0\x07"), with_white_hole(PALETTE)),
    "16-bit png": lambda: (encode(DEEP), GREY),
    "16-bit key": lambda: (encode(keyed(DEEP, 5), transparency=5), with_white_hole(GREY)),
    "16-bit big-endian tiff": lambda: (encode(Image.fromarray(np.asarray(DEEP).astype(">u2")), "TIFF"), GREY),
    "32-bit tiff": lambda: (encode(DEEP.convert("I"), "TIFF"), GREY),
    "32-bit tiff to 255": lambda: (encode(GREY.convert("I"), "TIFF"), GREY),
    "dark signed 16-bit tiff": lambda: (encode(Image.fromarray(LEVELS.astype(np.uint16)), "TIFF", tiffinfo={339: 2}), ImageOps.autocontrast(GREY)),
    "float tiff": lambda: (encode(Image.fromarray(LEVELS / np.float32(255)), "TIFF"), GREY),
    "float tiff to 255": lambda: (encode(GREY.convert("F"), "TIFF"), GREY),
}  # fmt: skip


@pytest.fixture(scope="module")
def model(zoo):
    return vitpack.load(zoo("naflex").path, precision="float32")


def assert_twins(model, content, twin):
    ours, expected = model.embed_images([content, twin.convert("RGB")])
    assert cosines(ours, expected) > 0.9999
    pixels = [
        model._info.images.prepare(source).values.astype(int)
        for source in (content, twin.convert("RGB"))
    ]
    assert abs(pixels[0] - pixels[1]).max() <= 4


@pytest.mark.parametrize("form", FORMS)
def test_a_form_matches_its_twin(model, form, tmp_path):
    content, twin = FORMS[form]()
    (tmp_path / "wrong.EPS").write_bytes(content)
    assert_twins(model, tmp_path / "wrong.EPS", twin)
    if "heic" not in form:
        assert_twins(model, Image.open(io.BytesIO(content)), twin)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(model, kind, orientation):
    marked = Image.open(io.BytesIO(encode(PLAIN, "PNG", orientation)))
    upright = ImageOps.exif_transpose(marked).convert("RGB")
    options = {
        "JPEG": BEST,
        "WEBP": {"lossless": True},
        "AVIF": {"quality": 100, "subsampling": "4:4:4"},
    }
    content = (
        heic(PLAIN, exif=marked.getexif().tobytes())
        if kind == "HEIC"
        else encode(PLAIN, kind, orientation, **options.get(kind, {}))
    )
    assert_twins(model, content, upright)
    assert (
        model._info.images.prepare.measure(content).grid == model._info.images.prepare(upright).grid
    )
    if kind != "HEIC":
        assert_twins(model, Image.open(io.BytesIO(content)), upright)


def decoded(source, at_least=None):
    with decoding.open_image(source, decoding.DecodeSettings()) as opened:
        size, image = opened.size, opened.decode(at_least)
        assert image.size == (size.width, size.height)
        return np.asarray(image)


def each_way(path):
    yield path
    for streamed in (False, True):
        with Image.open(path) as image:
            yield decoding.snapshot(image) if streamed else image


@pytest.mark.parametrize(
    ("tags", "turns"),
    [({274: 6}, -1), ({700: b'tiff:Orientation="6"'}, -1), ({274: 1, 700: b'tiff:Orientation="6"'}, 0)],
)  # fmt: skip
def test_a_tiff_is_turned_once_however_it_arrives(tmp_path, tags, turns):
    GREY.copy().save(path := tmp_path / "a.tif", tiffinfo=tags)
    for source in each_way(path):
        assert np.array_equal(decoded(source)[..., 0], np.rot90(LEVELS, turns))


@pytest.mark.parametrize(
    ("bits", "black_is_zero", "row"),
    [(12, 1, "fff 000 555 aaa"), (16, 0, "0000 ffff aaaa 5555"), (32, 1, "ffffffff 00000000 55555555 aaaaaaaa")],
)  # fmt: skip
def test_deep_tiffs_follow_their_tags(tmp_path, bits, black_is_zero, row):
    row = bytes.fromhex(row.replace(" ", ""))
    tags = {256: 4, 257: 1, 258: bits, 262: black_is_zero, 273: 8, 279: len(row)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    head = b"II*\0" + struct.pack("<I", 8 + len(row)) + row + struct.pack("<H", len(tags))
    (path := tmp_path / "a.tif").write_bytes(head + entries + bytes(4))
    for source in each_way(path):
        assert decoded(source)[0, :, 0].tolist() == [255, 0, 85, 170]


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "key"),
    [(2, 0, "18", "0001"), (4, 0, "05a0", "0005"), (16, 2, "0000" * 3 + "5500" * 3 + "aa00" * 3, "5500" * 3)],
)  # fmt: skip
def test_a_transparent_colour_at_another_depth(bits, colour_type, row, key):
    chunks = b"tRNS" + bytes.fromhex(key), b"IDAT" + zlib.compress(bytes.fromhex("00" + row))
    content = png(3, 1, bits, colour_type, *chunks, b"IEND")
    image = Image.open(io.BytesIO(content))
    for source in (content, image, image):
        assert decoded(source)[0, :, 0].tolist() == [0, 255, 170]


def test_fast_decoding_takes_no_heic_thumbnail():
    content = heic(picture(256, 192), thumbnails=[64])
    assert decoded(content, vitpack.Size(width=32, height=24)).shape == (192, 256, 3)


def test_a_stream_may_close_any_file_it_has_given(tmp_path):
    (path := tmp_path / "a.png").write_bytes(encode(PLAIN))
    with path.open("rb", buffering=0) as file:
        kept = decoding.snapshot(file)
    assert np.array_equal(decoded(kept), PLAIN)


def test_pillows_own_limit_is_not_called_damage(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert decoded(encode(PLAIN)).shape == (64, 96, 3)
    with pytest.raises(vitpack.InputError, match=r"limit of 0.002 megapixels.*MAX_IMAGE_PIXELS"):
        decoded(encode(PLAIN, "TIFF"))


@pytest.mark.parametrize("entry", [(270, 2, 100, 5000), (296, 3, 2, 0x20002)])
def test_broken_exif_prints_no_warning(entry):
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 2, *entry, 0x5011A) + bytes(12)
    program = """
import sys
from vitpack.inputs.images.decoding import open_image
from vitpack.spec import DecodeSettings
with open_image(sys.stdin.buffer, DecodeSettings()) as opened:
    opened.decode()
"""  # a process of its own, as pytest replaces the warning filters
    content = encode(PLAIN, "JPEG", exif=exif)
    result = subprocess.run([sys.executable, "-c", program], input=content, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_decoding_does_not_make_other_warnings_repeat():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(3):
            decoded(encode(PLAIN))
            warnings.warn("the application's own", stacklevel=1)
    assert len(shown) == 1


def png(width, height, bits, colour_type, *rest):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0), *rest]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not an image"),
        (encode(PLAIN, "JPEG")[:-400], "cut off or damaged"),
        (encode(PLAIN, "PNG")[:-400], "cut off or damaged"),
        (encode(PLAIN, "WEBP")[:-100], "cut off or damaged"),
        (png(16001, 16000, 8, 2, b"IDAT"), "over the limit of 256 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(model, content, message):
    with pytest.raises(vitpack.InputError, match=message):
        model.embed_images(content)


def test_a_side_has_a_limit(model):
    thin = Image.new("L", (1, 65_536))
    files = [png(1, 64_000_000, 8, 0, b"IDAT"), png(64_000_000, 1, 8, 0, b"IDAT")]
    for source in (*files, thin, np.asarray(thin).T, encode(thin, "TIFF"), encode(thin, "BMP")):
        with pytest.raises(vitpack.InputError, match="65,535 on a side"):
            model.embed_images(source)
    assert len(model.embed_images([thin.crop((0, 0, 1, 65_535))])) == 1


def test_limits_can_be_set(zoo, tmp_path):
    with (tmp_path / "huge.jpg").open("wb") as sparse:
        sparse.truncate(513_000_000)
    cases = [
        ({}, tmp_path / "huge.jpg", "512 MB"),
        ({"max_decoded_pixels": 6000}, PLAIN, "96x64 pixels"),
    ]
    for options, source, message in [
        *cases,
        ({"max_file_bytes": 99}, encode(PLAIN), "over the limit"),
    ]:
        with pytest.raises(vitpack.InputError, match=message):
            vitpack.load(zoo("clip").path, **options).embed_images(source)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP"]), st.data())
def test_damage_is_never_another_kind_of_error(zoo, kind, data):
    content = bytearray(encode(picture(20, 12), kind))
    for place, value in data.draw(
        st.lists(st.tuples(st.integers(0, 150), st.integers(0, 255)), min_size=1)
    ):
        content[place] = value
    model = vitpack.load(zoo("siglip").path, max_decoded_pixels=1_000_000)
    (batch,) = model.iter_image_embeddings([bytes(content)], on_error="skip")
    assert len(batch.indices) + len(batch.errors) == 1


@pytest.mark.parametrize("name", ["clip", "llava-padded", "naflex", "pixtral"])
def test_thin_images_need_no_large_buffer(zoo, name, monkeypatch):
    model, areas, make = (
        vitpack.load(zoo(name).path, image_size=224 if name == "clip" else None),
        [],
        Image.Image._new,
    )
    monkeypatch.setattr(
        Image.Image, "_new", lambda self, core: areas.append(np.prod(core.size)) or make(self, core)
    )
    colour = Image.new("RGB", (1, 1), (200, 30, 90))
    features = model.image_features(
        [colour, colour.resize((1, 10_000)), colour.resize((10_000, 1))]
    )
    assert max(areas) <= 32_000_000
    if name == "clip":
        assert cosines(features[1], features[0]).min() > 0.9999


@pytest.mark.parametrize("name", ["clip", "siglip", "naflex", "llava-padded"])
def test_a_large_photograph(zoo, name):
    large = Image.open(io.BytesIO(content := encode(picture(2400, 1700), "JPEG", 6)))
    expected = zoo(name).features(ImageOps.exif_transpose(large))
    exact, fast = (
        vitpack.load(zoo(name).path, precision="float32", fast_decode=fast).image_features(content)[
            0
        ]
        for fast in (False, True)
    )
    assert cosines(exact, expected).min() > 0.9999
    assert cosines(fast, expected).mean() > 0.99 and not fast.equal(exact)


def cost_of(model, source):
    with pytest.raises(decoding.TooManyPixels) as raised:
        model._info.images.prepare(source, lambda pixels, cost: False)
    return raised.value.cost


def test_large_images_wait_for_memory(model, monkeypatch):
    monkeypatch.setattr(decoding, "MEMORY_BUDGET", Budget(2 * cost_of(model, PLAIN)))
    inside, most, decode = [], [], decoding.to_rgb

    def watched(*arguments):
        inside.append(1)
        time.sleep(0.02)
        most.append(len(inside))
        inside.pop()
        return decode(*arguments)

    monkeypatch.setattr(decoding, "to_rgb", watched)
    sources = [encode(PLAIN)] * 8 + [encode(picture(300, 200))]
    workers = [threading.Thread(target=model._info.images.prepare, args=(s,)) for s in sources]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, workers))
    assert len(most) == 9 and max(most) <= 2
