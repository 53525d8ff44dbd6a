"""Living in a store: later searches, duplicates and their threshold, and a renamed folder."""

import io
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import pyarrow
from PIL import Image

import vitpack
from benchmarks import material
from benchmarks.harness import SIGLIP, interleave, scratch, table, whole_process
from vitpack.bulk.locations import Location
from vitpack.bulk.store.manifest import Manifest
from vitpack.bulk.store.parts import Part, schema_for
from vitpack.engine import EmbedImages
from vitpack.model.model import engine_of
from vitpack.spec import DEFAULT_MODEL, DUPLICATE_SCORE

PART_ROWS = 40_000


def random_store(path: Path, model: vitpack.Model, rows: int) -> np.ndarray:
    """One row in a hundred is a near copy of the one before it."""
    random, store = np.random.default_rng(0), Location.parse(path)
    vectors = random.standard_normal((rows, 768), np.float32)
    vectors[1::100] = vectors[::100] + 0.1 * vectors[1::100]
    vectors /= np.sqrt(np.einsum("nd,nd->n", vectors, vectors))[:, None]
    store.make_folder()
    Manifest.of(engine_of(model).info, EmbedImages(), [], None).write(store)
    schema = schema_for(768, [], "float32")
    for number, first in enumerate(range(0, rows, PART_ROWS), 1):
        own = vectors[first : first + PART_ROWS]
        ids = [f"/photos/{n // 1000:05d}/IMG_{n:08d}.jpg" for n in range(first, first + len(own))]
        column = pyarrow.FixedSizeListArray.from_arrays(own.reshape(-1), 768)
        Part.new(store, number).write(schema, [pyarrow.table([ids] * 3 + [column], schema=schema)])
    return vectors


def search(folder: Path) -> None:
    model = vitpack.load(SIGLIP, device="cpu")
    vectors = random_store(folder / "store", model, 1_000_000)
    store, query = vitpack.open_store(folder / "store", model=model), model.embed_texts("a cat")
    start = time.perf_counter()
    store.search(vector=query)
    first = time.perf_counter() - start
    runs = {
        "A NumPy product": lambda: vectors @ query,
        "A later search, by vector": partial(store.search, vector=query),
        "The same, with embedding a text": partial(store.search, "a cat"),
        "By vector, under a folder": partial(store.search, vector=query, under="/photos"),
    }
    seconds, results = interleave(runs, 9, pause=0.3)
    scores, *found = results.values()
    best = [f"{n:08d}.jpg" for n in np.argsort(-scores)[:10]]
    assert all([match.id[-12:] for match in matches] == best for matches in found)
    seconds["The first search, which reads the store"] = first
    rows = [
        [name, f"{s:.3f}", f"{s / seconds['A NumPy product']:.2f}"] for name, s in seconds.items()
    ]
    table("A million rows of width 768", ["Work", "Seconds", "Ratio"], rows)


def duplicates(folder: Path) -> None:
    import faiss

    vectors = random_store(folder / "store", vitpack.load(SIGLIP), 100_000)

    def peer() -> int:
        index = faiss.IndexFlatIP(768)
        index.add(vectors)
        return (len(index.range_search(vectors, DUPLICATE_SCORE)[1]) - len(vectors)) // 2

    peaks = []

    def ours() -> None:
        command = [sys.executable, "-m", "vitpack", "duplicates", folder / "store"]
        peaks.append(whole_process(*command)[1])

    runs = {"FAISS's exact range search, in memory": peer, "`vitpack duplicates`": ours}
    seconds, results = interleave(runs, 1, warm_up=False)
    pairs = next(iter(results.values())), len(vitpack.open_store(folder / "store").duplicates())
    rows = [
        [name, f"{taken:.0f}", found, peak]
        for (name, taken), found, peak in zip(
            seconds.items(), pairs, ["", f"{max(peaks):.0f}"], strict=True
        )
    ]
    table("Duplicates in 100,000 rows", ["Engine", "Seconds", "Pairs", "Peak MB"], rows)


def _recompressed(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def _cropped(image: Image.Image, kept: float) -> Image.Image:
    left, top = (round(side * (1 - kept) / 2) for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top))


COPIES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "Half the size": lambda image: image.reduce(2),
    "JPEG quality 75": partial(_recompressed, quality=75),
    "JPEG quality 30": partial(_recompressed, quality=30),
    "Half the size, and JPEG quality 75": lambda image: _recompressed(image.reduce(2), 75),
    "Cropped to 90% of each side": partial(_cropped, kept=0.9),
    "Cropped to 70%": partial(_cropped, kept=0.7),
}


def _halves(image: Image.Image) -> Iterator[Image.Image]:
    """Different pictures of one scene, as a library has many of."""
    for left in (0, image.width // 2):
        yield image.crop((left, 0, left + image.width // 2, image.height))


def threshold(folder: Path) -> None:
    images, columns = material.photographs(len(material.PHOTOGRAPHS)), {}
    for name in (DEFAULT_MODEL, "facebook/dinov2-small"):
        embed = vitpack.load(name, device="cpu").embed_images
        own = embed(images)
        found = {kind: (embed(map(copy, images)) * own).sum(1) for kind, copy in COPIES.items()}
        found["Two halves of one photograph"] = [np.dot(*embed(_halves(i))) for i in images]
        found["Different photographs"] = [a @ b for a, b in combinations(own, 2)]
        columns[name] = {
            kind: " / ".join(f"{v:.3f}" for v in np.percentile(cosines, [0, 50, 100]))
            + f" ({np.mean(np.array(cosines) >= DUPLICATE_SCORE):.0%})"
            for kind, cosines in found.items()
        }
    rows = [[kind, *(column[kind] for column in columns.values())] for kind in found]
    table(
        "Least / median / greatest cosine, and the share that is grouped", ["Pair", *columns], rows
    )


def moves(folder: Path) -> None:
    """A tiny model fills the store; the real one's rate is taken on a few of the same files."""
    (folder / "photos/before").mkdir(parents=True)
    originals = [image.resize((640, 480)) for image in material.photographs(100)]
    for index in range(10_000):
        originals[index % 100].save(folder / f"photos/before/{index}.jpg", comment=str(index))
    real, some = vitpack.load(SIGLIP, towers=["image"]), list(folder.glob("photos/before/99*"))
    start = time.perf_counter()
    vitpack.embed_to_store(real, some, folder / "real")
    first = (time.perf_counter() - start) / len(some) * 10_000

    tower = material.random_tower("tiny-wide")
    tower.save_pretrained(folder / "tiny")
    model = vitpack.load(folder / "tiny")
    vitpack.embed_to_store(model, folder / "photos", folder / "store")
    (folder / "photos/before").rename(folder / "photos/after")
    start = time.perf_counter()
    report = vitpack.embed_to_store(model, folder / "photos", folder / "store")
    taken = time.perf_counter() - start
    assert not report.embedded and len(vitpack.open_store(folder / "store")) == 10_000
    rows = [["The first job, from its rate", f"{first:.0f}", "1"]]
    rows += [["After renaming the folder", f"{taken:.1f}", f"{taken / first:.4f}"]]
    table("10,000 JPEGs of 640x480", ["Job", "Seconds", "Ratio"], rows)


for part in (search, duplicates, threshold, moves):
    if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
        with scratch() as temporary:
            part(Path(temporary))
