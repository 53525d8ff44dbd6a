"""What this machine offers."""

import math
import os
import platform
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap")  # dxg: WSL; nvmap: Jetson


def _quota_cores() -> float:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            text = " ".join((_CGROUPS / name).read_text() for name in names)
            quota, period = map(int, text.split())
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
    return math.ceil(min(len(_allowed_processors()), _quota_cores()))


@cache
def _default_threads() -> int:
    """As in PyTorch, one for each physical core: two on a core would share its multipliers."""
    with suppress(ValueError):
        if (asked := int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0])) > 0:
            return asked
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    try:
        return len({Path(siblings.format(n)).read_text() for n in _allowed_processors()})
    except OSError:
        return usable_cores()


def compute_threads() -> int:
    """In a program that has PyTorch, its setting is ours too."""
    asked = getattr(sys.modules.get("torch"), "get_num_threads", _default_threads)()
    return min(asked, usable_cores())


def look_again() -> None:
    """For a process whose affinity or OMP_NUM_THREADS may have changed."""
    usable_cores.cache_clear()
    _default_threads.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=look_again)


def may_have_gpu() -> bool:
    """False where that is certain without the seconds that it takes to import PyTorch."""
    if sys.modules.get("torch") is not None or sys.platform != "linux":
        return True
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path(driver).exists() for driver in _GPU_DRIVERS)


def processor_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
