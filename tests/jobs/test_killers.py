"""Inputs on which a decoder really ends its process."""

import signal
import subprocess
import warnings

import pyarrow
import pytest
from pyarrow import parquet
from support.commands import COMMAND, rows_of
from support.pictures import encode, fill_folder, picture

import vitpack
from vitpack import embed_to_store

CRASH, HOG = picture(13, 13), picture(14, 14)
FRAIL_DECODER = """
import os, resource, signal
from PIL.PngImagePlugin import PngImageFile

def load_prepare(image, usual=PngImageFile.load_prepare):
    if death := {13: signal.SIGSEGV, 14: signal.SIGKILL}.get(image.width):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(death)
    usual(image)

PngImageFile.load_prepare = load_prepare
"""


@pytest.fixture
def photos(tmp_path):
    return {path: seed for seed, path in enumerate(fill_folder(tmp_path / "photos", 40))}


def test_the_job_after_a_death_names_the_killers_and_finishes(
    zoo, model, store, tmp_path, photos, on_start, write_shard, holds, errors_of
):
    on_start(FRAIL_DECODER)
    folder, file = tmp_path / "photos", list(photos)[20]
    seed = photos.pop(file)
    CRASH.save(file)
    photos |= write_shard(folder / "a.tar", range(50, 55), [("hog.png", encode(HOG))])
    rows = [{"bytes": encode(image), "path": ""} for image in (CRASH, picture(seed=60))]
    parquet.write_table(pyarrow.table({"image": rows}), folder / "b.parquet")
    photos[folder / "b.parquet/1"] = 60
    options = ["-m", zoo("clip").path, "--precision", "float32", "--device", "cpu"]
    command = [*COMMAND, "embed", folder, "-o", store, *options]

    assert subprocess.run(command).returncode in (-signal.SIGSEGV, -signal.SIGKILL)
    second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 3 and "Traceback" not in second.stderr
    assert second.stdout == "45 embedded, 0 unchanged, 3 failed, 1 passed over\n"
    holds(store, photos)
    errors = errors_of(store)
    assert set(errors) == {str(file), f"{folder}/a.tar/hog", f"{folder}/b.parquet/0"}
    assert "Segmentation fault" in errors[str(file)] and "Killed" in errors[f"{folder}/a.tar/hog"]
    assert not (store / "_running").exists()

    # This process's decoder is sound, so what fails again was tried in another.
    picture(seed=seed).save(file)
    report = embed_to_store(model, folder, store)
    assert (report.embedded, report.unchanged, report.failed) == (1, 45, 2)
    holds(store, photos | {file: seed})

    on_start("")  # as if the deaths had been someone's doing, or the machine's
    assert embed_to_store(model, folder, store).embedded == 2 and not errors_of(store)


def test_a_killer_on_replicas(model, store, photos, on_start, holds, errors_of, tmp_path):
    on_start(FRAIL_DECODER)
    photos |= {path: 40 + n for n, path in enumerate(fill_folder(tmp_path / "more", 90, 40))}
    CRASH.save(killer := next(iter(photos)))
    with pytest.warns(UserWarning, match="died with status -11"):
        report = embed_to_store(model, list(photos), store, devices=["cpu", "cpu"])
    assert (report.embedded, list(errors_of(store))) == (129, [str(killer)])
    del photos[killer]
    holds(store, photos)


SLUGGISH_DECODER = """
import time
from PIL.PngImagePlugin import PngImageFile

def load_prepare(image, usual=PngImageFile.load_prepare):
    if image.width == 13:
        time.sleep(1000)
    end = time.monotonic() + 4 * (image.width == 14)
    while time.monotonic() < end:
        pass
    usual(image)

PngImageFile.load_prepare = load_prepare
"""


@pytest.mark.filterwarnings("ignore:.*starting it again")
def test_an_input_that_hangs_fails_and_a_slow_one_does_not(
    model, store, tmp_path, on_start, errors_of, monkeypatch
):
    on_start(SLUGGISH_DECODER)
    monkeypatch.setattr("vitpack.parallel.watchdog.STALL_SECONDS", 1)
    CRASH.save(hanging := tmp_path / "hanging.png")
    HOG.save(slow := tmp_path / "slow.png")
    assert embed_to_store(model, hanging, store, devices="cpu").failed == 1
    assert "made no progress" in errors_of(store)[str(hanging)]
    with warnings.catch_warnings(record=True) as deaths:
        warnings.simplefilter("always")
        assert embed_to_store(model, slow, store, devices="cpu").embedded == 1
    assert not [death for death in deaths if "starting it again" in str(death.message)]


def test_no_input_is_blamed_when_no_child_can_start(model, store, photos, on_start, holds):
    embed_to_store(model, list(photos)[:1], store)
    (store / "_running").touch()
    on_start("import os; os._exit(7)")
    with pytest.warns(UserWarning, match="cannot be sought.*status 7"):
        assert embed_to_store(model, list(photos), store).failed == 0
    holds(store, photos)


@pytest.mark.parametrize("ending", [KeyboardInterrupt, vitpack.VitpackError, MemoryError])
def test_only_a_death_is_noted(model, store, photos, ending):
    def stop(report):
        raise ending("stop")

    with pytest.raises(ending):
        embed_to_store(model, list(photos), store, on_progress=stop)
    assert (store / "_running").exists() == (ending is MemoryError)


def test_texts_after_a_death(model, store, tmp_path):
    (texts := tmp_path / "texts.csv").write_text("text\na cat\n")
    embed_to_store(model, texts, store, texts=True)
    texts.write_text("text\na cat\na dog\n")
    (store / "_running").touch()
    assert embed_to_store(model, texts, store, texts=True).embedded == 1
    assert rows_of(store).embedding.iloc[1] == pytest.approx(model.embed_texts("a dog"), abs=1e-5)
