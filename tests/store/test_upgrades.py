"""Stores that earlier releases wrote. They are never made again: later releases must open them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.commands import rows_of
from support.measures import assert_close
from support.released import fill_library, reorganise

import vitpack
from vitpack import embed_to_store, open_store

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture(scope="module")
def model():
    return vitpack.load(FORMAT_1 / "model", precision="float32")


@pytest.mark.parametrize("name", ["first-release", "second-release", "killed-in-a-move"])
def test_a_store_opens_whole_and_its_job_embeds_nothing(model, store, tmp_path, name):
    shutil.copytree(FORMAT_1 / name, store)
    pictures = fill_library(photos := tmp_path / "photos")
    if name == "killed-in-a-move":
        reorganise(photos, pictures)
        assert list(store.glob("_moved-*"))
    opened = open_store(store, model=model)
    assert len(opened) == len(pictures)
    for row_id, image in pictures.items():
        (best,) = opened.search(image=image, k=1)
        assert (best.id, best.score) == (row_id, pytest.approx(1, abs=1e-5))
    for _ in range(2):
        report = embed_to_store(model, photos, store, root=photos, prune=True)
        assert (report.embedded, report.unchanged, report.failed, report.pruned) == (0, 6, 1, 0)
    expected = model.embed_images([pictures[row_id] for row_id in sorted(pictures)])
    assert_close(np.stack(rows_of(store).embedding), expected, 1e-4)


def test_an_input_that_killed_under_an_earlier_release_is_still_kept_apart(
    model, store, tmp_path, monkeypatch
):
    shutil.copytree(FORMAT_1 / "second-release", store)
    fill_library(photos := tmp_path / "photos")
    error = {"id": "bad.bmp", "error": "it kills the process that embeds it (Killed); save it anew"}
    (store / "_errors.jsonl").write_text(json.dumps(error))
    monkeypatch.setattr("vitpack.jobs.workers.embed_records", None)  # in this process
    assert embed_to_store(model, photos, store, root=photos).failed == 1
    assert "fatal" not in json.loads((store / "_errors.jsonl").read_text())
