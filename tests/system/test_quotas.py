"""A control group's limits, and PyTorch's threads under them."""

import os

import pytest
import torch
from support.pictures import AWKWARD

import vitpack
from vitpack.system import hardware

pytestmark = pytest.mark.skipif(hardware.usable_cores() < 2, reason="no quota is below one core")


@pytest.fixture
def groups(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_CGROUP", tmp_path / "own")
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    before = torch.get_num_threads()
    hardware.reset_cpu_cache()
    yield tmp_path
    hardware.reset_cpu_cache()
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "files",
    [
        {"own": "0::/\n", "cpu.max": "50000 100000"},
        {"own": "0::/a/b\n", "a/b/cpu.max": "100000 100000"},
        {"own": "0::/a/b\n", "a/b/cpu.max": "max 100000", "a/cpu.max": "100000 100000"},
        {"own": "3:cpu,cpuacct:/a\n", "cpu/a/cpu.cfs_quota_us": "9", "cpu/a/cpu.cfs_period_us": "9"},
        {"own": "3:cpu:/hidden\n", "cpu/cpu.cfs_quota_us": "9", "cpu/cpu.cfs_period_us": "9"},
    ],
)  # fmt: skip
def test_a_quota_on_any_level(groups, files):
    for name, content in files.items():
        (groups / name).parent.mkdir(parents=True, exist_ok=True)
        (groups / name).write_text(content)
    assert hardware.usable_cores() == 1


@pytest.mark.parametrize(
    "files",
    [
        {"own": "0::/\n", "memory.max": "1000"},
        {"own": "0::/a/b\n", "a/b/memory.max": "1000", "a/memory.max": "5000"},
        {"own": "0::/a/b\n", "a/b/memory.max": "max", "a/memory.max": "1000"},
        {"own": "4:memory:/a\n", "memory/a/memory.limit_in_bytes": "1000"},
    ],
)
def test_a_memory_limit_on_any_level(groups, files):
    for name, content in files.items():
        (groups / name).parent.mkdir(parents=True, exist_ok=True)
        (groups / name).write_text(content)
    assert hardware.usable_memory() == 1000


@pytest.mark.parametrize("chosen", ["", "by a call", "OMP_NUM_THREADS", "MKL_NUM_THREADS"])
def test_the_portable_back_end_lowers_only_a_default(zoo, groups, monkeypatch, chosen):
    (groups / "cpu.max").write_text("100000 100000")
    monkeypatch.setenv("VITPACK_BACKEND", "torch")
    threads = os.cpu_count() + (chosen == "by a call")
    torch.set_num_threads(threads)
    if chosen.isupper():
        monkeypatch.setenv(chosen, str(threads))
    vitpack.load(zoo("clip").path, device="cpu").embed_images(AWKWARD[0])
    assert torch.get_num_threads() == (threads if chosen else 1)
