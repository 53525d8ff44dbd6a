"""Measures the most operations a second that the cores can do, in each precision."""

import ctypes
import subprocess
from functools import cache
from pathlib import Path

from benchmarks.harness import RESULTS
from vitpack.backends.cpu import abi, library
from vitpack.backends.hardware import compute_threads


@cache
def limits() -> dict[str, float]:
    best = library.usable_instruction_sets()[0][-1]
    RESULTS.mkdir(parents=True, exist_ok=True)
    built = RESULTS.resolve() / "limit.so"
    flags = ["-std=c++17", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    flags += [f"-I{Path(library.__file__).parent / 'core'}", f'-DCORE_SOURCE="{best}.cpp"']
    subprocess.run(["g++", *flags, Path(__file__).with_suffix(".cpp"), "-o", built], check=True)
    measure = ctypes.CDLL(str(built)).vitpack_limit
    measure.restype = ctypes.c_double
    return {
        name: max(measure(code, compute_threads()) for _ in range(5))
        for name, code in abi.PRECISIONS.items()
    }
