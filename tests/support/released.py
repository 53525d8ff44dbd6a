"""The library that the committed stores of earlier releases were made from."""

import os

from support.archives import tar_of
from support.pictures import encode, picture

TIME = 1_600_000_001_234_567_891


def fill_library(folder):
    """Returns each id's picture. BMPs have the same bytes under any Pillow."""
    pictures = {
        name: picture(16, 16, seed) for seed, name in enumerate(["a.bmp", "b.bmp", "c.bmp"])
    }
    members = {
        name: picture(16, 16, seed) for seed, name in enumerate(["0.bmp", "0.back.bmp", "1.bmp"], 3)
    }
    files = {name: encode(image, "BMP") for name, image in pictures.items()}
    files["s.tar"] = tar_of(
        [*((name, encode(m, "BMP")) for name, m in members.items()), ("1.json", b"{}")]
    )
    files["bad.bmp"] = b"junk"
    folder.mkdir(parents=True)
    for number, (name, content) in enumerate(files.items()):
        (folder / name).write_bytes(content)
        os.utime(folder / name, ns=(TIME, TIME + number * 10**10))
    return pictures | dict(
        zip(["s.tar/0", "s.tar/0.back.bmp", "s.tar/1"], members.values(), strict=True)
    )


def reorganise(folder, pictures):
    """Swaps two names, and changes a third."""
    for old, new in [
        ("a.bmp", "spare"),
        ("b.bmp", "a.bmp"),
        ("spare", "b.bmp"),
        ("c.bmp", "d.bmp"),
    ]:
        (folder / old).rename(folder / new)
        pictures[new] = pictures.pop(old)
