"""Builds the C++ core: one plain shared library for each instruction set, and a probe."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

CORE = Path("src/vitpack/backends/cpu/core")
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-fopenmp",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-ffp-contract=off",  # only the fused operations that the source asks for, so bits repeat
    "-march=x86-64",
]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
BUILDS = {
    "probe": [],
    "avx2": AVX2,
    "avx512_vnni": AVX512,
    "avx512_bf16": [*AVX512, "-mavx512bf16"],
}


def core_libraries() -> list[Extension]:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return []
    return [
        Extension(
            f"vitpack.backends.cpu.lib{name}",
            sources=[str(CORE / f"{name}.cpp")],
            depends=sorted(str(header) for header in CORE.glob("*.h")),
            extra_compile_args=FLAGS + instructions,
            extra_link_args=["-fopenmp"],
            py_limited_api=True,
            optional=True,  # with no compiler, the portable back end runs
        )
        for name, instructions in BUILDS.items()
    ]


if __name__ == "__main__":
    setup(ext_modules=core_libraries(), options={"bdist_wheel": {"py_limited_api": "cp311"}})
