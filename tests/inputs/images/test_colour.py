"""Profiles, HDR and deep grey, each against the sRGB picture that it was made from."""

import base64
import io
import json
import re
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from support import colour
from support.colour import BT2020, P3, PROPHOTO, as_image, light_of, srgb_signal
from support.commands import vitpack_command
from support.pictures import encode, heic, levels_off, picture, png_chunk, seen

import vitpack
from vitpack.inputs.images import decoding
from vitpack.inputs.images.colour import icc_profiles

PLAIN = picture(96, 64)
GREY = PLAIN.convert("L")
WIDE, WIDE_PROFILE = (
    as_image(light_of(PLAIN, PROPHOTO) ** (1 / 1.8)),
    colour.rgb_profile(PROPHOTO, 1.8),
)
DARK, DARK_PROFILE = light_of(GREY) ** (1 / 1.4), colour.grey_profile(1.4)
KINDS = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "PNG": {},
    "WEBP": {"lossless": True},
    "TIFF": {},
    "AVIF": {"quality": 100, "subsampling": "4:4:4"},
}


def wide(kind, image=WIDE):
    if kind == "HEIC":
        return heic(image, icc_profile=WIDE_PROFILE)
    return encode(image.copy(), kind, icc_profile=WIDE_PROFILE, **KINDS[kind])


def png_with(image, *chunks):
    content = encode(image)
    return content[:33] + b"".join(png_chunk(*chunk) for chunk in chunks) + content[33:]


def coded(kind, image, primaries, curve):
    if kind == "PNG":
        return png_with(image, (b"cICP", bytes([primaries, curve, 0, 1])))
    if kind == "HEIC":
        codes = {"color_primaries": primaries, "transfer_characteristics": curve}
        return heic(image, matrix_coefficients=6, full_range_flag=1, **codes)
    content = encode(image, kind, **KINDS[kind])
    return content.replace(b"nclx\0\x01\0\x0d", b"nclx" + struct.pack(">HH", primaries, curve))


CHROMATICITY = struct.pack(">8I", 34570, 35850, 73470, 26530, 15960, 84040, 3660, 10)  # ProPhoto's
FORMS = {
    **{kind: lambda kind=kind: (wide(kind), PLAIN) for kind in [*KINDS, "HEIC"]},
    "palette": lambda: (wide("PNG", Image.fromarray(np.asarray(WIDE)[:8, :8]).quantize()), PLAIN.crop((0, 0, 8, 8))),
    "grey": lambda: (encode(as_image(DARK), icc_profile=DARK_PROFILE), GREY),
    "grey jpeg": lambda: (encode(as_image(DARK), "JPEG", quality=100, icc_profile=DARK_PROFILE), GREY),
    "grey and alpha": lambda: (encode(as_image(DARK).convert("LA"), icc_profile=DARK_PROFILE), GREY),
    "16-bit grey": lambda: (encode(Image.fromarray((DARK * 65535).astype(np.uint16)), "TIFF", icc_profile=DARK_PROFILE), GREY),
    "png gamma": lambda: (png_with(as_image(DARK), (b"gAMA", struct.pack(">I", 71429))), GREY),
    "png primaries": lambda: (png_with(WIDE, (b"gAMA", struct.pack(">I", 55556)), (b"cHRM", CHROMATICITY)), PLAIN),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_a_profile_is_followed_unless_turned_off(form):
    content, twin = FORMS[form]()
    assert levels_off(seen(content), twin) < 1.5
    assert levels_off(seen(content, color_profiles=False), twin) > 8
    if form != "HEIC":
        streamed = decoding.snapshot(Image.open(io.BytesIO(content)))
        for setting in (True, False):
            assert np.array_equal(*(seen(s, color_profiles=setting) for s in (streamed, content)))


@pytest.mark.parametrize("kind", ["PNG", "AVIF"])
def test_a_pillow_image_that_is_not_loaded_has_its_code_points(kind):
    content = coded(kind, as_image(srgb_signal(light_of(PLAIN, P3))), 12, 13)
    for pass_on in (lambda image: image, decoding.snapshot):
        assert np.array_equal(seen(pass_on(Image.open(io.BytesIO(content)))), seen(content))


ADOBE_RGB = np.array([[0.6097, 0.2053, 0.1492], [0.3111, 0.6257, 0.0632], [0.0195, 0.0609, 0.7446]])
ADOBE = as_image(light_of(PLAIN, ADOBE_RGB) ** (256 / 563))


def camera_exif(space, index, order="<"):
    exif = Image.Exif()
    exif.endian = order
    exif[0x8769] = {0xA001: space, 0xA005: {1: index}}
    exif[0x010E] = "R03"  # a description, which says nothing of colour
    return exif.tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("marks", [(0xFFFF, "R03"), (2, "R98")])
def test_adobe_rgb_that_only_exif_declares(kind, order, marks):
    content = encode(ADOBE, kind, exif=camera_exif(*marks, order), **KINDS[kind])
    for source in (content, decoding.snapshot(Image.open(io.BytesIO(content)))):
        assert levels_off(seen(source), PLAIN) < 1.5
    assert levels_off(seen(content, color_profiles=False), PLAIN) > 4


def test_other_exif_changes_no_colour_and_a_profile_wins():
    for marks in [(1, "R98"), (1, "R03"), (0xFFFF, "R98")]:
        assert np.array_equal(seen(encode(PLAIN, exif=camera_exif(*marks))), PLAIN)
    exif = camera_exif(0xFFFF, "R03")
    assert levels_off(seen(encode(WIDE, exif=exif, icc_profile=WIDE_PROFILE)), PLAIN) < 1.5
    assert np.array_equal(seen(encode(PLAIN, exif=b"Exif\0\0junkR03\0")), PLAIN)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_follows_its_press(kind):
    inks = Image.new("CMYK", (8, 8), (128, 200, 0, 0))
    content = encode(inks, kind, icc_profile=colour.press_profile(), **KINDS[kind])
    assert abs(seen(content).astype(int) - 119).max() <= 3  # a lightness of 50


def test_lab():
    lab = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    assert levels_off(seen(encode(PLAIN.convert("LAB"), "TIFF", icc_profile=lab)), PLAIN) < 1.5


@pytest.mark.parametrize(
    "profile",
    [b"junk", WIDE_PROFILE[:150], DARK_PROFILE, colour.press_profile(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()],
    ids=["junk", "cut off", "grey", "cmyk", "srgb"],
)  # fmt: skip
def test_a_broken_unfitting_or_srgb_profile_costs_no_conversion(profile):
    content = encode(PLAIN, icc_profile=profile)
    assert np.array_equal(seen(content), PLAIN)
    assert icc_profiles.conversion_for(Image.open(io.BytesIO(content))) is icc_profiles.unchanged


def test_the_background_is_white_in_srgb():
    clear = Image.new("RGBA", (4, 4), (0, 0, 0, 128))
    assert (seen(wide("PNG", clear)) == 127).all()


@pytest.mark.parametrize("kind", ["HEIC", "AVIF", "PNG"])
@pytest.mark.parametrize(
    ("codes", "signal"),
    [
        ((12, 13), srgb_signal(light_of(PLAIN, P3))),
        ((9, 1), srgb_signal(light_of(PLAIN, BT2020))),
        ((9, 16), colour.pq_signal(203 * light_of(PLAIN, BT2020))),
        ((9, 18), colour.hlg_signal(203 * light_of(PLAIN, BT2020))),
    ],
    ids=["display p3", "bt.2020", "pq", "hlg"],
)
def test_code_points(kind, codes, signal):
    content = coded(kind, as_image(signal), *codes)
    assert levels_off(seen(content), PLAIN) < (5 if codes[1] in (16, 18) else 2)
    assert levels_off(seen(content, color_profiles=False), as_image(signal)) < 1
    assert levels_off(seen(content, color_profiles=False), PLAIN) > 4


def test_highlights_are_compressed_not_clipped():
    nits = np.array([[0, 50, 203, 400, 1000, 10_000]])[..., None].repeat(3, 2)
    levels = seen(coded("PNG", as_image(colour.pq_signal(nits)), 9, 16))[0, :, 0].astype(int)
    assert (np.diff(levels) > 0).all() and levels[0] == 0 and levels[2] > 225


@pytest.mark.parametrize("name", ["clip", "naflex", "llava-padded"])
def test_converting_after_the_resize_matches_converting_first(zoo, name):
    def patches(source, **options):
        return vitpack.load(zoo(name).path, **options)._info.images.prepare(source).values

    assert abs(patches(wide("PNG")).astype(int) - patches(PLAIN)).mean() < 1
    assert np.array_equal(patches(wide("PNG"), color_profiles=False), patches(WIDE))


def test_the_flag(zoo, tmp_path):
    paths = tmp_path / "tagged.png", tmp_path / "bare.png"
    paths[0].write_bytes(wide("PNG"))
    WIDE.save(paths[1])
    command = "classify", *paths, "-l", "a", "-l", "b", "--json", "-m", zoo("clip").path
    for flags, alike in [((), False), (("--no-color-profiles",), True)]:
        tagged, bare = json.loads(vitpack_command(*command, *flags).output)
        assert (tagged["scores"] == pytest.approx(bare["scores"], abs=1e-5)) == alike


def test_a_contact_sheet_shows_the_converted_picture(zoo, tmp_path):
    path, store, page = tmp_path / "a.png", tmp_path / "store", tmp_path / "page.html"
    path.write_bytes(wide("PNG"))
    vitpack.embed_to_store(vitpack.load(zoo("clip").path), path, store)
    vitpack_command("search", store, "a cat", "--html", page)
    thumbnail = base64.b64decode(re.search('base64,([^"]*)', page.read_text())[1])
    assert levels_off(seen(thumbnail), PLAIN) < 5


def test_threads_share_a_transform():
    contents = [wide("PNG", picture(seed=seed)) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(seen, contents)), list(map(seen, contents)))


FULL = ImageOps.autocontrast(GREY)
UNIT = np.asarray(FULL) / 255


def with_corner(values, value, side):
    values = values.copy()
    values[:side, :side] = value
    return values


RANGES = {
    "10 bits in 16": (UNIT * 1023).astype(np.uint16),
    "12 bits in 16": (UNIT * 4095).astype(np.uint16),
    "14 bits in 16": (UNIT * 16383).astype(np.uint16),
    "thermal": (UNIT * 900 + 29_000).astype(np.uint16),
    "just over 255": (UNIT * 300).astype(np.int32),
    "large offset": (UNIT * 255 + 2e9).round().astype(np.int32),
    "just over 1": np.float32(UNIT * 1.05),
    "metres": np.float32(UNIT * 20),
    "tiny": np.float32(UNIT * 1e-6),
    "negative": np.float32(UNIT * 500 - 1000),
    "hot pixel": np.float32(with_corner(UNIT, 200, 1)),
    "gaps": np.float32(with_corner(UNIT * 9 + 400, np.nan, 4)),
    "gaps as the lowest float": np.float32(with_corner(UNIT * 9 + 400, -3.4e38, 4)),
    "gaps by tag": np.float32(with_corner(UNIT * 9 + 400, -9999, 4)),
}


@pytest.mark.parametrize("name", RANGES)
def test_deep_grey_keeps_its_contrast(name):
    content = encode(Image.fromarray(RANGES[name]), "TIFF", tiffinfo={42113: "-9999"})
    assert levels_off(seen(content), FULL) < 3


def test_with_profiles_off_deep_grey_keeps_the_usual_range():
    content = encode(Image.fromarray(RANGES["12 bits in 16"]))
    expected = (RANGES["12 bits in 16"] / 257).round()
    assert np.array_equal(seen(content, color_profiles=False)[..., 0], expected)


@pytest.mark.parametrize(("value", "level"), [(0.2, 51), (0, 0), (np.nan, 0)])
def test_a_float_image_of_one_value(value, level):
    assert (seen(Image.new("F", (3, 3), value)) == level).all()
