import json
import shlex
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import torch
import typer
from safetensors import safe_open
from support.commands import rows_of, vitpack_command
from support.measures import assert_close, cosines
from support.pictures import fill_folder, picture

import vitpack
from vitpack.cli import app
from vitpack.cli.progress import JobProgress
from vitpack.jobs.report import JobReport


@pytest.fixture
def photos(tmp_path):
    return fill_folder(tmp_path / "photos", 5)


def test_help_does_not_import_torch():
    for arguments in (["--help"], ["embed", "--help"], ["--version"]):
        result = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "vitpack", *arguments],
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0 and "vitpack" in result.stdout
        assert "typer" in result.stderr and "torch" not in result.stderr


def test_embed_then_search(zoo, photos, tmp_path):
    store, model = tmp_path / "store", vitpack.load(zoo("clip").path)
    result = vitpack_command("embed", photos[0].parent, "-o", store, "--model", zoo("clip").path)
    assert (result.status, result.output) == (0, "5 embedded, 0 unchanged, 0 failed\n")
    vectors = model.embed_images(photos)
    assert_close(np.stack(rows_of(store).embedding), vectors, 1e-5)
    assert vitpack_command("embed", *photos, "-o", store).output.startswith(
        "0 embedded, 5 unchanged"
    )

    scores = vectors @ model.embed_texts("a cat")
    found = json.loads(vitpack_command("search", store, "a cat", "-k", 3, "--json").output)
    assert [row["id"] for row in found] == [str(photos[i]) for i in np.argsort(-scores)[:3]]
    assert [row["score"] for row in found] == pytest.approx(np.sort(scores)[:-4:-1], abs=1e-5)
    assert vitpack_command("search", store, "--image", photos[3]).output.startswith(
        f"1.0000\t{photos[3]}\n"
    )


def test_a_failure_is_shown_once_though_ctrl_c_comes_as_it_is_shown():
    shown, report = JobProgress(mock.Mock()), JobReport(failed=1, last_error="a.png is missing")
    with mock.patch("vitpack.cli.progress.say", side_effect=KeyboardInterrupt) as say:
        for _ in range(2):
            with suppress(KeyboardInterrupt):
                shown.on_progress(report)
    say.assert_called_once_with("skipped: a.png is missing")


def test_classify(zoo, photos):
    photos[1].write_text("junk")
    labels = [
        "--label",
        "cat",
        "--label",
        "dog",
        "-l",
        "cat",
        "--template",
        "a {}",
        "--precision",
        "float32",
    ]
    result = vitpack_command("classify", *photos[:3], *labels, "--json", "-m", zoo("clip").path)
    assert result.status == 3 and f"{photos[1]} is not an image" in result.errors
    expected = vitpack.load(zoo("clip").path, precision="float32").classify(
        photos[2], ["a cat", "a dog"]
    )
    last = json.loads(result.output)[1]
    assert last["image"] == str(photos[2])
    assert [last["scores"]["cat"], last["scores"]["dog"]] == pytest.approx(expected, abs=1e-5)


def test_features_of_two_images_with_one_name(zoo, tmp_path):
    paths = [tmp_path / folder / "same.png" for folder in "ab"]
    for seed, path in enumerate(paths):
        path.parent.mkdir()
        picture(seed=seed).save(path)
    saved, options = zoo("llava"), ["-o", tmp_path / "out", "--precision", "float32"]
    result = vitpack_command("features", *paths, *options, "-m", saved.path, "--layers", "-2")
    assert result.status == 0 and len(list((tmp_path / "out").iterdir())) == 2
    for seed, line in enumerate(result.output.splitlines()):
        with safe_open(line.split("\t")[1], "pt") as file:
            assert_close(
                [file.get_tensor("features")], [saved.tower_outputs(picture(seed=seed))[1][-2]]
            )
            expected = {"image": str(paths[seed]), "model": str(saved.path), "layers": "[-2]"}
            assert file.metadata().items() >= expected.items()


@pytest.mark.parametrize(
    ("name", "flags", "settings"),
    [
        (
            "qwen3",
            ["--min-pixels", "9000", "--max-pixels", "20000"],
            {"min_pixels": 9000, "max_pixels": 20000},
        ),
        ("smolvlm", [], {}),
        ("smolvlm", ["--no-tiling"], {"tiling": False}),
    ],
)
def test_features_of_any_size_come_with_their_grid(zoo, tmp_path, name, flags, settings):
    picture(300, 200).save(image := tmp_path / "image.png")
    result = vitpack_command(
        "features", image, "-o", tmp_path / "out", "-m", zoo(name).path, *flags
    )
    model = vitpack.load(zoo(name).path, **settings)
    with safe_open(result.output.split("\t")[1].strip(), "pt") as file:
        assert_close([file.get_tensor("features")], model.image_features(image))
        assert [json.loads(file.metadata()["image_grid_thw"])] == model.image_grid_thw(
            image
        ).tolist()


@pytest.mark.parametrize("name", ["siglip", "mistral3"])
def test_check_reports_the_real_drift(zoo, photos, name):
    report = json.loads(vitpack_command("check", *photos, "-m", zoo(name).path, "--json").output)
    models = [vitpack.load(zoo(name).path, precision=p) for p in ("int8", "float32")]
    results = [
        m.embed_images(photos) if name == "siglip" else torch.stack(m.image_features(photos))
        for m in models
    ]
    drift = cosines(*results).reshape(5, -1).mean(1)
    assert report["mean_cosine"] == pytest.approx(drift.mean(), abs=1e-6) and drift.mean() < 0.99999
    assert report["worst_image"] == str(photos[drift.argmin()]) and report["speed_up"] > 0


def test_info(zoo, monkeypatch):
    monkeypatch.setenv("VITPACK_BACKEND", "torch")
    output = vitpack_command("info", zoo("clip").path).output
    assert "VITPACK_BACKEND=torch is set" in output and "3 blocks, width 144" in output


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("embed {tmp}/empty -o {tmp}/s -m {clip}", 1, "there are no images"),
        ("embed {tmp}/absent -o {tmp}/s -m {clip}", 1, "does not exist"),
        ("embed {tmp}/photos -o {tmp}/s -m {tmp}/absent", 1, "there is no folder"),
        ("embed {tmp}/photos -o {tmp}/photos -m {clip}", 1, "is not a vitpack store"),
        (
            "embed {tmp}/photos -o {tmp}/s -m {clip} --device cpu --precision fp8",
            1,
            "does not compute in fp8",
        ),
        ("embed {tmp}/photos -o {tmp}/s --precision int3", 2, "use one of"),
        ("embed {tmp}/photos", 2, "--output"),
        ("search {tmp}/absent cat", 1, "there is no store"),
        ("search {tmp}/absent", 2, "give a text, --image"),
        ("features {tmp}/photos -o {tmp}/s -m {clip} --layers 9", 1, "out of range"),
        ("features {tmp}/photos -o {tmp}/s -m {clip} --layers x", 2, "whole numbers"),
        ("features {tmp}/photos -o {tmp}/s -m {clip} --select cls", 2, "takes one of"),
        ("classify {tmp}/photos -l cat -m {clip} --template x", 2, "needs {}"),
    ],
)
def test_bad_input_gets_one_message(zoo, photos, tmp_path, arguments, status, message):
    (tmp_path / "empty").mkdir()
    result = vitpack_command(*arguments.format(tmp=tmp_path, clip=zoo("clip").path).split())
    assert result.status == status and message in result.errors and result.output == ""
    assert status == 2 or result.errors.count("\n") == 1
    assert not (tmp_path / "s").exists()


def test_exit_handlers_run_though_the_exit_is_quick(on_start):
    on_start("import atexit; atexit.register(print, 'tidied', flush=True)")
    command = [sys.executable, "-m", "vitpack", "--version"]
    assert subprocess.check_output(command, text=True).endswith("tidied\n")


def test_bench_has_a_row_for_each_precision_and_count_of_threads(zoo, threads):
    threads(3)
    result = vitpack_command("bench", "-m", zoo("clip").path, "--device", "cpu")
    rows = [line.replace("(auto)", "").split() for line in result.output.splitlines()[2:]]
    precisions = "float32", "bfloat16", "int16", "int8"
    assert [row[:2] for row in rows] == [[name, count] for name in precisions for count in "123"]
    assert all(float(row[2]) > 0 and row[3].endswith("%") for row in rows)
    assert result.output.count("(auto)") == 3


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_the_example_in_each_help_is_valid(name):
    command = typer.main.get_command(app).commands[name]
    _, example = command.epilog.split(f"vitpack {name} ")
    assert example in " ".join(vitpack_command(name, "--help").output.split())
    command.make_context(name, shlex.split(example))  # raises on wrong usage
