"""Tells a process that hangs from one that is slow.

Work uses the processor, however long it takes, so there is no deadline. A worker is sent its
inputs, and so never has to wait for slow storage.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import psutil

STALL_SECONDS = 30
_POLLS = 30  # counted, not timed: a machine that was asleep has not stalled
_IDLE_SHARE = 0.002  # of a core, which libraries' background threads stay below


def wait_for_stall(pid: int, is_busy: Callable[[], bool]) -> bool:
    """True once the process has work but does none, or stays stopped. False when it has ended."""
    used: deque[float] = deque(maxlen=_POLLS + 1)
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        while process.is_running() and (status := process.status()) != psutil.STATUS_ZOMBIE:
            if status == psutil.STATUS_STOPPED or (
                is_busy() and status != psutil.STATUS_DISK_SLEEP
            ):
                used.append(_processor_seconds(process))
            else:
                used.clear()
            if len(used) > _POLLS and abs(used[-1] - used[0]) < _IDLE_SHARE * STALL_SECONDS:
                return True
            time.sleep(STALL_SECONDS / _POLLS)
    return False


def _processor_seconds(process: psutil.Process) -> float:
    """With its children's, since a GPU's kernels are built by a compiler."""
    total = 0.0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total
