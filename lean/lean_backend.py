"""Builds vitpack-lean: the root project, renamed, without the dependency on PyTorch.

Each hook runs the root's own back end on a temporary copy of the root, in which only
pyproject.toml differs. So the sdist is an ordinary project that needs nothing of this folder.
"""

import contextlib
import runpy
import shutil
import tempfile
import tomllib
from importlib import import_module
from pathlib import Path
from typing import Any

import tomli_w
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
FILES = ("setup.py", "tools/toolchain.py", "MANIFEST.in", "README*", "LICENSE*", "NOTICE*")
LEFT_BY_BUILDS = shutil.ignore_patterns("*.so", "*.dylib", "*.dll", "*.egg-info", "__pycache__")


def _settings() -> dict[str, Any]:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    project = settings["project"]
    project["name"] += "-lean"
    project["description"] += ", without PyTorch"
    project["dependencies"] = [
        line for line in project["dependencies"] if Requirement(line).name != "torch"
    ]
    return settings


def _run(hook: str, directory: str, *arguments: object) -> str:
    settings, output = _settings(), Path(directory).resolve()
    backend = import_module(settings["build-system"]["build-backend"])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(ROOT / "src", "src", ignore=LEFT_BY_BUILDS)
        Path("tools").mkdir()
        for pattern in FILES:
            for path in ROOT.glob(pattern):
                shutil.copy(path, path.relative_to(ROOT))
        Path("pyproject.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
        return getattr(backend, hook)(str(output), *arguments)


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    compiler = runpy.run_path(str(ROOT / "tools/toolchain.py"))["chosen_compiler"]()
    return _settings()["build-system"]["requires"] + (compiler.requirements if compiler else [])


get_requires_for_build_sdist = get_requires_for_build_wheel


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: object = None
) -> str:
    return _run("prepare_metadata_for_build_wheel", metadata_directory, config_settings)


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    # The metadata comes out the same when it is made again.
    return _run("build_wheel", wheel_directory, config_settings)


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    return _run("build_sdist", sdist_directory, config_settings)
