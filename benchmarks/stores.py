"""Large stores that no model had to fill."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow

import vitpack
from vitpack.engine import Embed
from vitpack.model.model import engine_of
from vitpack.sources.locations import Location
from vitpack.store.columns import schema_of
from vitpack.store.manifest import Manifest
from vitpack.store.parts import Part, with_precision

PART_ROWS = 40_000
Rows = Sequence[Any]  # ids, sources, fingerprints, vectors, and any kept columns


def write_store(
    path: Path, model: vitpack.Model, parts: Iterable[Iterable[Rows]], kept: Sequence[str] = ()
) -> None:
    store, manifest = Location.parse(path), Manifest.of(engine_of(model).info, ("image",), Embed())
    store.make_folder()
    replace(manifest, columns=dict.fromkeys(kept, "string")).write(store)
    fields = [pyarrow.field(name, pyarrow.string()) for name in kept]
    schema = with_precision(schema_of(manifest, fields), "float32")

    def as_table(rows: Rows) -> Any:
        vectors = pyarrow.FixedSizeListArray.from_arrays(rows[3].reshape(-1), manifest.dim)
        return pyarrow.table([*map(list, rows[:3]), vectors, *map(list, rows[4:])], schema=schema)

    for number, part in enumerate(parts, 1):
        Part.new(store, number).write(schema, map(as_table, part))


def random_store(path: Path, model: vitpack.Model, rows: int, first_id: int = 0) -> np.ndarray:
    """One row in a hundred is a near copy of the one before it."""
    vectors = np.random.default_rng(first_id).standard_normal((rows, 768), np.float32)
    vectors[1::100] = vectors[::100] + 0.1 * vectors[1::100]
    vectors /= np.sqrt(np.einsum("nd,nd->n", vectors, vectors))[:, None]

    def part(first: int) -> list[Rows]:
        own = vectors[first : first + PART_ROWS]
        numbers = range(first_id + first, first_id + first + len(own))
        ids = [f"/photos/{n // 1000:05d}/IMG_{n:08d}.jpg" for n in numbers]
        return [(ids, ids, ["1:1"] * len(ids), own)]

    write_store(path, model, map(part, range(0, rows, PART_ROWS)))
    return vectors
