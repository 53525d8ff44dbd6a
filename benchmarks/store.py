"""Living in a store: later searches, similar rows, and a renamed folder."""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import vitpack
from benchmarks import material
from benchmarks.harness import SIGLIP, interleave, scratch, table, whole_process
from benchmarks.stores import random_store
from vitpack.spec import SIMILAR_SCORE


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
        return (len(index.range_search(vectors, SIMILAR_SCORE)[1]) - len(vectors)) // 2

    peaks = []

    def ours() -> None:
        command = [sys.executable, "-m", "vitpack", "duplicates", folder / "store", "--similar"]
        peaks.append(whole_process(*command)[1])

    runs = {"FAISS's exact range search, in memory": peer, "`vitpack duplicates --similar`": ours}
    seconds, results = interleave(runs, 1, warm_up=False)
    pairs = (
        next(iter(results.values())),
        len(vitpack.open_store(folder / "store").duplicates(similar=True)),
    )
    rows = [
        [name, f"{taken:.0f}", found, peak]
        for (name, taken), found, peak in zip(
            seconds.items(), pairs, ["", f"{max(peaks):.0f}"], strict=True
        )
    ]
    table("Duplicates in 100,000 rows", ["Engine", "Seconds", "Pairs", "Peak MB"], rows)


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


for part in (search, duplicates, moves):
    if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
        with scratch() as temporary:
            part(Path(temporary))
