"""Finds the builds of the core that this processor runs, and calls into one."""

import ctypes
import threading
from functools import cache
from pathlib import Path

import torch  # before the core is loaded, so that both use one OpenMP pool

from vitpack.backends.cpu import abi
from vitpack.backends.cpu.builds import FEATURES, builds_for
from vitpack.backends.hardware import compute_threads


def library_path(name: str) -> Path:
    return Path(__file__).with_name(f"lib{name}.abi3.so")


def _features(probe: ctypes.CDLL) -> set[str]:
    saved = probe.vitpack_saved_state()
    return {
        name
        for name, (leaf, subleaf, register, bit, state) in FEATURES.items()
        if probe.vitpack_cpuid(leaf, subleaf, register) >> bit & 1 and saved & state == state
    }


@cache
def usable_instruction_sets() -> tuple[tuple[str, ...], str]:
    """Those that are both built and supported, best last; and the reason if there is none."""
    if not library_path("probe").exists():
        return (), "the C++ core was not built: it needs x86-64 Linux and g++ when installing"
    try:
        supported = builds_for(_features(ctypes.CDLL(str(library_path("probe")))))
    except OSError as error:
        return (), f"the C++ core does not load: {error}"
    if not supported:
        return (), "the C++ core needs AVX2 and FMA, which this processor lacks"
    built = tuple(name for name in supported if library_path(name).exists())
    return built, "" if built else "the compiler could not build the C++ core when installing"


class _Scratch(threading.local):
    memory = torch.empty(0, dtype=torch.uint8, device="cpu")


_scratch = _Scratch()


class Core:
    """One build of the core. ctypes releases the GIL during its calls."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))

    def column_bytes(self, precision: int, inputs: int) -> int:
        """What one output's weights take once they are packed."""
        function = self._library.vitpack_column_bytes
        function.restype = ctypes.c_int64
        return function(ctypes.c_int64(precision), ctypes.c_int64(inputs))

    def call(self, name: str, *arguments: ctypes.Structure | int) -> None:
        function = getattr(self._library, f"vitpack_{name}")
        function.restype = ctypes.c_int64
        passed = [ctypes.c_int64(a) if isinstance(a, int) else ctypes.byref(a) for a in arguments]
        threads = min(compute_threads(), abi.MOST_THREADS)
        while True:
            workspace = abi.Workspace(_scratch.memory.data_ptr(), _scratch.memory.numel(), threads)
            needed = function(*passed, ctypes.byref(workspace))
            if not needed:
                return
            _scratch.memory = torch.empty(needed, dtype=torch.uint8, device="cpu")
