"""What limits the core on many threads, and an estimate for a bulk job on 64 cores."""

import ctypes
import heapq
import statistics
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import vitpack
from benchmarks import material
from benchmarks.harness import RESULTS, SIGLIP, core_build, scratch, table
from tools import toolchain
from vitpack import backends
from vitpack.backends.cpu.backend import CpuBackend
from vitpack.backends.cpu.builds import BUILDS
from vitpack.engine.local import LocalEngine
from vitpack.spec import Packing
from vitpack.system.cancelling import Cancelled, Signal, cancelled_by
from vitpack.system.hardware import forced_threads

CORES, BATCHES = 64, 3
Loop = list[Any]  # each task is its seconds, or a list of the loops within it


def traced_core() -> Path:
    built, source = RESULTS.resolve() / "scaling.so", Path(__file__).with_suffix(".cpp")
    command = toolchain.native_compiler().invocation(BUILDS[core_build()].features)
    flags = ["-shared", "-fPIC", "-I", toolchain.CORE]
    subprocess.run([*command, *flags, source, "-o", built], check=True)
    return built


def take_loops(library: ctypes.CDLL) -> list[Loop]:
    events = np.empty((library.event_count(), 2))
    library.take_events(ctypes.c_void_p(events.ctypes.data))
    open_loops: list[Loop] = []
    within: list[list[Loop]] = [[]]  # the finished loops of each task that is running
    last = 0.0
    for event, now in events.tolist():
        if event == 0:
            open_loops.append([])
            within.append([])
        elif event == 1:
            open_loops[-1].append(within[-1] or now - last)
            within[-1] = []
        else:
            within.pop()
            within[-1].append(open_loops.pop())
        last = now
    return within[0]


def work(loop: Loop) -> float:
    return sum(task if isinstance(task, float) else sum(map(work, task)) for task in loop)


def makespan(loop: Loop, barrier: float) -> float:
    """Each core goes through a chunk's loops in turn. A core with no chunk helps with another's."""
    chunks = [deque(map(deque, task)) for task in loop if isinstance(task, list)]
    chunks = chunks or [deque([deque(loop)])]
    cores = [(0.0, core) for core in range(CORES)]
    opens, ends = [0.0] * len(chunks), [0.0] * len(chunks)
    own = list(range(CORES))
    unstarted = deque(range(CORES, len(chunks)))
    while True:
        now, core = heapq.heappop(cores)
        if (at := own[core]) >= len(chunks) or not chunks[at]:
            if unstarted:
                at = own[core] = unstarted.popleft()
            elif (left := [n for n, chunk in enumerate(chunks) if chunk]) == []:
                return max(ends) + barrier
            else:
                at = min(left, key=opens.__getitem__)
        end = max(now, opens[at]) + chunks[at][0].popleft()
        ends[at] = max(ends[at], end)
        if not chunks[at][0]:
            chunks[at].popleft()
            opens[at] = ends[at] + barrier
        heapq.heappush(cores, (end, core))


def timed(run: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    run()
    return clock() - start


@contextmanager
def timing_the_model() -> Iterator[list[float]]:
    """Gives the CPU seconds of each batch. The core stays on the thread that calls it."""
    run, seconds = LocalEngine.run, []

    def timed_run(*arguments: Any) -> Any:
        start, results = time.thread_time(), run(*arguments)
        seconds.append(time.thread_time() - start)
        return results

    with (
        mock.patch.object(LocalEngine, "run", timed_run),
        mock.patch("vitpack.backends.cpu.library._QUICK_PRODUCTS", np.inf),
    ):
        yield seconds


def serial_share(run: Callable[[], Any], library: ctypes.CDLL) -> float:
    """All of the caller's and the engine's time but the core's tasks. Decoding has threads."""
    take_loops(library)
    with mock.patch.object(CpuBackend, "wants_own_thread", lambda _: False), timing_the_model():
        whole = timed(run, time.thread_time)
    return 1 - sum(map(work, take_loops(library))) / whole


def bulk_estimate(model: vitpack.Model, library: ctypes.CDLL) -> list[list[str]]:
    """Two batches are in flight, so all else shares the cores with the core's tasks."""
    count = BATCHES * (400 * CORES // 196)
    with scratch() as folder:
        (photos := Path(folder, "photos")).mkdir()
        for number, photo in enumerate(material.photographs(count)):
            photo.resize((640, 480)).save(photos / f"{number}.jpg", quality=90)
        vitpack.embed_to_store(model, photos / "0.jpg", Path(folder, "first"))  # for its imports
        take_loops(library)
        everything, own = time.process_time(), time.thread_time()
        with timing_the_model() as in_model:
            vitpack.embed_to_store(model, photos, Path(folder, "store"))
        everything, own = time.process_time() - everything, time.thread_time() - own
    library.barrier_seconds.restype = ctypes.c_double
    loops, barrier = take_loops(library), library.barrier_seconds()
    tasks, decoding = sum(map(work, loops)), everything - own - sum(in_model)
    alone = sum(in_model) - tasks
    together = (alone + own + decoding) / CORES + sum(makespan(loop, barrier) for loop in loops)
    together = max(together, own + alone)  # as if they held the GIL throughout
    parts = {"the core's tasks": tasks, "the model's other time": alone}
    parts |= {"decoding": decoding, "the job's own thread": own}
    return [
        *(
            [f"Bulk job: {name}, ms an image", f"{1e3 * s / count:.2f}"]
            for name, s in parts.items()
        ),
        ["A barrier, microseconds", f"{1e6 * barrier:.1f}"],
        [f"Estimated speed-up on {CORES} cores", f"{sum(parts.values()) / together:.1f}"],
    ]


def seconds_to_stop() -> float:
    ops, signal, asked = backends.choose_backend("cpu", "auto").backend, Signal(), []
    x, packing = np.ones((65536, 1280), np.float32), Packing(*[(65536,)] * 3)
    threading.Timer(2, lambda: (asked.append(time.perf_counter()), signal.cancel())).start()
    with cancelled_by(signal), suppress(Cancelled):
        ops.attention(x, x, x, packing, 80, 0.1)
    return time.perf_counter() - asked[0]


load = partial(vitpack.load, SIGLIP, device="cpu", precision="int8", towers=["image"])
images = [np.array(photo.resize((224, 224))) for photo in material.photographs(16)]
real, rows = load(), []
for name, batch, rounds in [("one image", images[:1], 41), ("16 images", images, 9)]:
    times: dict[int, list[float]] = {2: [], CORES: []}
    for _ in range(rounds):
        for threads, found in times.items():
            forced_threads.set(threads)
            found.append(timed(partial(real.embed_images, batch), time.process_time))
    ratio = statistics.median(np.divide(times[CORES], times[2]))
    rows.append([f"CPU time with {CORES} threads over that with 2, {name}", f"{ratio:.2f}"])
forced_threads.set(0)
rows.append(["Seconds to stop attention on 65,536 tokens", f"{seconds_to_stop():.2f}"])

path = traced_core()
forced_threads.set(CORES)
with mock.patch.object(backends, "library_path", lambda _: path):
    traced, library = load(), ctypes.CDLL(str(path))
for name, batch, rounds in [("one image", images[:1], 21), ("16 images", images, 5)]:
    shares = [serial_share(partial(traced.embed_images, batch), library) for _ in range(rounds)]
    rows.append([f"Time on one thread alone, {name}", f"{statistics.median(shares):.2%}"])
table("Many cores, in int8", ["Measure", "Value"], rows + bulk_estimate(traced, library))
