"""Has setuptools build the libraries of tools/toolchain.py. None links to Python."""

import runpy
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

toolchain = runpy.run_path("tools/toolchain.py")
PLATFORM, COMPILER = toolchain["wheel_platform"](), toolchain["chosen_compiler"]()
WANTED = COMPILER.libraries() if COMPILER else []
LIBRARIES = {f"{each.package}.{each.name}": each for each in WANTED}


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        package, _, name = fullname.rpartition(".")
        return str(COMPILER.path_of(package, name))

    def build_extension(self, ext: Extension) -> None:
        try:
            COMPILER.build(LIBRARIES[ext.name], Path(self.build_lib))
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(error) from error


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", PLATFORM or super().get_tag()[2]


setup(
    # An install that cannot compile runs the portable back end, but a wheel must be whole.
    ext_modules=[Extension(name, [], optional=not PLATFORM) for name in LIBRARIES],
    setup_requires=COMPILER.requirements if COMPILER else [],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForEveryPython},
    options={"build_ext": {"parallel": True}},
)
