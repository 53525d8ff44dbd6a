"""The engine that computes in this process."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from itertools import chain, islice
from typing import Any

from vitpack.engine.interface import BatchResult, Engine, Entry
from vitpack.engine.tasks import Prepared, Task
from vitpack.engine.towers import Towers
from vitpack.errors import VitpackError
from vitpack.inputs.batching import batches
from vitpack.inputs.parts import Input
from vitpack.system.cancelling import Signal, cancelled_by


class LocalEngine(Engine):
    def __init__(self, towers: Towers) -> None:
        self.towers, self.info, self.ops = towers, towers.info, towers.ops
        self.runs_ahead = self.ops.runs_ahead

    @property
    def token_budget(self) -> int:
        return self.ops.token_budget

    def stream(
        self, task: Task, inputs: Iterable[Input], skip: bool = False
    ) -> Iterator[BatchResult]:
        rest = iter(inputs)
        first = list(islice(rest, 2))
        inputs = chain(first, rest)
        if len(first) < 2 or not self.ops.wants_own_thread():
            yield from super().stream(task, inputs, skip)
            return
        with closing(_OnOwnThread(self)) as engine:
            yield from engine.stream(task, inputs, skip)

    def run(self, task: Task, items: list[Prepared]) -> Iterable[Any]:
        """When the device runs out of memory, the batch is halved until it fits."""
        results, done = [], 0
        budget = usual = self.ops.token_budget
        while done < len(items):
            batch = next(batches(items[done:], lambda item: item.cost, budget))
            try:
                with self.ops.computing():
                    results.append(task.compute(self.towers, batch))
                done += len(batch)
            except self.ops.out_of_memory:
                tokens = sum(item.cost for item in batch)
                if len(batch) == 1:
                    raise VitpackError(
                        f"{self.info.device} has no memory for one input of {tokens} tokens; free "
                        "some, or use a narrower precision or smaller images"
                    ) from None
                budget = tokens // 2
                # Later calls come down a step at a time, as the shortage may be a passing one.
                self.ops.token_budget = max(budget, usual // 2)
        return chain.from_iterable(results)

    def _finish(
        self, task: Task, batch: list[Entry], results: Iterable[Any], skip: bool
    ) -> BatchResult:
        with self.ops.computing():  # features are checked on their device
            return super()._finish(task, batch, results, skip)


class _OnOwnThread(Engine):
    """Computes a batch while the caller reads the next one's inputs and uses the last's results."""

    runs_ahead = True

    def __init__(self, engine: LocalEngine) -> None:
        self._engine, self.info = engine, engine.info
        # With two, one batch's Python runs beside the other's matmuls.
        self._threads, self._signal = ThreadPoolExecutor(2, "vitpack-model"), Signal()

    @property
    def token_budget(self) -> int:
        return self._engine.token_budget

    def run(self, task: Task, items: list[Prepared]) -> Iterable[Any]:
        with cancelled_by(self._signal):
            started = self._threads.submit(copy_context().run, self._engine.run, task, items)
        return chain.from_iterable(future.result() for future in [started])

    def close(self) -> None:
        self._signal.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
