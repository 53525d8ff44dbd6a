"""What this machine offers."""

import math
import os
from functools import cache
from pathlib import Path

import torch

_CGROUPS = Path("/sys/fs/cgroup")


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


@cache
def usable_cores() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, _quota_cores()))


def compute_threads() -> int:
    return min(torch.get_num_threads(), usable_cores())


@cache
def processor_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def processor_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or "unknown processor")
