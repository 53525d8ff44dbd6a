"""Debian's arm64 Python under qemu, with the lean wheel. `make test-arm` sets it up."""

import os
import shutil
from pathlib import Path

import pytest
import toolchain
from support.cores import ARM
from support.foreign import ForeignCore, ForeignPython

FOLDER = Path(__file__).parents[2] / ".venv-arm"
SITE = FOLDER / "site"
GCC = "aarch64-linux-gnu-g++"
# For each build, a processor on which it is the best. The third has an id of Apple's.
PROCESSORS = dict(
    zip(ARM, ("cortex-a53", "neoverse-n1", "max,midr=0x610f0000", "max"), strict=True)
)


@pytest.fixture(scope="session", autouse=True)
def tools():
    needed = "qemu-aarch64", GCC, "llvm-mca-19"
    missing = [name for name in needed if not shutil.which(name)]
    if not SITE.exists():
        missing.append(str(SITE))
    if missing:
        pytest.fail(f"{', '.join(missing)}: missing, so run `make test-arm`", pytrace=False)


@pytest.fixture(scope="session", params=ARM)
def build(request):
    return request.param


@pytest.fixture(scope="session")
def qemu(build):
    return ["qemu-aarch64", "-cpu", PROCESSORS[build], "-L", FOLDER / "root"]


@pytest.fixture(scope="session")
def python(qemu):
    environment = os.environ | {"PYTHONPATH": str(SITE), "PYTHONHOME": str(FOLDER / "root/usr")}
    with ForeignPython([*qemu, FOLDER / "root/usr/bin/python3"], environment) as started:
        yield started


@pytest.fixture(scope="session")
def core(python, build):
    return ForeignCore(python, build)


@pytest.fixture(scope="session")
def gcc():
    return toolchain.Compiler(toolchain.TARGETS["manylinux_2_17_aarch64"], (GCC,))


@pytest.fixture(scope="session")
def libraries(gcc, build, tmp_path_factory):
    """The wheel's, and what an install from source makes."""
    (library,) = (each for each in gcc.libraries() if each.name == build)
    return {
        "clang": SITE / gcc.path_of(library.package, build),
        "gcc": gcc.build(library, tmp_path_factory.mktemp("gcc")),
    }
