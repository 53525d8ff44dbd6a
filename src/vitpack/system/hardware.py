"""What this machine offers."""

import math
import os
import platform
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")
_SYSCTL = "/usr/sbin/sysctl"
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap")  # dxg: WSL; nvmap: Jetson

forced_threads = ContextVar("forced_threads", default=0)  # for benchmarks of the C++ core


def _own_cgroups(controller: str) -> list[Path]:
    """This process's control group and all above it. Each one's limit applies."""
    groups = [Path()]
    with suppress(OSError):
        pattern = rf"^\d+:(?:|(?:\w+,)*{controller}(?:,\w+)*):/(.+)"
        for own in re.findall(pattern, _OWN_CGROUP.read_text(), re.M):
            groups += [Path(own), *Path(own).parents]
    return groups


def _quota_of(group: Path) -> float:
    first_version = [_CGROUPS / "cpu" / group / f"cpu.cfs_{n}_us" for n in ("quota", "period")]
    for paths in ([_CGROUPS / group / "cpu.max"], first_version):
        try:
            quota, period = map(int, " ".join(path.read_text() for path in paths).split())
        except (OSError, ValueError):  # no such file, or "max"
            continue
        if quota > 0:
            return quota / period
    return math.inf


def _allowed_processors() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


@cache
def usable_cores() -> int:
    """The processors that this process may use, given its affinity and its container's quota."""
    return math.ceil(min(len(_allowed_processors()), *map(_quota_of, _own_cgroups("cpu"))))


def usable_memory() -> float:
    """The machine's memory in bytes, or the lowest limit of a control group."""
    import psutil  # slow to import, and a loaded model does not need it

    limits = [psutil.virtual_memory().total]
    for group in _own_cgroups("memory"):
        for path in (group / "memory.max", "memory" / group / "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int((_CGROUPS / path).read_text()))
    return min(limits)


@cache
def _default_threads() -> int:
    """As in PyTorch, one for each physical core: two on a core would share its multipliers."""
    with suppress(ValueError):
        if (asked := int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0])) > 0:
            return asked
    return _physical_cores(_allowed_processors())


def _physical_cores(processors: Collection[int]) -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.cpu_count(logical=False) or len(processors)
    if sys.platform == "darwin":  # the fast ones, as a step waits for its slowest thread
        levels = [f"hw.perflevel{n}" for n in range(int(_sysctl("hw.nperflevels") or 0))]
        fast = [level for level in levels if _sysctl(f"{level}.name") != "Efficiency"]
        return sum(int(_sysctl(f"{n}.physicalcpu") or 0) for n in fast or ["hw"]) or len(processors)
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    try:
        return len({Path(siblings.format(n)).read_text() for n in processors})
    except OSError:
        return len(processors)


@cache
def _sysctl(name: str) -> str:
    """Empty if this macOS has no such value."""
    import subprocess

    with suppress(OSError):
        answer = subprocess.run([_SYSCTL, "-n", name], capture_output=True, text=True)
        return answer.stdout.partition("\n")[0]
    return ""


def is_default_over_quota(threads: int) -> bool:
    """Whether PyTorch's count of threads is more than can run, and nobody's choice.

    PyTorch does not tell if it was set. Its builds count cores or processors, ours or all.
    """
    if threads <= usable_cores() or any(map(os.environ.get, _THREAD_SETTINGS)):
        return False
    counted = _allowed_processors(), range(os.cpu_count() or 1)
    return any(threads in (len(each), _physical_cores(each)) for each in counted)


def compute_threads() -> int:
    """In a program that has PyTorch, its setting is ours too."""
    asked = getattr(sys.modules.get("torch"), "get_num_threads", _default_threads)()
    return forced_threads.get() or min(asked, usable_cores())


def reset_cpu_cache() -> None:
    """For a process whose affinity or OMP_NUM_THREADS may have changed."""
    usable_cores.cache_clear()
    _default_threads.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=reset_cpu_cache)


def may_have_gpu() -> bool:
    """False where that is certain without the seconds that it takes to import PyTorch."""
    if sys.modules.get("torch") is not None or sys.platform != "linux":
        return True
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path(driver).exists() for driver in _GPU_DRIVERS)


def has_nvidia_driver_for_windows() -> bool:
    return Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32", "nvcuda.dll").exists()


def processor_name() -> str:
    if sys.platform == "darwin" and (name := _sysctl("machdep.cpu.brand_string")):
        return name
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
