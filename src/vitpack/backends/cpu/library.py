"""Finds the builds of the core that this processor runs, and calls into one."""

import ctypes
import sys
import threading
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vitpack.backends.cpu import abi, memory
from vitpack.backends.cpu.builds import ARM_FEATURES, X86_FEATURES, builds_for, library_file
from vitpack.system.hardware import compute_threads


def library_path(name: str) -> Path:
    return Path(__file__).with_name(library_file(name, sys.platform))


def _x86_features(probe: ctypes.CDLL) -> set[str]:
    saved = probe.vitpack_saved_state()
    return {"x86_64"} | {
        name
        for name, (leaf, subleaf, register, bit, state) in X86_FEATURES.items()
        if probe.vitpack_cpuid(leaf, subleaf, register) >> bit & 1 and saved & state == state
    }


def _arm_features(probe: ctypes.CDLL) -> set[str]:
    found = {name for name, feature in ARM_FEATURES.items() if probe.vitpack_arm_has(*feature)}
    if probe.vitpack_is_apple_silicon():
        found.discard("bf16")  # only Arm's own cores are known to run it faster than float32
    return {"aarch64"} | found


@cache
def processor_features() -> frozenset[str]:
    probe = ctypes.CDLL(str(library_path("probe")))
    return frozenset((_x86_features if hasattr(probe, "vitpack_cpuid") else _arm_features)(probe))


@cache
def usable_builds() -> tuple[tuple[str, ...], str]:
    """The builds that exist and run here, best last; and the reason if there is none."""
    if not library_path("probe").exists():
        return (), "the C++ core was not built: it needs x86-64 or arm64, and a working compiler"
    try:
        supported = builds_for(processor_features())
    except OSError as error:
        return (), f"the C++ core does not load: {error}"
    if not supported:
        return (), "the C++ core needs AVX2 and FMA, which this processor lacks"
    built = tuple(name for name in supported if library_path(name).exists())
    return built, "" if built else "the compiler could not build the C++ core when installing"


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.use(np.empty(0, np.uint8))

    def use(self, block: NDArray[np.uint8]) -> None:
        self.block, self.workspace = block, abi.Workspace(block.ctypes.data, len(block))


_scratch = _Scratch()


class Core:
    """One build of the core. ctypes releases the GIL during its calls."""

    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        self._functions = {name: getattr(library, f"vitpack_{name}") for name in abi.SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes, function.restype = abi.SIGNATURES[name], ctypes.c_int64

    def column_bytes(self, precision: int, inputs: int) -> int:
        """What one output's weights take once they are packed."""
        return self._functions["column_bytes"](precision, inputs)

    def call(self, name: str, *arguments: ctypes.Structure | int) -> None:
        threads = min(compute_threads(), abi.MOST_THREADS)
        while True:
            workspace = _scratch.workspace
            workspace.threads = threads
            if not (needed := self._functions[name](*arguments, workspace)):
                return
            _scratch.use(self._allocate(needed))

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        return memory.pages(size)
