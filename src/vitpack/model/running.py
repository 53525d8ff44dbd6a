"""Cuts a stream of prepared items into batches, and computes them in this process."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from vitpack.backends.base import Backend
from vitpack.errors import InputError, VitpackError
from vitpack.inputs.batching import batches

Cost = Callable[[Any], int]
Compute = Callable[[list[Any]], Iterable[Any]]
Entry = tuple[int, Any]  # an input's index, and its item, its result or an InputError
Done = tuple[list[int], list[Any], list[InputError]]  # good inputs' indices and results; the rest


@dataclass(frozen=True)
class Task:
    name: str  # with every option that the results depend on
    cost: Cost
    compute: Compute
    skip: bool = False  # whether bad inputs are passed on rather than raised


class Runner:
    decodes_late = False  # whether images should arrive measured, but not yet decoded

    def __init__(self, ops: Backend[Any]) -> None:
        self.ops = ops

    def together(self) -> AbstractContextManager[None]:
        """An error in this block is raised in every process that shares the model."""
        return nullcontext()

    def agree(self, what: object) -> None:
        """Raises unless every process that shares the model says the same."""

    def run(self, items: Iterable[Any], task: Task) -> Iterator[Done]:
        started: deque[Iterator[Entry]] = deque()
        for batch in self.cut(items, task, self.ops.token_budget):
            started.append(self.start(batch, task))
            if len(started) > self.ops.runs_ahead:
                yield sort_out(list(started.popleft()), task)
        for entries in started:
            yield sort_out(list(entries), task)

    def cut(self, items: Iterable[Any], task: Task, budget: int) -> Iterator[list[Entry]]:
        def weigh(entry: Entry) -> int:
            if not isinstance(entry[1], InputError):
                return task.cost(entry[1])
            if not task.skip:
                raise entry[1]
            return 1

        return batches(enumerate(items), weigh, budget)

    def start(self, entries: list[Entry], task: Task) -> Iterator[Entry]:
        """Sets the device to work. Reading the entries waits for it."""
        good = [item for _, item in entries if not isinstance(item, InputError)]
        results = self.compute(good, task.cost, task.compute)
        return ((i, item if isinstance(item, InputError) else next(results)) for i, item in entries)

    def compute(self, items: list[Any], cost: Cost, compute: Compute) -> Iterator[Any]:
        """When the device runs out of memory, a batch is halved until it fits."""
        results, done = [], 0
        budget = usual = self.ops.token_budget
        while done < len(items):
            batch = next(batches(items[done:], cost, budget))
            try:
                results.append(compute(batch))
                done += len(batch)
            except torch.OutOfMemoryError:
                self.check_retry(tokens := sum(map(cost, batch)), len(batch))
                budget = tokens // 2
                # Later calls come down a step at a time, as the shortage may be a passing one.
                self.ops.token_budget = max(budget, usual // 2)
        return chain.from_iterable(results)

    def check_retry(self, tokens: int, items: int) -> None:
        if items == 1:
            raise VitpackError(
                f"{self.ops.device} has no memory for one input of {tokens} tokens; free some, "
                "or use a narrower precision or smaller images"
            ) from None


def sort_out(entries: list[Entry], task: Task) -> Done:
    errors = [value for _, value in entries if isinstance(value, InputError)]
    if errors and not task.skip:
        raise errors[0]
    good = {index: value for index, value in entries if not isinstance(value, InputError)}
    return list(good), list(good.values()), errors
