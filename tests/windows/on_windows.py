"""Tests for a Python on Windows. test_wine.py makes their material, and runs them."""

import base64
import ctypes
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image
from pyarrow import parquet

import vitpack
from vitpack import VitpackError, embed_to_store, open_store
from vitpack.backends.cpu.library import usable_builds
from vitpack.browse.library import Library
from vitpack.browse.server import serving
from vitpack.store.contact_sheet import Section, contact_sheet
from vitpack.store.reader import Reader
from vitpack.system import disks, hardware

MADE = Path(r"C:\made")
MODEL = MADE / "modèle 猫"
VECTORS = np.load(MADE / "images.npy")
COMMAND = [sys.executable, "-m", "vitpack"]
OPTIONS = ["-m", str(MODEL), "--precision", "float32", "--device", "cpu"]
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="session")
def model():
    return vitpack.load(MODEL, precision="float32")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def photos(tmp_path):
    put(tmp_path / "Photos", {"A.png": 0, "Trips/B.png": 1, "Trips/猫 é.png": 2})
    return tmp_path / "Photos"


def put(folder, seeds):
    for name, seed in seeds.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(MADE / f"photos/Trips/{seed:04d}.png", folder / name)


def copy_with_time(source, target):
    """shutil.copy2 calls CopyFile2, which Wine 8 lacks."""
    shutil.copyfile(source, target)
    shutil.copystat(source, target)


def seeds_in(store, prefix=""):
    """Which picture's vector, as Linux computed it, each id has."""
    rows = parquet.read_table(store).to_pydict()
    distances = np.linalg.norm(np.array(rows["embedding"])[:, None] - VECTORS, axis=-1)
    assert distances.min(axis=1).max() < 1e-4 and len(set(rows["id"])) == len(rows["id"])
    assert all(name.startswith(prefix) for name in rows["id"])
    names = (name.removeprefix(prefix) for name in rows["id"])
    return dict(zip(names, distances.argmin(axis=1).tolist(), strict=True))


def counts(report):
    return report.embedded, report.unchanged, report.moved, report.failed


def command(*arguments, **options):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, **options)
    assert b"Traceback" not in done.stderr, done.stderr.decode()
    return done


def test_the_core_finds_the_same_builds_as_on_linux():
    assert usable_builds() == (tuple((MADE / "builds.txt").read_text().split()), "")


def test_every_spelling_of_a_folder_gives_the_same_ids(model, photos, store, monkeypatch):
    assert counts(embed_to_store(model, photos, store)) == (3, 0, 0, 0)
    monkeypatch.chdir(photos / "Trips")
    monkeypatch.setenv("USERPROFILE", str(photos.parent))
    typed = str(photos)
    spellings = [typed.lower(), typed.upper() + "\\", photos.as_posix(), photos.as_uri(), typed[2:]]
    for spelling in (*spellings, rf"\\?\{typed}", "..", r"C:..\..\photos", r"~\photos"):
        assert counts(embed_to_store(model, spelling, store)) == (0, 3, 0, 0), spelling
    expected = {"A.png": 0, "Trips/B.png": 1, "Trips/猫 é.png": 2}
    assert seeds_in(store, f"{photos.as_posix()}/") == expected


def test_the_top_of_a_drive_and_of_a_share(model):
    put(Path("D:/"), {"top.png": 3})
    put(Path("//nas/share"), {"In/far.png": 4})
    store = r"\\nas\share\store"
    assert counts(embed_to_store(model, ["d:\\", r"\\NAS\Share"], store)) == (2, 0, 0, 0)
    assert counts(embed_to_store(model, "file://nas/share/in", store)) == (0, 1, 0, 0)
    assert seeds_in(Path(store)) == {"D:/top.png": 3, "//nas/share/In/far.png": 4}
    opened = open_store(store, model=model)
    assert [m.id for m in opened.search("a", under="d:\\")] == ["D:/top.png"]
    assert [m.id for m in opened.search("a", under=r"\\nas\share")] == ["//nas/share/In/far.png"]


def test_a_list_names_files_as_windows_does(model, photos, store):
    put(Path("D:/listed"), {"other.png": 3})
    lines = [
        r"trips\b.PNG",
        f'"{photos}\\A.png"',
        r"d:\listed\other.png",
        str(photos / "A.png")[2:],
    ]
    (photos / "list.txt").write_text("\n".join([*lines, "what?.png"]), encoding="utf-16")
    report = embed_to_store(model, photos / "list.txt", store)
    assert (counts(report), report.passed_over_by_kind) == ((3, 0, 0, 1), {"repeated": 1})
    assert report.last_error.endswith("what?.png does not exist")
    here = photos.as_posix()
    expected = {f"{here}/A.png": 0, f"{here}/Trips/B.png": 1, "D:/listed/other.png": 3}
    assert seeds_in(store) == expected


def test_pruning_keeps_the_rows_of_an_unplugged_drive(model, photos, store):
    put(Path("D:/stick"), {"kept.png": 3})
    (photos / "list.txt").write_text("A.png\nTrips\\B.png\nQ:\\kept.png\n")
    assert counts(embed_to_store(model, photos / "list.txt", store)) == (3, 0, 0, 0)
    Path("D:/stick").rename("D:/unplugged")
    assert not Path("Q:/").exists()
    (photos / "A.png").unlink()
    assert embed_to_store(model, photos / "list.txt", store, prune=True).pruned == 1
    assert seeds_in(store) == {f"{photos.as_posix()}/Trips/B.png": 1, "Q:/kept.png": 3}


def test_globs_and_hidden_folders(model, photos, store):
    put(photos, {"AppData/x.png": 3, "$Recycle.Bin/x.png": 3, "raw/old/x.PNG": 3, "Own/x.png": 3})
    assert ctypes.windll.kernel32.SetFileAttributesW(
        str(photos / "AppData"), stat.FILE_ATTRIBUTE_HIDDEN
    )
    globs = [r"RAW\*\*.png", str(photos / "own").lower()]
    report = embed_to_store(model, photos, store, root=photos, exclude=globs)
    assert report.passed_over_by_kind == {"hidden": 1, "system folder": 1, "excluded": 2}
    assert seeds_in(store) == {"A.png": 0, "Trips/B.png": 1, "Trips/猫 é.png": 2}
    found = open_store(store, model=model).search("a", under=r"photos\trips")
    assert {match.id for match in found} == {"Trips/B.png", "Trips/猫 é.png"}


def test_a_path_of_over_260_characters(model, tmp_path, store):
    name = "/".join(["long" * 20] * 4) + "/x.png"
    put(Path(rf"\\?\{tmp_path}\in"), {name: 5})
    assert counts(embed_to_store(model, tmp_path / "in", store, root=tmp_path)) == (1, 0, 0, 0)
    assert seeds_in(store) == {f"in/{name}": 5}


def test_moves_changes_of_case_and_a_moved_root(model, photos, store):
    embed_to_store(model, photos, store, root=photos)
    (photos / "A.png").rename(photos / "between").rename(photos / "a.PNG")  # Wine 8 needs two steps
    (photos / "Trips/B.png").rename(photos / "moved.png")
    assert counts(embed_to_store(model, photos, store)) == (0, 3, 2, 0)
    (photos / "moved.png").unlink()
    put(photos, {"MOVED.png": 4})
    assert embed_to_store(model, photos, store, prune=True).pruned == 1
    new = shutil.move(photos, r"D:\new root", copy_with_time)
    assert embed_to_store(model, new, store, root=new).embedded == 0
    assert seeds_in(store) == {"a.PNG": 0, "MOVED.png": 4, "Trips/猫 é.png": 2}


def test_a_store_from_linux_is_searched_and_resumed(model, store):
    shutil.copytree(MADE / "from_linux", store, copy_function=copy_with_time)
    before, opened = seeds_in(store), open_store(store, model=model)
    best = opened.search(vector=VECTORS[3], k=1)[0]
    assert best.id == "Trips/0003.png"
    assert len(opened.search("a", under=best.source.rpartition("/")[0])) == 8
    embed_to_store(model, MADE / "photos/Trips", store, root=MADE / "photos")
    embed_to_store(model, MADE / "photos", MADE / "from_windows", root=MADE / "photos")
    assert seeds_in(store) == seeds_in(MADE / "from_windows") == before


def test_a_writer_waits_for_a_reader_to_close_a_part(model, photos, store, monkeypatch):
    embed_to_store(model, photos, store, root=photos)
    (photos / "A.png").unlink()
    (part,) = store.glob("*.parquet")
    with part.open("rb") as reader:
        with monkeypatch.context() as patch, pytest.raises(VitpackError, match="another program"):
            patch.setattr(disks, "_PATIENCE_SECONDS", 0.05)
            embed_to_store(model, photos, store, prune=True)
        monkeypatch.setattr(disks.time, "sleep", lambda seconds: reader.close())
        assert embed_to_store(model, photos, store, prune=True).pruned == 1
    assert seeds_in(store) == {"Trips/B.png": 1, "Trips/猫 é.png": 2}


def test_searches_go_on_while_jobs_rewrite_the_store(model, photos, store):
    embed_to_store(model, photos, store, root=photos)
    opened, ended, results = open_store(store, memory_mb=0), threading.Event(), []

    def search():
        while not ended.wait(0.005):
            try:
                results.append(opened.search(vector=VECTORS[1], k=1)[0].id)
            except VitpackError as error:
                results.append(error)

    (reader := threading.Thread(target=search)).start()
    try:
        for seed in range(3, 8):
            put(photos, {"A.png": seed})
            assert embed_to_store(model, photos, store).embedded == 1
    finally:
        ended.set()
        reader.join()
    assert set(results) == {"Trips/B.png"}


STALLING_JOB = """
import sys, time, vitpack
def stall(report):
    if report.embedded:
        print(flush=True)
        time.sleep(600)
model = vitpack.load(sys.argv[1], precision="float32", device="cpu")
vitpack.embed_to_store(model, *sys.argv[2:], commit_seconds=0.01, on_progress=stall)
"""
FRAIL_DECODER = """
import ctypes
from PIL.PngImagePlugin import PngImageFile

def load_prepare(image, usual=PngImageFile.load_prepare):
    if image.width == 13:
        ctypes.windll.kernel32.TerminateProcess(ctypes.c_void_p(-1), 0xC0000005)
    usual(image)

PngImageFile.load_prepare = load_prepare
"""


def test_a_second_writer_is_refused_and_a_killed_job_resumes(
    model, photos, store, tmp_path, monkeypatch
):
    arguments = [sys.executable, "-c", STALLING_JOB, MODEL, photos, store]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline()
            with pytest.raises(VitpackError, match="another job is writing"):
                embed_to_store(model, photos, store)
            assert psutil.pid_exists(job.pid)
        finally:
            job.kill()
    assert not psutil.pid_exists(job.pid)
    # After a death the job embeds in a child, which this image then kills.
    Image.new("RGB", (13, 13)).save(photos / "crash.png")
    put(photos, {"new.png": 3})
    (tmp_path / "sitecustomize.py").write_text(FRAIL_DECODER)
    monkeypatch.syspath_prepend(tmp_path)
    report = embed_to_store(model, photos, store)
    assert report.failed == 1 and "exit status 0xC0000005" in report.last_error
    assert sorted(seeds_in(store).values()) == [0, 1, 2, 3]


STOPPING = """
import signal
from vitpack.store.writer import Writer

def add(writer, *arguments, usual=Writer.add, **options):
    usual(writer, *arguments, **options)
    signal.raise_signal(signal.{})

Writer.add = add
"""


@pytest.mark.parametrize("key", ["SIGINT", "SIGBREAK"])
def test_an_interrupted_job_keeps_its_work(key, model, photos, store):
    script = STOPPING.format(key) + "from vitpack.cli import main; main()"
    arguments = [sys.executable, "-c", script, "embed", photos, "-o", store, *OPTIONS]
    done = subprocess.run(arguments, capture_output=True)
    assert done.returncode == 130 and b"Traceback" not in done.stderr, done.stderr
    assert embed_to_store(model, photos, store).unchanged >= 1
    assert sorted(seeds_in(store).values()) == [0, 1, 2]


def test_replicas_share_a_job(model, photos, store):
    assert counts(embed_to_store(model, photos, store, devices=["cpu", "cpu"])) == (3, 0, 0, 0)
    assert sorted(seeds_in(store).values()) == [0, 1, 2]


def test_commands_expand_only_inputs_and_write_utf8(photos, store):
    put(photos, {"Trips/Deep/A.png": 3, "Trips/Deep/Awful.png": 4})
    done = command("embed", "T*", "--exclude", "A*.png", "-o", store, *OPTIONS, cwd=photos)
    assert done.stdout == b"2 embedded, 0 unchanged, 0 failed, 2 passed over\n", done.stderr
    np.save(vector := photos / "vector.npy", VECTORS[2])
    search = "search", store, "--vector", vector, "-k", 1
    cat = photos / "Trips/猫 é.png"
    assert command(*search).stdout.decode() == f"1.0000\t{cat.as_posix()}\n"
    assert command(*search, "--paths").stdout.decode() == f"{cat}\n"

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *map(str, search)], **pipes) as unread:
        unread.stdout.close()
        assert unread.stderr.read() == b""


def test_features_of_members_that_no_file_can_be_named_after(tmp_path):
    done = command("features", MADE / "photos/shard.tar", "-o", tmp_path, *OPTIONS)
    assert done.returncode == 0, done.stderr
    assert sum(path.stat().st_size > 0 for path in tmp_path.glob("*.safetensors")) == 3


def test_pages_find_the_pictures(model, photos, store):
    embed_to_store(model, photos, store)
    opened = open_store(store, model=model)
    sheet = contact_sheet(
        Reader(store).originals, "", [Section("", opened.search(vector=VECTORS[0], k=1))]
    )
    assert f'<a href="{(photos / "A.png").as_uri()}"><img' in sheet
    with serving(Library(Reader(store)), 0) as address:
        root, query = address.split("?")
        folders = json.load(HTTP.open(f"{root}api/folders?{query}"))
        assert (folders["top"], folders["folders"]) == (f"{photos.as_posix()}/", [["Trips/", 2]])
        with Image.open(
            HTTP.open(f"{root}thumbnail?{query}&id={folders['top']}A.png")
        ) as thumbnail:
            assert thumbnail.size == (64, 48)
        port = int(root.split(":")[2].rstrip("/"))
        with (
            pytest.raises(VitpackError, match="cannot be used"),
            serving(Library(Reader(store)), port),
        ):
            pass


@contextmanager
def server(*arguments):
    arguments = [*COMMAND, "serve", *OPTIONS, *arguments]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            yield process.stderr
        finally:
            process.kill()


def test_the_server_answers_and_keeps_its_port():
    with server("--port", "0") as log:
        found = next(filter(None, (re.search(r"at (http://\S+:(\d+))", line) for line in log)))
        picture = base64.b64encode((MADE / "photos/Trips/0000.png").read_bytes()).decode()
        body = json.dumps({"input": ["a cat", {"image": picture}]}).encode()
        headers = {"Content-Type": "application/json"}
        answer = HTTP.open(urllib.request.Request(f"{found[1]}/v1/embeddings", body, headers))
        vectors = [entry["embedding"] for entry in json.load(answer)["data"]]
        expected = np.stack([np.load(MADE / "text.npy")[0], VECTORS[0]])
        assert np.linalg.norm(vectors - expected, axis=1).max() < 1e-4
        with server("--port", found[2]) as second:
            assert "cannot be used" in second.readline()


def test_the_machine_is_measured():
    assert hardware.usable_memory() == psutil.virtual_memory().total
    assert 1 <= hardware._physical_cores(range(1000)) <= os.cpu_count()
