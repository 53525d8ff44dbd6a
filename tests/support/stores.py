"""Fixtures for the tests of sources, stores and jobs."""

import gzip
import json

import numpy as np
import pytest

import vitpack
from support.archives import tar_of
from support.commands import rows_of
from support.measures import assert_close
from support.pictures import encode, picture


@pytest.fixture(scope="session")
def model(zoo):
    return vitpack.load(zoo("clip").path, precision="float32")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def holds(model):
    """Asserts that a store has exactly these ids, with the vectors of these seeds' pictures."""

    def check(store, seeds):
        rows = rows_of(store)
        assert list(rows.index) == sorted(map(str, seeds))
        expected = [picture(seed=seed) for _, seed in sorted((str(k), v) for k, v in seeds.items())]
        assert_close(np.stack(rows.embedding), model.embed_images(expected), 1e-4)

    return check


@pytest.fixture
def errors_of():
    def read(store):
        lines = (store / "_errors.jsonl").read_text().splitlines()
        return {entry["id"]: entry["error"] for entry in map(json.loads, lines)}

    return read


@pytest.fixture
def write_shard():
    def write(path, seeds, extra=()):
        members = [(f"s{seed:04d}.png", encode(picture(seed=seed))) for seed in seeds]
        content = tar_of([*members, ("s0000.json", b"{}"), *extra])
        path.write_bytes(gzip.compress(content) if path.name.endswith("gz") else content)
        return {f"{path}/s{seed:04d}": seed for seed in seeds}

    return write
