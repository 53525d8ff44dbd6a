"""The `amx` build, with plain arithmetic in place of its instructions."""

import shutil

import numpy as np
import pytest
from support import cores
from support.commands import vitpack_command

from vitpack import backends
from vitpack.backends.base import Dense, Norm
from vitpack.backends.cpu import amx, library
from vitpack.backends.cpu.backend import CpuBackend
from vitpack.errors import VitpackError

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, real = tmp_path_factory.mktemp("cores"), "avx512_bf16" in cores.REAL
    return {
        "amx": cores.compile_core("emulated amx", folder),
        "avx512_bf16": library.library_path("avx512_bf16")
        if real
        else cores.compile_core("emulated avx512_bf16", folder),
    }


@pytest.fixture
def xeon(paths, monkeypatch):
    """A processor with AMX, whose system grants it."""
    monkeypatch.setattr(backends, "usable_builds", lambda: (("avx512_bf16", "amx"), ""))
    for module in (backends, library):
        monkeypatch.setattr(module, "library_path", paths.get)
    monkeypatch.setattr(library, "system_grants_tiles", lambda: True)
    monkeypatch.setattr(amx, "find_fault", amx.find_fault.__wrapped__)


@pytest.mark.parametrize("shape", [(1, 1, 1), (33, 65, 31), (250, 768, 130), (5, 4304, 64)])
def test_int8_has_the_bits_of_a_vnni_build(paths, shape):
    (rows, inputs, outputs), random = shape, np.random.default_rng(0).standard_normal
    x, weight = random((rows, inputs), np.float32), random((outputs, inputs), np.float32)
    dense, norm = Dense(weight, weight[:, 0], "gelu_tanh", quantize=True), Norm(x[0], x[-1], 1e-6)
    sides = [CpuBackend(library.Core(path), name, "int8") for name, path in paths.items()]
    ours, theirs = (ops.linear(x, ops.pack(dense), norm).tobytes() for ops in sides)
    assert ours == theirs


def test_it_is_used_once_it_has_passed(xeon):
    assert backends.choose_backend("cpu", "int8").backend.name == "C++ core, amx"


def test_info_says_that_the_system_refused(xeon, monkeypatch):
    monkeypatch.setattr(library, "system_grants_tiles", lambda: False)
    output = vitpack_command("info", "--device", "cpu", "--precision", "int8").output
    assert "avx512_bf16" in output and "has AMX, but the operating system does not" in output
    monkeypatch.setenv("VITPACK_ISA", "amx")
    with pytest.raises(VitpackError, match="does not grant"):
        backends.choose_backend("cpu", "int8")


def test_wrong_results_rule_it_out(xeon, monkeypatch):
    real = CpuBackend.output_linear
    monkeypatch.setattr(
        CpuBackend, "output_linear", lambda ops, *a: real(ops, *a) + 1e-4 * ("amx" in ops.name)
    )
    backend, reason = backends.choose_backend("cpu", "int8")
    assert backend.name.endswith("avx512_bf16") and "int8 results differ" in reason
