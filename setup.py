"""Builds plain shared libraries: the C++ core for each instruction set, a probe, the resizer."""

import platform
import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup

CORE = Path("src/vitpack/backends/cpu/core")
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-ffp-contract=off",  # only the fused operations that the source asks for, so bits repeat
    "-march=x86-64",
]
BUILDS = runpy.run_path(str(CORE.with_name("builds.py")))["BUILDS"]


def core_libraries() -> list[Extension]:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return []
    flags = {"probe": [], **{name: build.flags for name, build in BUILDS.items()}}
    resizer = Extension(
        "vitpack.inputs.libresize",
        sources=["src/vitpack/inputs/core/resize.cpp"],
        extra_compile_args=[*FLAGS, "-mavx2"],
        py_limited_api=True,
        optional=True,  # Pillow gives the same pixels
    )
    cores = [
        Extension(
            f"vitpack.backends.cpu.lib{name}",
            sources=[str(CORE / f"{name}.cpp")],
            depends=sorted(str(header) for header in CORE.glob("*.h")),
            extra_compile_args=FLAGS + instructions,
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,  # with no compiler, the portable back end runs
        )
        for name, instructions in flags.items()
    ]
    return [*cores, resizer]


if __name__ == "__main__":
    options = {"bdist_wheel": {"py_limited_api": "cp311"}, "build_ext": {"parallel": True}}
    setup(ext_modules=core_libraries(), options=options)
