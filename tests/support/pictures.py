import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import skimage
from PIL import Image, ImageDraw

from vitpack.inputs.images.decoding import open_image
from vitpack.spec import DecodeSettings

PHOTOGRAPH_FOLDER = Path(skimage.__file__).parent / "data"
PHOTOGRAPHS = [
    PHOTOGRAPH_FOLDER / name
    for name in (
        "astronaut.png",
        "camera.png",
        "chelsea.png",
        "coffee.png",
        "coins.png",
        "hubble_deep_field.jpg",
        "motorcycle_left.png",
        "rocket.jpg",
    )
]


def crops_of_photographs(count):
    """The photographs themselves, and then smaller and smaller parts of them."""
    images = []
    for index in range(count):
        turn, which = divmod(index, len(PHOTOGRAPHS))
        image = Image.open(PHOTOGRAPHS[which]).convert("RGB")
        image.info.clear()  # the references do not heed a colour profile
        across, down = (side * turn // 40 for side in image.size)
        images.append(image.crop((across * (turn % 2), down, image.width - across, image.height)))
    return images


def picture(width=64, height=48, seed=0):
    """Smooth colour with some noise: unlike any other seed's, and unlike itself when turned."""
    random = np.random.default_rng([seed, width, height])
    coarse = Image.fromarray(random.integers(0, 256, (4, 5, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(
        np.clip(smooth + random.normal(0, 4, smooth.shape), 0, 255).astype(np.uint8)
    )


def typed_page(text):
    page = Image.new("RGB", (620, 877), "white")
    ImageDraw.Draw(page).multiline_text((50, 70), text, "black", font_size=38, spacing=24)
    return page


def encode(image, kind="PNG", orientation=None, **options):
    if orientation is not None:
        exif = Image.Exif()
        exif[0x0112] = orientation
        options["exif"] = exif.tobytes()
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def fill_folder(folder, count, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{index:04d}.png" for index in range(first, first + count)]
    for index, path in enumerate(paths, first):
        picture(seed=index).save(path)
    return paths


AWKWARD = [picture(*size) for size in [(80, 50), (33, 97), (45, 45), (1, 1), (200, 131)]]


def seen(source, **settings):
    """The pixels that the decoder gives."""
    with open_image(source, DecodeSettings(**settings)) as opened:
        size, image = opened.size, opened.decode()
        assert (image.mode, image.size) == ("RGB", (size.width, size.height))
        return np.asarray(image)


def levels_off(pixels, twin):
    return abs(pixels.astype(int) - np.asarray(twin.convert("RGB"))).mean()


def png_chunk(kind, content):
    checksum = struct.pack(">I", zlib.crc32(kind + content))
    return struct.pack(">I", len(content)) + kind + content + checksum


def heic(image, **options):
    heif = pytest.importorskip("pillow_heif", reason="pillow-heif is not installed")
    buffer = io.BytesIO()
    heif.from_pillow(image).save(buffer, quality=-1, chroma=444, **options)
    return buffer.getvalue()
