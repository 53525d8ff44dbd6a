"""Times a model's image tower, or else its text tower, on this machine."""

import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vitpack.backends.cpu import abi
from vitpack.backends.cpu.backend import CpuBackend
from vitpack.engine.features import ImageFeatures
from vitpack.engine.info import ModelInfo
from vitpack.engine.interface import text_trial
from vitpack.engine.local import LocalEngine
from vitpack.engine.tasks import Embed, Task
from vitpack.inputs.parts import Input
from vitpack.system.hardware import compute_threads, forced_threads

_ROUNDS = 3
_TEXT = (
    "The old road follows the river for a few miles, and then climbs through a wood to the top of "
    "the hill, where on a clear day you can see the sea and the islands far to the west of it."
)


class Timing(NamedTuple):
    threads: int | None  # None where the C++ core does not compute
    items_a_second: float  # in a batch
    share_of_peak: float | None
    seconds_for_one: float


def timings(engine: LocalEngine) -> Iterator[Timing]:
    """At 1, 2, 4 and more threads, up to all."""
    if not isinstance(engine.ops, CpuBackend):
        yield _time(engine, engine.token_budget)
        return
    most = compute_threads()
    for threads in sorted({most, *(2**power for power in range(most.bit_length()))}):
        token = forced_threads.set(threads)
        try:
            timing = _time(engine, engine.token_budget * threads // most)
        finally:
            forced_threads.reset(token)
        yield timing


def _image_trial(info: ModelInfo) -> tuple[Task, Input]:
    task = Embed() if info.dim() and not info.spec.projector else ImageFeatures.of(info)
    return task, Input.image(np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8))


def _time(engine: LocalEngine, budget: int) -> Timing:
    info, ops = engine.info, engine.ops
    task, given = _image_trial(info) if info.has_images else text_trial(info, _TEXT)
    item = engine.prepare(task, given)
    count = max(1, budget // item.cost)

    def seconds(items: int) -> float:
        start = time.perf_counter()
        task.finish(info, list(engine.run(task, [item] * items)), range(items))
        return time.perf_counter() - start

    seconds(count)  # reads the weights, and plans
    batch, one = (statistics.median(seconds(n) for _ in range(_ROUNDS)) for n in (count, 1))
    if not isinstance(ops, CpuBackend):
        return Timing(None, count / batch, None, one)
    threads, tiles = compute_threads(), item.value.tiles.count if info.has_images else 1
    peak = ops.core.peak(abi.PRECISIONS[ops.precision], threads)
    tower = info.images.spec if info.has_images else info.texts.spec
    operations = tiles * tower.transformer.operations(item.cost // tiles)
    return Timing(threads, count / batch, operations * count / batch / peak, one)
