"""Finds the builds of the core that this processor runs, and calls into one."""

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vitpack.backends.cpu import abi, memory
from vitpack.backends.cpu.builds import ARM_FEATURES, X86_FEATURES, builds_for, library_file
from vitpack.system.cancelling import raise_if_cancelled
from vitpack.system.hardware import compute_threads

_QUICK_PRODUCTS = 10**10  # a quarter of a second on a slow core
_POLL_SECONDS = 0.05
_PEAK_LINES = 200_000
_PEAK_SAMPLES = 10  # each is brief, so any other work on the machine spoils it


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


def _probe() -> ctypes.CDLL:
    return ctypes.CDLL(str(library_path("probe")))


def system_grants_tiles() -> bool:
    """Asks for AMX's registers, for all of this process's threads."""
    return bool(_probe().vitpack_ask_for_tiles())


@cache
def processor_features() -> frozenset[str]:
    probe = _probe()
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
    block: NDArray[np.uint8] = np.empty(0, np.uint8)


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

    def peak(self, precision: int, threads: int) -> float:
        """The operations a second of a precision's multiply-add instructions alone."""
        workspace, best = abi.Workspace(threads=threads), 0.0
        for _ in range(_PEAK_SAMPLES):
            start = time.perf_counter()
            operations = self._functions["run_at_peak"](precision, _PEAK_LINES, workspace)
            best = max(best, operations / (time.perf_counter() - start))
        return best

    def call(self, name: str, *arguments: ctypes.Structure, products: int = 0) -> None:
        """A call with many `products` to compute can be interrupted or cancelled."""
        threads, function = min(compute_threads(), abi.MOST_THREADS), self._functions[name]
        while True:
            workspace = abi.Workspace(_scratch.block.ctypes.data, len(_scratch.block), threads)
            run = partial(function, *arguments, workspace)
            is_long = products > _QUICK_PRODUCTS * threads
            if not (needed := _stoppably(run, workspace) if is_long else run()):
                return
            _scratch.block = self._allocate(needed)

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        return memory.pages(size)


def _stoppably(run: Callable[[], int], workspace: abi.Workspace) -> int:
    """Python handles Ctrl-C only between its own steps, so it waits while another thread runs."""
    results: list[int] = []
    busy = threading.Lock()

    def work() -> None:
        with busy:
            results.append(0 if workspace.stop else run())
        finished.set()

    finished = threading.Event()
    try:
        threading.Thread(target=work, daemon=True).start()
        while not finished.wait(_POLL_SECONDS):
            raise_if_cancelled()
        return results[0]
    finally:
        workspace.stop = 1
        while True:  # the caller's arrays must outlive the call, even through a second Ctrl-C
            with suppress(KeyboardInterrupt), busy:
                break
