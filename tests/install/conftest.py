"""The project's distributions, and clean environments to install them into."""

import os
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import transformers as hf
from packaging.requirements import Requirement
from PIL import Image
from support.installed import PHOTOS

from vitpack.spec import DEFAULT_MODEL

ROOT = Path(__file__).parents[2]
NATIVE_TAG = f"manylinux_2_17_{platform.machine()}"


def call(*command, status=0, cwd=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=inherited | variables
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


class Environment:
    """A new virtual environment. Its programs run in `folder`, far from the checkout."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv/bin"
        call(sys.executable, "-m", "venv", self.bin.parent)

    def run(self, program, *arguments, **options):
        return call(self.bin / program, *arguments, cwd=self.folder, **options)

    def install(self, *requirements, pinned=True, **variables):
        pins = ("--constraint", ROOT / "requirements-dev.txt") if pinned else ()
        self.run("pip", "install", "--no-compile", *pins, *requirements, **variables)


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")  # gigabytes, with a CUDA build of PyTorch


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, with nothing that git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    listing = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = "-c", "user.name=tests", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "Working tree"]):
        call("git", *step, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """As `make wheels` does: an sdist, which therefore has to stand alone, and a wheel from it."""

    def into_a_folder(project, tag=NATIVE_TAG):
        folder = tmp_path_factory.mktemp("dist")
        # A builder's taste for its own processor must not reach the wheel.
        native = dict.fromkeys(("CFLAGS", "CXXFLAGS"), "-march=native")
        command = sys.executable, "-m", "build", "--outdir", folder, project
        call(*command, VITPACK_WHEEL_PLATFORM=tag, **native)
        return folder

    return into_a_folder


@pytest.fixture(scope="session")
def distributions(repository, build):
    return build(repository)


@pytest.fixture(scope="session")
def wheel(distributions):
    (path,) = distributions.glob("*.whl")
    return path


@pytest.fixture(scope="session")
def sdist(distributions):
    (path,) = distributions.glob("*.tar.gz")
    return path


@pytest.fixture(scope="session")
def lean(repository, tmp_path_factory):
    """vitpack-lean as a user installs it: the newest dependencies, with their bytecode."""
    environment = Environment(tmp_path_factory.mktemp("lean"))
    environment.run("pip", "install", f"git+{repository.as_uri()}#subdirectory=lean")
    yield environment
    shutil.rmtree(environment.bin.parent)


@pytest.fixture(scope="session")
def lean_wheel(repository, build):
    (path,) = build(repository / "lean").glob("*.whl")
    return path


@pytest.fixture(scope="session")
def reference():
    processor = hf.SiglipImageProcessorPil.from_pretrained(DEFAULT_MODEL)
    pixels = processor([Image.open(path).convert("RGB") for path in PHOTOS], return_tensors="pt")
    with torch.no_grad():
        return (
            hf.AutoModel.from_pretrained(DEFAULT_MODEL).get_image_features(**pixels).pooler_output
        )


@pytest.fixture(scope="session")
def project():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture(scope="session")
def oldest_versions(project):
    """Every dependency, those of the extras too, at the lowest version that we declare."""
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = [Requirement(line) for group in groups for line in group]
    bounds = [(each.name, bound) for each in declared for bound in each.specifier]
    return [f"{name}=={bound.version}" for name, bound in bounds if bound.operator == ">="]
