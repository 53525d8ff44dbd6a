"""JPEGs that libjpeg would complete with made-up pixels, and whole ones that look like them."""

import io
import re
import struct

import numpy as np
import pytest
from PIL import Image, ImageFile
from support.pictures import PHOTOGRAPHS, encode, picture, seen

import vitpack
from vitpack.inputs.images import decoding, jpeg

END = b"\xff\xd9"
PLAIN = picture(200, 136)
VIDEO = b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(5000)
KINDS = {
    "baseline": ("RGB", {}),
    "optimised": ("RGB", {"optimize": True}),
    "full chroma": ("RGB", {"subsampling": 0}),
    "restarts": ("RGB", {"restart_marker_rows": 1}),
    "progressive": ("RGB", {"progressive": True}),
    "progressive restarts": ("RGB", {"progressive": True, "restart_marker_rows": 1}),
    "progressive, a restart each block": ("RGB", {"progressive": True, "restart_marker_blocks": 1}),
    "grey": ("L", {}),
    "cmyk": ("CMYK", {}),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def saved(kind, image=PLAIN):
    mode, options = KINDS[kind]
    return encode(image.convert(mode), "JPEG", quality=90, **options)


def pillows(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def assert_damaged(source, at_least=None):
    with (
        pytest.raises(vitpack.InputError, match="cut off or damaged"),
        decoding.open_image(source, decoding.DecodeSettings()) as opened,
    ):
        opened.decode(at_least)


@each_kind
@pytest.mark.parametrize("share", [0.3, 0.5, 0.75, 0.9, 0.97])
def test_a_cut_is_reported_whatever_follows_it(kind, share):
    content = saved(kind)
    kept = content[: int(len(content) * share)]
    zeros = bytes(len(content) - len(kept))
    for tail in (END, END + VIDEO, END + content, zeros, zeros + END, zeros * 50):
        assert_damaged(kept + tail)
        assert_damaged(kept + tail, vitpack.Size(width=25, height=17))


@pytest.mark.parametrize("kind", ["restarts", "progressive", "progressive restarts"])
def test_a_cut_at_a_scan_or_a_restart(kind):
    content = saved(kind)
    cuts = [found.start() for found in re.finditer(rb"\xff[\xd0-\xd7\xda]", content)]
    for cut in cuts[1:-2] if kind == "progressive restarts" else cuts[1:]:
        assert_damaged(content[:cut] + END)


def test_a_file_with_a_scan_for_each_component_needs_them_all():
    grey = saved("grey")
    frame, scan = grey.index(b"\xff\xc0"), grey.index(b"\xff\xda")
    three = struct.pack(">HHBHHB", 0xFFC0, 17, 8, 136, 200, 3) + b"\1\x11\0\2\x11\0\3\x11\0"
    head = grey[:frame] + three + grey[frame + 13 : scan]
    scans = [grey[scan : scan + 5] + bytes([n]) + grey[scan + 6 : -2] for n in (1, 2, 3)]
    assert np.array_equal(seen(whole := head + b"".join(scans) + END), pillows(whole))
    assert_damaged(head + scans[0] + END)
    assert_damaged(head + scans[0] + scans[1] + END)


def test_tables_may_come_before_the_picture():
    content = encode(PLAIN, "JPEG", streamtype=1) + encode(PLAIN, "JPEG", streamtype=2)
    assert np.array_equal(seen(content), pillows(content))
    assert_damaged(content[:-500] + END)


def test_only_the_first_picture_of_an_mpo_counts():
    content = encode(PLAIN, "MPO", save_all=True, append_images=[picture(seed=1)])
    end = content.index(END)
    assert np.array_equal(seen(content[:-200]), pillows(content))
    assert_damaged(content[: end // 2] + content[end:])


@each_kind
@pytest.mark.parametrize("level", [None, 128, 255, 0])
def test_a_whole_picture_is_read_however_it_ends(kind, level):
    for height in range(128, 144, 2):  # so that the last byte is padded in several ways
        image = picture(200, height)
        if level is not None:
            image.paste((level,) * 3, (0, 40, *image.size))
        content = saved(kind, image)
        for tail in (b"", VIDEO, bytes(300), content[:900]):
            assert np.array_equal(seen(content + tail), pillows(content))


@pytest.mark.parametrize("kind", ["optimised", "progressive"])
def test_a_large_picture_that_ends_in_grey(kind):
    image = PLAIN.resize((4800, 3600))
    image.paste((128,) * 3, (0, 3000, *image.size))
    content = saved(kind, image)
    assert seen(content)[-1, -1].tolist() == [128] * 3
    assert_damaged(content[: len(content) * 9 // 10] + END)


@each_kind
def test_an_ordinary_photograph_is_decoded_once(kind, monkeypatch):
    monkeypatch.delattr(jpeg, "is_whole")
    for path in PHOTOGRAPHS:
        with Image.open(path) as image:
            content = saved(kind, image)
        assert np.array_equal(seen(content), pillows(content))


@each_kind
def test_a_pillow_image_is_checked_until_it_is_loaded(kind):
    content = saved(kind)
    assert np.array_equal(seen(whole := Image.open(io.BytesIO(content))), pillows(content))
    assert np.array_equal(whole.convert("RGB"), pillows(content))
    cut = content[: len(content) // 2] + END
    image = Image.open(io.BytesIO(cut))
    for source in (image, image, decoding.snapshot(Image.open(io.BytesIO(cut)))):
        assert_damaged(source)


@each_kind
def test_pillows_leniency_does_not_apply(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_damaged(saved(kind)[:-900])
