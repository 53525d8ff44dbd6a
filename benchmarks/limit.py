"""The most operations a second that the cores can do, on the instructions of the build in use."""

import ctypes
import subprocess
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.harness import RESULTS, core_build
from tools import toolchain
from vitpack.backends.cpu import abi
from vitpack.backends.cpu.builds import BUILDS
from vitpack.system.hardware import compute_threads


@cache
def _compiled() -> Any:
    RESULTS.mkdir(parents=True, exist_ok=True)
    compiler, source = toolchain.native_compiler(), Path(__file__).with_suffix(".cpp")
    built = RESULTS.resolve() / "limit.so"
    command = [*compiler.invocation(BUILDS[core_build()].features), "-shared", "-fPIC"]
    subprocess.run([*command, "-I", toolchain.CORE, source, "-o", built], check=True)
    measure = ctypes.CDLL(str(built)).vitpack_limit
    measure.restype, measure.argtypes = ctypes.c_int64, [ctypes.c_int64] * 2
    return measure


def limit(precision: str) -> int:
    return _compiled()(abi.PRECISIONS[precision], compute_threads())
