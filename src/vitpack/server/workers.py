"""The threads that hand batches to the pool: one for each of its workers."""

import logging
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from vitpack.engine import EmbedImages, EmbedTexts, Engine, Item, Task
from vitpack.errors import VitpackError
from vitpack.interop import to_numpy
from vitpack.parallel.pool import Pool, Worker, WorkerDied
from vitpack.server.failure import Failure
from vitpack.server.metrics import Metrics
from vitpack.server.scheduler import Job, Lane, Scheduler

log = logging.getLogger("uvicorn.error")


def compute(engines: Sequence[Engine], lane: Lane, items: list[Item]) -> list[Any]:
    try:
        # Copied, or a result in the cache would hold on to its whole batch.
        return [to_numpy(result).copy() for result in engines[lane.model].run(lane.task, items)]
    except Exception as error:
        log.exception("a batch failed")
        reason = str(error) if isinstance(error, VitpackError) else "the model failed; see the log"
    try:
        warm_up(engines)
    except Exception as error:
        raise WorkerDied(f"a worker no longer runs its model ({error!r})") from error
    raise VitpackError(reason)


def warm_up(engines: Sequence[Engine]) -> int:
    """Runs every tower once, and returns the token budget."""
    blank = np.zeros((32, 32, 3), np.uint8)
    for engine in engines:
        info, trials = engine.info, dict[Task, object]()
        if info.has_images and info.dim():
            trials[EmbedImages()] = blank
        if info.has_images and (info.spec.projector or not info.dim()):
            trials[info.images.features()] = blank
        if info.has_texts:
            trials[EmbedTexts()] = "warm"
        for task, source in trials.items():
            list(engine.stream(task, [source]))
    return min(engine.token_budget for engine in engines)


class Workers:
    def __init__(self, workers: Sequence[Worker], metrics: Metrics) -> None:
        self.scheduler, self._metrics = Scheduler(), metrics
        self._pool = Pool(workers, on_death=log.error)
        self.token_budget: int = min(self._pool.call_each(warm_up))
        self.total = self._threads = self._pool.size
        self._lock = threading.Lock()
        metrics.workers.set_function(lambda: self.alive)
        for _ in workers:
            threading.Thread(target=self._serve, daemon=True).start()

    @property
    def alive(self) -> int:
        return self._pool.alive

    def _serve(self) -> None:
        while work := self.scheduler.take(self.token_budget):
            self._run(*work)
            if not self.alive:
                self.scheduler.close(Failure(503, "the model's worker is dead; restart the server"))
            with self._lock:  # a thread with no worker would only keep a batch waiting
                if self._threads > max(1, self.alive):
                    self._threads -= 1
                    return

    def _run(self, lane: Lane, jobs: list[Job]) -> None:
        start = time.perf_counter()
        try:
            results = self._pool.call(compute, lane, [job.item for job in jobs])
        except Exception as error:
            for job in jobs:
                job.future.set_exception(
                    Failure(503, f"{error}; send the request again")
                    if isinstance(error, WorkerDied)
                    else Failure(500, str(error))
                )
            return
        self._metrics.batch_seconds.observe(time.perf_counter() - start)
        self._metrics.batch_items.observe(len(jobs))
        for job, result in zip(jobs, results, strict=True):
            job.future.set_result(result)
