"""The threads that run batches: one for this process's models, or one for each replica."""

import logging
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from vitpack.errors import VitpackError
from vitpack.model.model import Model
from vitpack.model.replicas import ReplicaDied
from vitpack.server.failure import Failure
from vitpack.server.metrics import Metrics
from vitpack.server.scheduler import Job, Lane, Scheduler

log = logging.getLogger("uvicorn.error")


class Engine(Protocol):
    @property
    def alive(self) -> bool: ...

    def call(self, function: Any, *arguments: Any) -> Any:
        """`function(models, *arguments)`, wherever the models are."""


class ThisProcess:
    alive = True

    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models

    def call(self, function: Any, *arguments: Any) -> Any:
        return function(self._models, *arguments)


def compute(models: Sequence[Model], lane: Lane, items: list[Any]) -> list[Any]:
    model = models[lane.model]
    run = model._context.runner.compute
    if not isinstance(lane.work, str):
        features = partial(model._images.features, request=lane.work)
        return [rows.cpu() for rows in run(items, model._images.cost, features)]
    encoder: Any = model._images if lane.work == "images" else model._texts
    return [vector.copy() for vector in run(items, encoder.cost, encoder.embed)]


def warm_up(models: Sequence[Model]) -> int:
    """Runs every tower once, and returns the token budget."""
    blank = np.zeros((32, 32, 3), np.uint8)
    for model in models:
        if model._image_encoder is not None:
            (model.image_features if model.dim is None else model.embed_images)(blank)
            _ = model._images.projector
        if model._text_encoder is not None:
            model.embed_texts("warm")
    return min(model._context.ops.token_budget for model in models)


class Workers:
    def __init__(self, engines: Sequence[Engine], metrics: Metrics) -> None:
        self.scheduler, self._metrics = Scheduler(), metrics
        budgets = [engine.call(warm_up) for engine in engines]
        self.token_budget: int = max(budgets)
        self._working, self._lock = list(engines), threading.Lock()
        self.total = len(engines)
        metrics.workers.set_function(lambda: self.alive)
        for engine, budget in zip(engines, budgets, strict=True):
            threading.Thread(target=self._serve, args=(engine, budget), daemon=True).start()

    @property
    def alive(self) -> int:
        return sum(engine.alive for engine in list(self._working))

    def _serve(self, engine: Engine, budget: int) -> None:
        try:
            while (work := self.scheduler.take(budget)) and self._run(engine, *work):
                pass
        finally:
            with self._lock:
                self._working.remove(engine)
                if not self._working:
                    self.scheduler.close(
                        Failure(503, "the model's worker is dead; restart the server")
                    )

    def _run(self, engine: Engine, lane: Lane, jobs: list[Job]) -> bool:
        """Whether the engine can go on."""
        start = time.perf_counter()
        try:
            results = engine.call(compute, lane, [job.item for job in jobs])
        except ReplicaDied as error:
            log.error("%s", error)
            for job in jobs:
                self._retry(lane, job, Failure(503, f"{error}; send the request again"))
            return False
        except Exception as error:
            log.exception("a batch failed")
            reason = (
                str(error) if isinstance(error, VitpackError) else "the model failed; see the log"
            )
            for job in jobs:
                job.future.set_exception(Failure(500, reason))
            return _recovers(engine)
        self._metrics.batch_seconds.observe(time.perf_counter() - start)
        self._metrics.batch_items.observe(len(jobs))
        for job, result in zip(jobs, results, strict=True):
            job.future.set_result(result)
        return True

    def _retry(self, lane: Lane, job: Job, failure: Failure) -> None:
        """Once only, in case the item is what killed the replica."""
        if job.retried:
            job.future.set_exception(failure)
        else:
            job.retried = True
            self.scheduler.put(lane, job)


def _recovers(engine: Engine) -> bool:
    try:
        engine.call(warm_up)
    except Exception:
        log.exception("the worker is dead")
        return False
    return True
