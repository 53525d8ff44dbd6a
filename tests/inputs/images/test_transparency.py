"""The ground under a transparent picture, and channels that are not transparency."""

import io
import struct

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw
from support.pictures import encode, picture, seen

import vitpack
from vitpack.inputs.images import decoding

PLAIN = np.asarray(picture(96, 64))
SHAPE = np.tri(64, 96, dtype=bool)
MASK = SHAPE * np.uint8(255)


def cut_out(colour, alpha=MASK):
    image = Image.new("RGB", alpha.shape[::-1], colour)
    image.putalpha(Image.fromarray(alpha))
    return image


def indexed(colour):
    image = Image.fromarray(SHAPE.astype(np.uint8))
    image.putpalette([0, 0, 0, *colour])
    return image


def on_white(image):
    ground = Image.new("RGB", image.size, "white")
    ground.paste(image, mask=image)
    return np.asarray(ground)


FORMS = {
    "rgba": lambda colour: encode(cut_out(colour)),
    "grey and alpha": lambda colour: encode(cut_out(colour).convert("LA")),
    "palette": lambda colour: encode(indexed(colour), transparency=b"\0\xff"),
    "colour key": lambda colour: encode(indexed(colour).convert("RGB"), transparency=(0, 0, 0)),
    "16-bit key": lambda colour: encode(Image.fromarray(SHAPE * np.uint16(colour[0] * 257)), transparency=0),
    "gif": lambda colour: encode(indexed(colour), "GIF", transparency=0),
    "lossy webp": lambda colour: encode(cut_out(colour), "WEBP"),
    "avif": lambda colour: encode(cut_out(colour), "AVIF"),
    "tiff": lambda colour: encode(cut_out(colour), "TIFF"),
    "pillow": cut_out,
    "array": lambda colour: np.asarray(cut_out(colour)),
    "half clear": lambda colour: cut_out(colour, MASK // 2),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("colour", [(255, 255, 255), (250, 248, 240), (235, 235, 235)])
def test_a_picture_that_white_would_hide_is_shown(form, colour):
    pixels = seen(FORMS[form](colour))
    assert pixels[SHAPE].mean() - pixels[~SHAPE].mean() > 80


def test_white_words_beside_a_small_mark_and_a_soft_glow_are_shown():
    logo = Image.new("RGBA", (300, 60))
    draw = ImageDraw.Draw(logo)
    draw.text((50, 5), "White words", "white", font_size=40)
    draw.ellipse((5, 15, 35, 45), "red")
    glow = cut_out("white", 255 - np.asarray(Image.radial_gradient("L")))
    for image in (logo, logo.resize((3000, 600)), glow):
        assert seen(image)[0, 0].max() < 100


def test_other_transparent_pictures_lie_on_white():
    outlined, page = Image.new("RGBA", (400, 400)), Image.new("RGBA", (400, 400))
    ImageDraw.Draw(outlined).ellipse((20, 20, 380, 380), "white", "black")
    draw = ImageDraw.Draw(page)
    draw.rounded_rectangle((5, 5, 395, 395), 20, "white")
    draw.text((30, 30), "A window with a few lines\n" * 3, "black", font_size=16)
    photograph = Image.fromarray(np.dstack([PLAIN, MASK]))
    plain = [cut_out(colour) for colour in ("black", "yellow", "lightgrey")]
    blank = [Image.new("RGBA", (9, 1), (255, 255, 255, alpha)) for alpha in (0, 128, 255)]
    for image in (outlined, page, photograph, cut_out("black", MASK // 16), *plain, *blank):
        assert np.array_equal(seen(image), on_white(image))


def psd(planes, mode=3, layers=0, packed=False, resources=b""):
    def section(content):
        return struct.pack(">I", len(content)) + content

    header = b"8BPS" + struct.pack(">H6xHIIHH", 1, len(planes), 64, 96, 8, mode)
    layer = bytes(18) + b"8BIMnorm\xff\0\0\0" + section(bytes(12))
    records = section(struct.pack(">h", layers) + layer * abs(layers)) + bytes(4) if layers else b""
    rows = [b"\x5f" * packed + row.tobytes() for plane in planes for row in plane]
    lengths = struct.pack(">H", 97) * len(rows) * packed
    sections = section(b"") + section(resources) + section(records)
    return header + sections + struct.pack(">H", packed) + lengths + b"".join(rows)


def each_way(content):
    return content, Image.open(io.BytesIO(content)), decoding.snapshot(Image.open(io.BytesIO(content)))  # fmt: skip


COLOURS = list(PLAIN.transpose(2, 0, 1))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("layers", [0, 2])
@pytest.mark.parametrize("selections", [1, 2])
def test_a_saved_selection_is_not_transparency(packed, layers, selections):
    models = [(3, COLOURS, PLAIN), (1, COLOURS[:1], PLAIN[..., [0] * 3]), (4, [*COLOURS, MASK | 255], PLAIN)]  # fmt: skip
    for mode, planes, expected in models:
        for source in each_way(psd([*planes, *[MASK] * selections], mode, layers, packed)):
            assert np.array_equal(seen(source), expected)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("selections", [0, 1])
def test_a_psds_transparency(packed, selections):
    for source in each_way(psd([*COLOURS, MASK, *[~MASK] * selections], 3, -1, packed)):
        assert np.array_equal(seen(source), np.where(SHAPE[..., None], PLAIN, 255))


def test_a_psd_needs_its_merged_picture():
    def version(merged):
        return b"8BIM" + struct.pack(">HHIIBx", 1057, 0, 6, 1, merged)

    assert np.array_equal(seen(psd(COLOURS, layers=1, resources=version(True))), PLAIN)
    with pytest.raises(vitpack.InputError, match="Maximize Compatibility"):
        seen(psd(COLOURS, layers=1, resources=version(False)))


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("extras", [["unspecified"], ["unspecified"] * 2, ["unassalpha"], ["unassalpha", "unspecified"]])  # fmt: skip
def test_a_tiffs_extra_samples_are_alpha_only_if_it_says_so(compression, extras):
    samples, buffer = np.dstack([PLAIN, *[MASK] * len(extras)]), io.BytesIO()
    options = {"extrasamples": extras, "compression": compression, "planarconfig": "contig"}
    tifffile.imwrite(buffer, samples, photometric="rgb", **options)
    expected = np.where(SHAPE[..., None], PLAIN, 255) if "unassalpha" in extras else PLAIN
    assert np.array_equal(seen(buffer.getvalue()), expected)
