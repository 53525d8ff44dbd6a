"""vitpack-lean, the same package without PyTorch. `make test-install` runs these."""

import email
import json
import re
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from PIL import Image
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_tensors
from support.clips import held, write_clip, write_pdf
from support.installed import CORES, PHOTOS, assert_embeds, assert_serves, assert_works

from vitpack.spec import DEFAULT_MODEL

pytestmark = pytest.mark.skipif(not CORES, reason="with no C++ core, everything needs PyTorch")

CURE = "needs PyTorch, so run `pip install torch`"


def refusal(environment, *command, **variables):
    (message,) = environment.run("vitpack", *command, status=1, **variables).stderr.splitlines()
    return message


def assert_has_no_torch(environment):
    assert (
        "No module named 'torch'"
        in environment.run("python", "-c", "import torch", status=1).stderr
    )


def test_git_url_takes_at_most_500_mb(lean):
    assert_has_no_torch(lean)
    size = int(subprocess.check_output(["du", "-sk", lean.bin.parent]).split()[0]) * 1024
    print(f"{size / 1e6:.0f} MB")
    assert size <= 500e6


def test_git_url_embeds_and_searches(lean, reference):
    assert_works(lean, reference)
    assert_embeds(lean, reference, precision="int8")


def test_a_large_photograph(lean):
    Image.open(PHOTOS[0]).resize((3000, 2000)).save(lean.folder / "large.bmp")
    assert lean.run("vitpack", "embed", "large.bmp", "-o", "large.store").stderr == ""


def test_version_and_info(lean, project):
    assert lean.run("vitpack", "--version").stdout == f"vitpack {project['version']}\n"
    report = lean.run("vitpack", "info", DEFAULT_MODEL).stdout
    assert "not installed" in report
    assert "image tower" in report


def test_classify(lean):
    (cat,) = (path for path in PHOTOS if str(path).endswith("chelsea.png"))
    done = lean.run("vitpack", "classify", cat, "-l", "a rocket", "-l", "a cat", "--json")
    assert list(json.loads(done.stdout)[0]["scores"]) == ["a cat", "a rocket"]


def test_check(lean):
    done = lean.run("vitpack", "check", PHOTOS[0], "--json")
    assert json.loads(done.stdout)["worst_cosine"] >= 0.995


def test_features(lean):
    lean.run("vitpack", "features", PHOTOS[0], "-o", "features", "--model", DEFAULT_MODEL)
    (path,) = (lean.folder / "features").iterdir()
    rows = load_file(path)["features"]
    assert rows.shape == (196, 768)
    assert np.isfinite(rows).all()


def test_a_gpu_needs_torch(lean):
    assert refusal(lean, "info", "--device", "cuda") == f"error: the device 'cuda' {CURE}"


def test_image_features_needs_torch(lean, zoo):
    program = "import sys, vitpack; vitpack.load(sys.argv[1]).image_features(sys.argv[2:])"
    done = lean.run("python", "-c", program, zoo("clip").path, PHOTOS[0], status=1)
    message = f"VitpackError: image_features, which returns tensors, {CURE}"
    assert done.stderr.splitlines()[-1].endswith(message)


def test_a_bin_file_needs_no_torch(lean, zoo, tmp_path):
    folder = shutil.copytree(zoo("clip").path, tmp_path / "model")
    torch.save(load_tensors(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    done = lean.run("vitpack", "embed", PHOTOS[0], "-o", tmp_path / "store", "--model", folder)
    assert done.stdout.startswith("1 embedded")


def test_a_folder_with_no_compiler_gets_the_core(environment, repository, reference):
    environment.install(repository / "lean", PATH=str(environment.bin))
    assert_works(environment, reference)


def test_after_a_compiler_that_fails_it_needs_torch(environment, repository):
    environment.install(repository / "lean", CXX="false")
    message = refusal(environment, "embed", PHOTOS[0], "-o", "store")
    assert "compiler" in message
    assert message.endswith(CURE)


def test_wheel_with_the_oldest_dependencies_and_extras(
    environment, lean_wheel, oldest_versions, reference
):
    (oldest := environment.folder / "oldest.txt").write_text("\n".join(oldest_versions))
    environment.install("--constraint", oldest, lean_wheel, pinned=False)
    assert_works(environment, reference)
    assert "[serve]" in refusal(environment, "serve")
    environment.install("--constraint", oldest, f"{lean_wheel}[serve]", pinned=False)
    assert_has_no_torch(environment)
    assert_serves(environment, reference)

    pictures = [Image.open(path).convert("RGB").resize((320, 240)) for path in PHOTOS]
    clip = write_clip(environment.folder / "clip.mp4", held(pictures, seconds=1))
    report = write_pdf(environment.folder / "report.pdf", pictures)
    command = "embed", clip, report, "-o", "media.store", "--include=video", "--include=pdf"
    assert re.search(r"\[(video|pdf)\]", refusal(environment, *command))
    environment.install("--constraint", oldest, f"{lean_wheel}[video,pdf]", pinned=False)
    assert environment.run("vitpack", *command).stdout.startswith("6 embedded")


def contents(wheel):
    """The package's files, and the fields of the wheel's metadata."""
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        read = {name.split("/")[1]: archive.read(name) for name in names if ".dist-info/" in name}
    fields = set(email.message_from_bytes(read["METADATA"]).items())
    return {name for name in names if ".dist-info/" not in name}, fields, read["entry_points.txt"]


def test_the_wheels_differ_only_in_name_and_torch(wheel, lean_wheel):
    (files, fields, scripts), (lean_files, lean_fields, lean_scripts) = map(
        contents, (wheel, lean_wheel)
    )
    assert lean_wheel.name == wheel.name.replace("vitpack", "vitpack_lean")
    assert (lean_files, lean_scripts) == (files, scripts)
    assert {name for name, _ in lean_fields - fields} == {"Name", "Summary"}
    (dropped,) = (value for name, value in fields - lean_fields if name not in ("Name", "Summary"))
    assert Requirement(dropped).name == "torch"
