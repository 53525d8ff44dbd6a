"""Real processes under torchrun, against one process."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import rank as rank_program
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import poison
from support.commands import COMMAND, rows_of, vitpack_command
from support.measures import assert_close, cosines, error
from support.pictures import AWKWARD, fill_folder

import vitpack
from vitpack.parallel.engines import share_out

MODES = ["tensor", "data"]


@pytest.fixture(scope="module", params=["three ranks", "a subgroup of two"])
def ranks(request, zoo, tmp_path_factory):
    (folder,), output = (
        {zoo(name).path.parent for name in rank_program.NAMES},
        tmp_path_factory.mktemp("ranks"),
    )
    members = [] if request.param == "three ranks" else ["1", "2"]
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=3",
    ]
    paths = [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")]
    result = subprocess.run(
        [sys.executable, "-m", *launcher, rank_program.__file__, folder, output, *members],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    found = [torch.load(output / f"{rank}.pt", "cpu", weights_only=False) for rank in range(3)]
    if members:
        assert "not in the given group" in found.pop(0)[1]
    return found


@pytest.mark.parametrize("mode", MODES)
def test_every_rank_matches_one_process(ranks, zoo, mode):
    for name in rank_program.NAMES if len(ranks) == 3 else rank_program.IN_A_SUBGROUP:
        assert_every_rank_matches(ranks, zoo, mode, name)


def assert_every_rank_matches(ranks, zoo, mode, name):
    exact = rank_program.results(vitpack.load(zoo(name).path, precision="float32"))
    narrow = list(map(zoo(name).cast(torch.bfloat16).features, AWKWARD[:3]))
    for found in ranks:
        for backend, precision in rank_program.SETTINGS:
            ours = found[mode, name, backend, precision]
            assert ours.keys() == exact.keys()
            for kind, expected in exact.items():
                if precision == "float32":
                    assert_close(ours[kind], expected)
                else:
                    assert error(ours[kind], expected) < (0.02 if precision == "bfloat16" else 0.1)
            if precision == "bfloat16":
                assert error(ours["features"][:3], exact["features"][:3]) <= 1.5 * error(
                    narrow, exact["features"][:3]
                )
            assert cosines(torch.cat(ours["features"]), torch.cat(exact["features"])).mean() >= 0.99


@pytest.mark.parametrize("mode", MODES)
def test_a_failure_on_one_rank_is_raised_on_all(ranks, mode):
    found = ranks[0][mode, "failures"]
    assert all(other[mode, "failures"] == found for other in ranks)
    assert found["bad image"][1].startswith("input 1: on rank 1: the image is not an image")
    assert "cut off" in found["cut off"][1] and "on rank 1: layer 9" in found["bad option"][1]
    assert found["bad model"][0] == "CheckpointError" and "cannot be used" in found["bad device"][1]
    for name in ("other image", "other bad one", "other count", "other method", "other option"):
        assert "every rank must make the same calls" in found[name][1]
    assert found["skipped"] == ([0, 3], [1, 2])


def test_how_the_work_is_shared(ranks):
    assert [found["tensor", "work"] for found in ranks] == [(36, 2 * 3)] * len(ranks)
    tokens, sums = zip(*(found["data", "work"] for found in ranks), strict=True)
    assert sum(tokens) == 36 and max(tokens) - min(tokens) <= 4 and not any(sums)


@given(st.lists(st.integers(1, 4096)), st.integers(1, 9))
def test_shares_differ_by_at_most_one_item(costs, count):
    loads = np.bincount(share_out(costs, count), costs, count) if costs else [0]
    assert sum(loads) == sum(costs) and max(loads) - min(loads) <= max(costs, default=0)


def test_without_a_process_group(zoo):
    with pytest.raises(vitpack.VitpackError, match="torchrun"):
        vitpack.load(zoo("clip").path, parallel="tensor")


def test_embed_on_replicas(zoo, tmp_path):
    paths = fill_folder(tmp_path / "photos", 100)
    paths.pop(50).write_text("junk")
    options = ["-m", zoo("clip").path, "--precision", "float32", "--device", "cpu,cpu"]
    assert (
        vitpack_command("embed", tmp_path / "photos", "-o", tmp_path / "store", *options).status
        == 3
    )
    expected = vitpack.load(zoo("clip").path, precision="float32").embed_images(paths)
    assert_close(np.stack(rows_of(tmp_path / "store").embedding), expected)


def test_a_job_outlives_all_its_replicas(zoo, tmp_path):
    paths, store = fill_folder(tmp_path / "photos", 200), tmp_path / "store"
    model = vitpack.load(zoo("clip").path, device="cpu")
    children = psutil.Process().children
    before, killed = set(children()), []

    def kill(report):
        if not killed:
            killed.extend(child.kill() for child in set(children()) - before)

    with pytest.warns(UserWarning, match=r"worker \d on cpu died with status -9"):
        report = vitpack.embed_to_store(model, paths, store, devices=["cpu"] * 2, on_progress=kill)
    assert (len(killed), report.embedded, report.failed) == (2, 200, 0)
    assert list(rows_of(store).index) == list(map(str, paths))
    assert set(children()) <= before


@pytest.mark.parametrize("packed", [False, True], ids=["files", "a shard"])
def test_an_image_that_kills_replicas_fails_alone(zoo, tmp_path, on_start, packed):
    on_start(poison.SITE)
    source, store = tmp_path / "photos", tmp_path / "store"
    fill_folder(source, 5)
    poison.IMAGE.save(source / "002-fatal.png")
    if packed:
        source = shutil.make_archive(tmp_path / "shard", "tar", source)
    options = ["-m", zoo("clip").path, "--precision", "float32", "--device", "cpu,cpu"]
    command = [*COMMAND, "embed", source, "-o", store, *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 3 and "5 embedded" in result.stdout, result.stderr
    rows = rows_of(store)
    assert len(rows) == 5 and not any("fatal" in name for name in rows.index)
    assert re.search(r"002-fatal.*kills the process .* died with status -9", result.stderr)
