"""The threads that hand batches to the pool: one for each of its workers."""

import logging
import pickle
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import xxhash
from cachetools import TTLCache

from vitpack.arrays.interop import to_numpy
from vitpack.engine import Engine, Prepared
from vitpack.errors import InputError, VitpackError
from vitpack.parallel.pool import FatalWork, Pool, Worker, WorkerDied, warm_up_engines
from vitpack.server.failure import Failure
from vitpack.server.metrics import Metrics
from vitpack.server.scheduler import Job, Lane, Scheduler
from vitpack.system.cancelling import Cancelled, Signal, cancelled_by

log = logging.getLogger("uvicorn.error")

_FATAL_SECONDS = 600  # not for ever: the cause may have been a passing lack of memory


def compute(lane: Lane, engines: Sequence[Engine], batch: list[tuple[int, Prepared]]) -> list[Any]:
    items = [item for _, item in batch]
    try:
        # Copied, or a result in the cache would hold on to its whole batch.
        return [to_numpy(result).copy() for result in engines[lane.model].run(lane.task, items)]
    except Cancelled:
        raise
    except Exception as error:
        log.exception("a batch failed")
        reason = str(error) if isinstance(error, VitpackError) else "the model failed; see the log"
    try:
        with cancelled_by(Signal()):  # which never comes
            warm_up_engines(engines)
    except Exception as error:
        raise WorkerDied(f"a worker no longer runs its model ({error!r})") from error
    raise VitpackError(reason)


class Workers:
    def __init__(self, workers: Sequence[Worker], metrics: Metrics) -> None:
        self.scheduler, self._metrics = Scheduler(), metrics
        self.pool = Pool(workers, on_death=log.error, on_restart=metrics.restarts.inc)
        self.token_budget: int = min(self.pool.start())
        # Why each of these items was given up. Sent again, it costs no more workers.
        self._fatal: TTLCache[tuple[Lane, bytes], str] = TTLCache(4096, _FATAL_SECONDS)
        self._lock = threading.Lock()
        metrics.workers.set_function(lambda: self.pool.alive)
        for _ in workers:
            threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while True:
            lane, jobs = self.scheduler.take(self.token_budget)
            if jobs := [job for job in jobs if not self._refuse_if_fatal(lane, job)]:
                with cancelled_by(_when_all_are_cancelled(jobs)):
                    self._run(lane, jobs)

    def _run(self, lane: Lane, jobs: list[Job]) -> None:
        start = time.perf_counter()
        batch = list(enumerate(job.item for job in jobs))
        for part, outcome in self.pool.call_batch(partial(compute, lane), batch):
            if isinstance(outcome, Cancelled):
                return
            if isinstance(outcome, Exception):
                for place, _ in part:
                    self._fail(lane, jobs[place], outcome)
            else:
                self._metrics.batch_seconds.observe(time.perf_counter() - start)
                self._metrics.batch_items.observe(len(part))
                for (place, _), result in zip(part, outcome, strict=True):
                    jobs[place].finish(result)
            start = time.perf_counter()

    def _fail(self, lane: Lane, job: Job, error: Exception) -> None:
        if isinstance(error, FatalWork):
            reason = f"this item kills the process that runs the model ({error})"
            with self._lock:
                self._fatal[lane, _digest(job.item)] = reason
            self._refuse(job, reason)
        else:
            status = 503 if isinstance(error, WorkerDied) else 500
            job.finish(Failure(status, str(error)))

    def _refuse_if_fatal(self, lane: Lane, job: Job) -> bool:
        with self._lock:
            reason = self._fatal.get((lane, _digest(job.item))) if self._fatal else None
        if reason:
            self._refuse(job, reason)
        return bool(reason)

    def _refuse(self, job: Job, reason: str) -> None:
        self._metrics.fatal_items.inc()
        job.finish(InputError(reason))  # a 400, which clients do not send again


def _when_all_are_cancelled(jobs: list[Job]) -> Signal:
    signal, wanted = Signal(), {id(job.future) for job in jobs}

    def note(future: Future[Any]) -> None:
        if future.cancelled():
            wanted.discard(id(future))
            if not wanted:
                signal.cancel()

    for job in jobs:
        job.future.add_done_callback(note)
    return signal


def _digest(item: Prepared) -> bytes:
    return xxhash.xxh3_128_digest(pickle.dumps(item))
