"""Runs on_windows.py under Wine, against what this system makes of the same files."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from support.archives import tar_of
from support.commands import rows_of
from support.cores import REAL
from support.measures import assert_close
from support.pictures import encode, fill_folder, picture

import vitpack

HERE = Path(__file__).parent


def test_jobs_searches_and_servers_run_on_windows(wine, zoo):
    made = wine.drive_c / "made"
    made.mkdir()
    (made / "builds.txt").write_text(" ".join(REAL))
    (made / "modèle 猫").symlink_to(zoo("siglip").path)
    model = vitpack.load(made / "modèle 猫", precision="float32")
    files = fill_folder(made / "photos/Trips", 8)
    members = [(name, encode(picture(seed=0))) for name in ("a:b?.png", "\udcff.png", "x\\y.png")]
    (made / "photos/shard.tar").write_bytes(tar_of(members))
    np.save(made / "images.npy", model.embed_images(files))
    np.save(made / "text.npy", model.embed_texts(["a cat"]))
    vitpack.embed_to_store(model, made / "photos", made / "from_linux", root=made / "photos")

    options = "-p", "no:cacheprovider", "--noconftest", "--basetemp", r"C:\Tests", "--tb", "short"
    chosen = "-k", os.environ.get("WINDOWS_TESTS", "")
    summary = wine.python("-m", "pytest", *options, *chosen, f"Z:{HERE}/on_windows.py")
    print(summary)
    assert re.search(r"\d+ passed", summary) and "skipped" not in summary, summary

    ours, theirs = rows_of(made / "from_linux"), rows_of(made / "from_windows")
    assert list(theirs.index) == list(ours.index)
    assert_close(np.stack(theirs.embedding), np.stack(ours.embedding), 1e-4)
    store = vitpack.open_store(made / "from_windows", model=model)
    assert len(store.search("a cat", under=r"c:\made\photos\Trips")) == len(files)


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_the_source_calls_nothing_that_a_system_lacks(platform, tmp_path, monkeypatch):
    from mypy import api

    monkeypatch.chdir(HERE.parents[1])
    report, errors, status = api.run(["--platform", platform, "--cache-dir", str(tmp_path)])
    assert status == 0, report + errors
