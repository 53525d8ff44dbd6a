"""The engine that computes in this process."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from vitpack.engine.interface import BatchResult, Engine, Entry
from vitpack.engine.tasks import Prepared, Task
from vitpack.engine.towers import Towers
from vitpack.errors import VitpackError
from vitpack.inputs.batching import batches


class LocalEngine(Engine):
    def __init__(self, towers: Towers) -> None:
        self.towers, self.info, self.ops = towers, towers.info, towers.ops
        self.runs_ahead = self.ops.runs_ahead

    @property
    def token_budget(self) -> int:
        return self.ops.token_budget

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
